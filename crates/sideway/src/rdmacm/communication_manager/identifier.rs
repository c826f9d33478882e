//! Ids.

use std::any::Any;
use std::net::SocketAddr;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;
use std::{fmt, io};

use ucma::cm::{self, Params, QpState, ReadDepths};
use ucma::internal;

use super::error::*;
use super::{ConnectionParameter, EventChannel, channel};
use crate::ibverbs::device_context::DeviceContext;
use crate::ibverbs::queue_pair::{QueuePairAttribute, QueuePairState};
use crate::{attributes, devices};

/// One end of a connection, or a listener.
///
/// A call that does not fit its state fails with `EINVAL`. Dropping the last reference frees its port
/// and tells the peer, and no event for it is delivered afterwards.
pub struct Identifier {
    /// Only a migration writes.
    inner: RwLock<cm::Identifier>,
    /// Keeps the device open, so that every call returns the same context.
    device: OnceLock<Arc<DeviceContext>>,
    channel: Mutex<Arc<EventChannel>>,
}

// As in sideway. No code of the user's runs while the id's state is half changed.
impl UnwindSafe for Identifier {}
impl RefUnwindSafe for Identifier {}

impl Drop for Identifier {
    fn drop(&mut self) {
        channel::ids().remove(&self.inner.get_mut().unwrap_or_else(PoisonError::into_inner).key());
    }
}

impl Identifier {
    pub(super) fn new(inner: cm::Identifier, channel: Arc<EventChannel>) -> Self {
        Self { inner: RwLock::new(inner), device: OnceLock::new(), channel: Mutex::new(channel) }
    }

    /// Attaches a value, replacing any earlier one. The id of a connect request starts with none.
    pub fn setup_context<C: Any + Send + Sync>(&self, ctx: C) {
        self.as_ucma().set_context(Arc::new(ctx));
    }

    /// The attached value, if it is a `C`.
    pub fn get_context<C: Any + Send + Sync>(&self) -> Option<Arc<C>> {
        self.as_ucma().context()
    }

    /// The port of the id's *device*, counted from 1, or 0 if it has no device.
    pub fn port(&self) -> u8 {
        self.as_ucma().device().map_or(0, |device| device.port())
    }

    /// Takes a local address. A specific one also binds the id to its device.
    pub fn bind_addr(&self, addr: SocketAddr) -> Result<(), BindAddressError> {
        self.as_ucma().bind(addr).map_err(|error| BindAddressError::new(addr, error))
    }

    /// Starts to find the device that leads to `dst_addr`. The outcome is an event.
    pub fn resolve_addr(
        &self,
        src_addr: Option<SocketAddr>,
        dst_addr: SocketAddr,
        timeout: Duration,
    ) -> Result<(), ResolveAddressError> {
        self.as_ucma()
            .resolve_addr(src_addr.map(Into::into), dst_addr, timeout)
            .map_err(|error| ResolveAddressError::new(src_addr, dst_addr, error))
    }

    /// Starts to find the path to the resolved address. The outcome is an event.
    pub fn resolve_route(&self, timeout: Duration) -> Result<(), ResolveRouteError> {
        self.as_ucma().resolve_route(timeout).map_err(ResolveRouteError::new)
    }

    /// Starts to take connect requests. A `backlog` of 0 or less means the system's maximum.
    pub fn listen(&self, backlog: i32) -> Result<(), ListenError> {
        self.as_ucma().listen(backlog.try_into().unwrap_or(0)).map_err(ListenError::new)
    }

    /// The context of the id's device: the same `Arc` for all ids of one device.
    ///
    /// `None` if the id has no device yet, or if it cannot be opened, for a reason that
    /// [`bridge::device_context`](crate::bridge::device_context) gives.
    pub fn get_device_context(&self) -> Option<Arc<DeviceContext>> {
        if let Some(context) = self.device.get() {
            return Some(Arc::clone(context));
        }
        let device = self.as_ucma().device().ok()?;
        let context = devices::device_context(device).ok()?;
        Some(Arc::clone(self.device.get_or_init(|| context)))
    }

    /// Asks the peer for a connection. The outcome is an event, except that iWARP makes its TCP
    /// connection within this call and reports a refusal here.
    pub fn connect(&self, conn_param: ConnectionParameter) -> Result<(), ConnectError> {
        let params = self.params(&conn_param);
        self.as_ucma().connect_manual(conn_param.qp_number, &params).map_err(ConnectError::new)
    }

    /// Ends the connection, or answers the peer's ending it. On InfiniBand and RoCE, the queue pair's
    /// work is flushed only when you move it to the error state.
    pub fn disconnect(&self) -> Result<(), DisconnectError> {
        self.as_ucma().disconnect_manual().map_err(DisconnectError::new)
    }

    /// Accepts a connect request. Make the queue pair ready to send first.
    pub fn accept(&self, conn_param: ConnectionParameter) -> Result<(), AcceptError> {
        let params = self.params(&conn_param);
        internal::accept_manual(&self.as_ucma(), conn_param.qp_number, &params).map_err(AcceptError::new)
    }

    /// Finishes a client's handshake, once the server has responded and the queue pair is ready to send.
    pub fn establish(&self) -> Result<(), EstablishError> {
        self.as_ucma().establish_manual().map_err(EstablishError::new)
    }

    /// The attributes that move the id's queue pair to `state`.
    ///
    /// Before a client has its response, `Init` grants the peer no access: apply it again afterwards.
    pub fn get_qp_attr(
        &self,
        state: QueuePairState,
    ) -> Result<QueuePairAttribute, GetQueuePairAttributeError> {
        let Some(state) = QpState::from_raw(state as u32) else {
            return Err(
                GetQueuePairAttributeErrorKind::from(io::Error::from_raw_os_error(libc::EINVAL)).into()
            );
        };
        let transition = self.as_ucma().qp_attributes(state).map_err(GetQueuePairAttributeError::new)?;
        Ok(attributes::convert(&transition))
    }

    /// Turns down a connect request, or on InfiniBand and RoCE a server's response. An addition.
    ///
    /// The peer finds `private_data` in its event. Give the bytes, or a [`ConnectionParameter`] that has them.
    pub fn reject(&self, private_data: impl AsRef<[u8]>) -> Result<(), RejectError> {
        self.as_ucma().reject(private_data.as_ref()).map_err(RejectError::new)
    }

    /// Moves the id to `channel`, with the events that are queued for it. An addition.
    ///
    /// Those wake nobody who already waits there. Events that were fetched earlier do not hold this up.
    pub fn migrate(&self, channel: &Arc<EventChannel>) -> Result<(), MigrateError> {
        let mut inner = self.inner.write().unwrap_or_else(PoisonError::into_inner);
        internal::migrate(&mut inner, &channel.inner).map_err(MigrateError::new)?;
        *internal::lock(&self.channel) = Arc::clone(channel);
        Ok(())
    }

    /// The local port number, or 0 if there is none yet. An addition.
    pub fn get_src_port(&self) -> u16 {
        self.as_ucma().local_addr().map_or(0, |address| address.port())
    }

    /// The peer's port number, or 0 if there is no peer yet. An addition.
    pub fn get_dst_port(&self) -> u16 {
        self.as_ucma().peer_addr().map_or(0, |address| address.port())
    }

    /// [`local_addr`](Self::local_addr), as sideway's main branch names it. An addition.
    pub fn get_local_addr(&self) -> Option<SocketAddr> {
        self.local_addr()
    }

    /// [`peer_addr`](Self::peer_addr), as sideway's main branch names it. An addition.
    pub fn get_peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr()
    }

    /// The local address, with the port that the kernel picked, once there is one. An addition.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.as_ucma().local_addr().ok()?.as_socket_addr()
    }

    /// The peer's address, once there is one. An addition.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.as_ucma().peer_addr().ok()?.as_socket_addr()
    }

    /// The `ucma` id behind this one, for options, multicast and the rest. An addition.
    ///
    /// Its events still come from [`EventChannel::get_cm_event`], and it has the same context. A
    /// [`migrate`](Self::migrate) waits for the returned guard, so drop that before your next call on this id.
    pub fn as_ucma(&self) -> impl Deref<Target = cm::Identifier> {
        self.inner.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn params<'a>(&self, parameter: &'a ConnectionParameter) -> Params<'a> {
        // sideway's own depths, 0 and 1, are not worth asking the device about.
        let ReadDepths { initiator, responder, .. } = parameter.read_depths;
        let device = (initiator.max(responder) > 1).then(|| self.get_device_context()).flatten();
        parameter.to_params(device.map_or(parameter.read_depths, |device| devices::max_read_depths(&device)))
    }
}

impl fmt::Debug for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ucma().fmt(f)
    }
}
