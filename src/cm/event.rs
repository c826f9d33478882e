//! Events: their kinds, how a raw one finds its id, and what it says.

use std::any::Any;
use std::sync::Arc;
use std::{fmt, mem};

use zerocopy::FromZeros;

use super::device::Transport;
use super::diagnosis::{self, CLIENT_LEFT, reason};
use super::file::ChannelFile;
use super::id::{CallInfo, Identifier};
use super::params::PeerParams;
use super::queue_pair::{Destination, Ece, QpType, ReadDepths, decode_address_vector};
use super::table::{Context, IdState, Key, Phase};
use crate::driver::{DepthReport, Driver};
use crate::ucma_abi::{EventReply, WriteCmEvent};
use crate::{Address, Error, ErrorKind, Result};

/// Something that happened to an id.
///
/// It is an owned value that needs no acknowledgement. Keep it as long as you like: it holds up
/// nothing, and stays readable after its id is dropped. Dropping a connect request rejects the peer.
///
/// Its request is taken once:
///
/// ```compile_fail,E0382
/// fn misuse(event: ucma::cm::Event) {
///     let requests = [event.into_request(), event.into_request()];
/// }
/// ```
#[doc(alias = "rdma_cm_event", alias = "rdma_ack_cm_event")]
pub struct Event {
    pub(crate) raw: EventReply,
    pub(super) delivery: Delivery,
}

impl Event {
    /// Inline, so that the large reply is copied straight to where the caller keeps the event.
    #[inline(always)]
    pub(crate) fn new(raw: &EventReply, delivery: Delivery) -> Self {
        Self { raw: *raw, delivery }
    }

    /// An event about nothing, for the kernel to write to in place.
    pub(crate) const BLANK: Self =
        Self { raw: zerocopy::transmute!([0u8; size_of::<EventReply>()]), delivery: Delivery::NONE };

    /// Matches what the kernel has written over a blank event to its id. Tells whether that id is still there.
    #[inline]
    pub(crate) fn deliver(&mut self, file: &Arc<ChannelFile>) -> bool {
        let Some(delivery) = Delivery::of(file, &self.raw) else { return false };
        // A blank event has nothing to drop.
        mem::forget(mem::replace(&mut self.delivery, delivery));
        true
    }

    /// A request's new id.
    pub(crate) fn take_child(&mut self) -> Option<Identifier> {
        self.delivery.child.take()
    }

    /// The id that it happened to. For a connect request, that is the listener.
    pub fn key(&self) -> Key {
        self.delivery.key
    }

    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.delivery.kind
    }

    /// The kernel's number for the kind: a value of `enum rdma_cm_event_type`.
    pub fn raw_kind(&self) -> u32 {
        self.raw.event
    }

    /// 0, a negative errno, or a positive code of the protocol. [`error`](Self::error) explains it.
    pub fn status(&self) -> i32 {
        self.raw.status
    }

    /// The context that the id had when the event was fetched, if it is a `T`.
    pub fn context<T: Any>(&self) -> Option<&T> {
        self.delivery.context.as_deref()?.downcast_ref()
    }

    /// The same, as a reference of your own.
    pub fn shared_context<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.delivery.context.clone()?.downcast().ok()
    }

    /// Takes the context out if it is a `T`.
    #[inline]
    pub(crate) fn take_context<T: Any + Send + Sync>(&mut self) -> Option<Arc<T>> {
        let context = self.delivery.context.take()?;
        context.downcast().map_err(|other| self.delivery.context = Some(other)).ok()
    }

    /// What the peer sent with its request, response or rejection.
    ///
    /// InfiniBand and RoCE do not transmit its length, so there it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        match self.kind() {
            EventKind::User | EventKind::Unknown => &[],
            _ if self.delivery.is_datagram => {
                &self.raw.ud().private_data[..self.raw.ud().private_data_len.into()]
            }
            _ => &self.raw.conn().private_data[..self.raw.conn().private_data_len.into()],
        }
    }

    /// What the peer offered in a request or a response for a connected queue pair.
    pub fn peer_params(&self) -> Option<PeerParams> {
        if self.delivery.is_datagram
            || !matches!(self.kind(), EventKind::ConnectRequest | EventKind::ConnectResponse)
        {
            return None;
        }
        let conn = self.raw.conn();
        let read_depths = self.read_depths();
        Some(PeerParams {
            qp_number: conn.qp_num,
            read_depths: read_depths.unwrap_or_default(),
            has_read_depths: read_depths.is_some(),
            retry_count: conn.retry_count,
            rnr_retry_count: conn.rnr_retry_count,
            flow_control: conn.flow_control != 0,
            has_shared_receive_queue: conn.srq != 0,
            ece: Ece::of_event(&self.raw),
        })
    }

    fn read_depths(&self) -> Option<ReadDepths> {
        let conn = self.raw.conn();
        // For iWARP the kernel puts the driver's inbound depth first.
        let (first, second) = (conn.initiator_depth, conn.responder_resources);
        let report = match &self.delivery.child {
            // An iWARP request names no queue pair, which spares the others a query.
            Some(child) if conn.qp_num == 0 => {
                let device =
                    child.device().ok().filter(|_| matches!(child.transport(), Ok(Transport::Iwarp)));
                device.map_or(DepthReport::Peers, |device| Driver::of(device.index()).depths_in_request)
            }
            None if EventKind::from_raw(self.raw.event) == EventKind::Established => {
                Driver::of(self.delivery.device_index).depths_in_response
            }
            _ => DepthReport::Peers,
        };
        match report {
            DepthReport::Peers => Some(ReadDepths::new(first, second)),
            DepthReport::Ours => Some(ReadDepths::new(second, first)),
            // It is always safe to issue fewer reads, and to serve more.
            DepthReport::Either => Some(ReadDepths::new(first.min(second), first.max(second))),
            DepthReport::Absent => None,
        }
    }

    /// Where to send datagrams, once a service is found or a group joined.
    pub fn destination(&self) -> Option<Destination> {
        let ud = self.raw.ud();
        (self.delivery.is_datagram
            && matches!(self.kind(), EventKind::Established | EventKind::MulticastJoined))
        .then(|| Destination {
            address: decode_address_vector(&ud.ah_attr),
            qp_number: ud.qp_num,
            qkey: ud.qkey,
        })
    }

    /// The group that a multicast event is about.
    pub fn group(&self) -> Option<Address> {
        self.delivery.address.filter(|_| self.raw.uid != self.delivery.key.0)
    }

    /// The argument given to [`write_event`](Identifier::write_event).
    pub fn user_argument(&self) -> Option<u64> {
        (self.kind() == EventKind::User).then(|| self.raw.arg())
    }

    /// The failure that the event reports, if it reports one. A disconnect is not a failure.
    ///
    /// It makes no system call. Printing a [`NoDevice`](ErrorKind::NoDevice) error looks at the host's
    /// interfaces, to suggest an address that would work.
    pub fn error(&self) -> Option<Error> {
        explain(self)
    }

    /// The event if it is of this kind. Otherwise its [`error`](Self::error), or one that says what
    /// came instead.
    #[inline]
    pub fn require(self, kind: EventKind) -> Result<Self> {
        if self.kind() == kind { Ok(self) } else { Err(self.unexpected(kind)) }
    }

    #[cold]
    fn unexpected(&self, expected: EventKind) -> Error {
        self.error().unwrap_or_else(|| {
            let class = match self.kind() {
                EventKind::Disconnected => ErrorKind::Disconnected,
                _ => ErrorKind::InvalidState,
            };
            let cause = format!("\"{}\" came instead of \"{expected}\"", self.kind());
            Error::new(class, "take the expected event", cause).with_peer(self.delivery.address)
        })
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("key", &self.delivery.key.0)
            .field("kind", &self.delivery.kind)
            .field("status", &self.status())
            .field("private_data_len", &self.private_data().len())
            .finish_non_exhaustive()
    }
}

/// What an [`Event`] reports.
///
/// Any kind can come in any state, and newer kernels add kinds. Neither is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_cm_event_type", alias = "rdma_event_str")]
pub enum EventKind {
    /// The peer's address is resolved, and the id has a device.
    AddressResolved,
    /// The peer's address could not be resolved. The id may try again.
    AddressError,
    /// The route is resolved, and the id can connect.
    RouteResolved,
    /// The route could not be resolved.
    RouteError,
    /// A client wants to connect; see [`Event::into_request`].
    ConnectRequest,
    /// The server accepted. The client finishes with [`establish`](Identifier::establish),
    /// and gets no further event for it.
    ///
    /// On iWARP the kernel calls this event "established". It is renamed so that one program runs
    /// on every transport.
    ConnectResponse,
    /// The handshake failed.
    ConnectError,
    /// The peer does not answer, or a datagram service was refused.
    Unreachable,
    /// The peer rejected the connection, or nobody listens.
    Rejected,
    /// An accepted connection is ready, or a datagram service was found.
    Established,
    /// The connection has ended. Answer with [`disconnect`](Identifier::disconnect), or
    /// drop the id.
    Disconnected,
    /// The id's device is going away. Drop the id and all verbs objects of that device.
    DeviceRemoved,
    /// A multicast group was joined.
    MulticastJoined,
    /// A multicast group could not be joined, or was lost.
    MulticastError,
    /// The network interface changed its hardware address, as in a bond's failover.
    AddressChanged,
    /// The queue pair's number may be used again.
    TimewaitExit,
    /// An InfiniBand service was found; see [`services`](Identifier::services).
    ServiceResolved,
    /// An InfiniBand service was not found.
    ServiceError,
    /// The program raised it with [`write_event`](Identifier::write_event).
    User,
    /// A kind that this release does not know; see [`Event::raw_kind`].
    Unknown,
}

/// In the order of the kernel's numbers.
const KINDS: [(EventKind, &str); 19] = [
    (EventKind::AddressResolved, "address resolved"),
    (EventKind::AddressError, "address error"),
    (EventKind::RouteResolved, "route resolved"),
    (EventKind::RouteError, "route error"),
    (EventKind::ConnectRequest, "connect request"),
    (EventKind::ConnectResponse, "connect response"),
    (EventKind::ConnectError, "connect error"),
    (EventKind::Unreachable, "unreachable"),
    (EventKind::Rejected, "rejected"),
    (EventKind::Established, "established"),
    (EventKind::Disconnected, "disconnected"),
    (EventKind::DeviceRemoved, "device removed"),
    (EventKind::MulticastJoined, "multicast joined"),
    (EventKind::MulticastError, "multicast error"),
    (EventKind::AddressChanged, "address changed"),
    (EventKind::TimewaitExit, "timewait exit"),
    (EventKind::ServiceResolved, "service resolved"),
    (EventKind::ServiceError, "service error"),
    (EventKind::User, "user event"),
];

impl EventKind {
    const RAW_USER: u32 = Self::User as u32;

    fn from_raw(raw: u32) -> Self {
        KINDS.get(raw as usize).map_or(Self::Unknown, |&(kind, _)| kind)
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(KINDS.iter().find(|(kind, _)| kind == self).map_or("unknown event", |(_, name)| name))
    }
}

/// What the table adds to a raw event.
pub(crate) struct Delivery {
    pub key: Key,
    pub kind: EventKind,
    pub is_datagram: bool,
    pub is_for_child: bool,
    /// The peer, or the multicast group.
    pub address: Option<Address>,
    pub device_index: Option<u32>,
    pub context: Option<Context>,
    pub child: Option<Identifier>,
}

impl Delivery {
    const NONE: Self = Self {
        key: Key(0),
        kind: EventKind::Unknown,
        is_datagram: false,
        is_for_child: false,
        address: None,
        device_index: None,
        context: None,
        child: None,
    };

    /// `None` if the id, or the multicast join, is gone.
    #[inline]
    pub fn of(file: &Arc<ChannelFile>, raw: &EventReply) -> Option<Self> {
        let mut kind = EventKind::from_raw(raw.event);
        let cookie = Key(raw.uid);
        // Own the child before looking for its listener: a fetched request outlives the listener in
        // the kernel, and only destroying its handle frees it and answers the client.
        let child = (kind == EventKind::ConnectRequest).then(|| file.adopt(raw.id));
        #[allow(clippy::question_mark, reason = "the branch does more with the feature `tracing`")]
        let Some(record) = file.table.find(cookie) else {
            trace!(id = raw.uid, %kind, status = raw.status, "event for a dropped id");
            return None;
        };
        let is_datagram = record.qp_type == QpType::UnreliableDatagram;
        if kind == EventKind::Established && !record.is_child && !is_datagram {
            kind = EventKind::ConnectResponse;
        }
        let (address, device, context, type_of_service) = {
            let mut state = record.state.lock();
            let address = if cookie == record.key {
                state.observe(kind);
                state.endpoints.peer
            } else {
                Some(state.groups.iter().find(|group| group.key == cookie)?.address)
            };
            if kind == EventKind::ConnectResponse {
                state.peer_ece = Ece::of_event(raw);
            }
            (address, state.endpoints.device, state.context.clone(), state.type_of_service)
        };
        let child = child.map(|handle| {
            Identifier::of_request(handle, record.qp_type, Ece::of_event(raw), type_of_service)
        });
        trace!(id = record.key.0, %kind, status = raw.status, "event");
        Some(Self {
            key: record.key,
            kind,
            is_datagram,
            is_for_child: record.is_child,
            address,
            device_index: device.and_then(|device| device.index()),
            context,
            child,
        })
    }
}

impl Ece {
    fn of_event(raw: &EventReply) -> Option<Self> {
        (raw.ece.vendor_id != 0).then(|| Self::new(raw.ece.vendor_id, raw.ece.attr_mod))
    }
}

impl IdState {
    fn observe(&mut self, kind: EventKind) {
        use EventKind::*;
        match kind {
            AddressResolved => self.advance(Phase::AddressResolved),
            RouteResolved => self.advance(Phase::RouteResolved),
            ConnectResponse => {
                self.has_response = true;
                self.advance(Phase::Responded);
            }
            Established => self.advance(Phase::Connected),
            ConnectError | Rejected | Disconnected => self.advance(Phase::Ended),
            DeviceRemoved => self.advance(Phase::Removed),
            // A change of neighbour raises it too, and the handshake may still succeed.
            Unreachable => {}
            AddressError => self.stop_resolving(Phase::Bound),
            RouteError if self.phase == Phase::ResolvingRoute => self.phase = Phase::AddressResolved,
            _ => {}
        }
    }
}

/// What the status of a failure event means.
fn explain(event: &Event) -> Option<Error> {
    use EventKind::*;
    let status = event.status();
    let operation = match event.kind() {
        AddressError => "resolve the address",
        RouteError => "resolve the route",
        ConnectError | Unreachable | Rejected if event.delivery.is_for_child => "accept",
        ConnectError | Unreachable | Rejected => "connect",
        MulticastError => "join the multicast group",
        ServiceError => "resolve the service",
        DeviceRemoved => return Some(Error::os("use the id", libc::ENXIO).with_peer(event.delivery.address)),
        _ => return None,
    };
    let errno = match (event.kind(), status) {
        (_, ..0) => status.saturating_neg(),
        (MulticastError, 0) => libc::EADDRNOTAVAIL,
        _ => libc::ECONNREFUSED,
    };
    let error = Error::os(operation, errno).with_peer(event.delivery.address);
    let has_data = !event.private_data().is_empty();
    let rejected = |error: Error, cause: &'static str| {
        error.because(ErrorKind::Rejected, cause).with_private_data(event.private_data())
    };
    Some(match (event.kind(), status) {
        (AddressError | RouteError, _) if errno == libc::ENODEV => {
            diagnosis::no_device_towards(error, event.delivery.address)
        }
        (AddressError, _) if errno == libc::ETIMEDOUT => {
            error.because(ErrorKind::Unreachable, "no host answers at that address, or its gateway's")
        }
        (AddressError, _) if errno == libc::EINVAL && event.delivery.is_datagram => {
            diagnosis::not_infiniband(error)
        }
        // The kernel found no GID to send from, and reports no status for that.
        (MulticastError, 0) => {
            error.because(ErrorKind::AddrNotAvailable, "the device no longer has the id's local address")
        }
        (ConnectError, _) if errno == libc::EINVAL || errno == libc::EPROTO => {
            error.because(ErrorKind::Protocol, "the peer's answer is not a valid iWARP handshake")
        }
        (Unreachable, reason::SERVICE_UNSUPPORTED) => error,
        (Unreachable, reason::SERVICE_REJECTED) => rejected(error, "rejected by the peer"),
        (Unreachable, _) if errno == libc::ETIMEDOUT => {
            error.because(ErrorKind::TimedOut, "the peer does not answer")
        }
        (Rejected, _) if event.delivery.is_for_child => {
            error.because(ErrorKind::ConnectionAborted, CLIENT_LEFT).with_private_data(event.private_data())
        }
        (Rejected, reason::INVALID_SERVICE_ID) => error,
        (Rejected, reason::CONSUMER_DEFINED) => rejected(error, "rejected by the peer"),
        (Rejected, reason::VENDOR_OPTION_NOT_SUPPORTED) => {
            rejected(error, "vendor options rejected by the peer")
        }
        (Rejected, reason::TIMEOUT) => {
            error.because(ErrorKind::ConnectionAborted, "the peer gave up on the handshake")
        }
        (Rejected, reason::STALE_CONNECTION) => error
            .because(ErrorKind::Rejected, "the peer knows this queue pair number from another connection"),
        (Rejected, reason::INVALID_MTU) => error
            .because(ErrorKind::Rejected, "the peer cannot use the path's MTU; give both ends the same one"),
        // iWARP drivers differ in which errno stands for a rejection.
        (Rejected, ..0) if errno == libc::ECONNRESET || has_data => rejected(error, "rejected by the peer"),
        (Rejected, 0..) => {
            error.because(ErrorKind::Rejected, format!("rejected by the peer's kernel, with reason {status}"))
        }
        (_, 0..) => error.because(ErrorKind::Other, format!("{}, with status {status}", event.kind())),
        _ => error,
    })
}

const WRITE: CallInfo = CallInfo { name: "write an event", needs: "an id of this channel" };

impl Identifier {
    /// Queues a [`User`](EventKind::User) event for this id, behind those already queued.
    ///
    /// Older kernels give [`ErrorKind::Unsupported`].
    #[doc(alias = "rdma_write_cm_event")]
    pub fn write_event(&self, status: i32, argument: u64) -> Result<()> {
        let (event, arg) = (EventKind::RAW_USER, argument);
        self.execute_since_6_18(WRITE, |id| WriteCmEvent {
            id,
            event,
            status,
            arg,
            ..FromZeros::new_zeroed()
        })
    }
}
