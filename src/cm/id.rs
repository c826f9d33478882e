//! Ids: creating one, what it owns, its options, and how a command runs on it.

use std::any::Any;
use std::fmt;
use std::mem::offset_of;
use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::diagnosis;
use super::file::{ChannelFile, IdHandle, command_error};
use super::queue_pair::{Ece, QpType};
use super::table::{Context, IdRecord, IdState, Key, Phase};
use crate::ucma_abi::{Call, Command, CreateId, Errno, Exchange, NO_HANDLE, ResolveAddr, SetOption, option};
use crate::{Address, Error, ErrorKind, Result};

/// One end of a connection, a listener, or a member of multicast groups: RDMA's socket.
///
/// Dropping it frees the kernel's id and its port at once, whatever events are held and whoever is
/// fetching, and tells the peer. No event for it is fetched afterwards. The drop never waits for the
/// application. It does wait for the kernel: briefly on InfiniBand and RoCE, and on iWARP until a
/// connect that is still unanswered has an outcome.
///
/// The kernel reuses a freed handle at once, so the drop cannot overlap a call:
///
/// ```compile_fail,E0505
/// fn misuse(id: ucma::cm::Identifier) {
///     let listen = || id.listen(1);
///     drop(id);
///     let _ = listen();
/// }
/// ```
#[doc(alias = "rdma_cm_id", alias = "rdma_destroy_id")]
pub struct Identifier {
    pub(super) handle: IdHandle,
    pub(super) record: Arc<IdRecord>,
}

impl Drop for Identifier {
    fn drop(&mut self) {
        self.unlist();
    }
}

/// A command's name in errors, and what it requires of the id.
#[derive(Clone, Copy)]
pub(super) struct CallInfo {
    pub name: &'static str,
    pub needs: &'static str,
}

const RAW: CallInfo = CallInfo { name: "run the command", needs: "other arguments or another state" };

impl Identifier {
    pub(super) fn of_request(
        handle: IdHandle,
        qp_type: QpType,
        peer_ece: Option<Ece>,
        type_of_service: Option<u8>,
    ) -> Self {
        let state = IdState { phase: Phase::Requested, peer_ece, type_of_service, ..IdState::default() };
        Self { record: handle.file.table.list_new(qp_type, true, state), handle }
    }

    /// The name of this id in its events.
    pub fn key(&self) -> Key {
        self.record.key
    }

    /// The type of queue pair that it is for.
    pub fn qp_type(&self) -> QpType {
        self.record.qp_type
    }

    /// Attaches a value, which events fetched from now on hand back. It replaces any earlier one.
    ///
    /// A context that owns this id would keep both alive for good; give it a `Weak`.
    pub fn set_context(&self, context: Arc<dyn Any + Send + Sync>) {
        let previous = self.update(|state| state.context.replace(context));
        drop(previous);
    }

    /// The attached value, if it is a `T`.
    pub fn context<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let context: Context = self.update(|state| state.context.clone())?;
        context.downcast().ok()
    }

    /// Stops events from reaching this id.
    pub(super) fn unlist(&self) {
        if !self.handle.file.is_inherited() {
            self.handle.file.table.unlist(self.key());
            for group in self.update(|state| std::mem::take(&mut state.groups)).iter() {
                self.handle.file.table.unlist(group.key);
            }
        }
    }

    /// Runs `change` under the record's lock. In a forked child, where that lock may never be
    /// released, it sees a blank state instead, and every command fails.
    #[inline]
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut IdState) -> T) -> T {
        if self.handle.file.is_inherited() {
            return on_blank_state(change);
        }
        change(&mut self.record.state.lock())
    }

    pub(super) fn phase(&self) -> Phase {
        self.update(|state| state.phase)
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.phase() == Phase::Listening
    }

    pub(super) fn advance(&self, phase: Phase) {
        self.update(|state| state.advance(phase));
    }

    pub(super) fn file(&self, operation: CallInfo) -> Result<&ChannelFile> {
        self.handle.file.check(operation.name)?;
        Ok(&self.handle.file)
    }

    #[inline]
    pub(super) fn execute<C: Command>(&self, operation: CallInfo, command: C) -> Result<C::Reply> {
        let mut exchange = Exchange::new(command);
        self.call(operation, exchange.call()).map(|()| exchange.reply)
    }

    #[inline(always)]
    pub(super) fn call(&self, operation: CallInfo, call: Call<'_>) -> Result<()> {
        self.file(operation)?.call(call).map_err(|errno| self.error(operation, errno))
    }

    /// Runs a command that the caller builds from the id's handle.
    pub(crate) fn execute_raw<C: Command>(&self, command: impl FnOnce(u32) -> C) -> Result<C::Reply> {
        self.execute(RAW, command(self.handle.number))
    }

    /// An unknown command gives EINVAL, as a wrong state does. With a handle that cannot exist, only a
    /// kernel that knows the command says ENOENT instead.
    pub(super) fn execute_since_6_18<C: Command<Reply = ()>>(
        &self,
        operation: CallInfo,
        command: impl Fn(u32) -> C,
    ) -> Result<()> {
        self.execute(operation, command(self.handle.number)).map_err(|error| {
            let is_unknown = error.raw_os_error() == Some(libc::EINVAL)
                && self.handle.file.execute(command(NO_HANDLE)) == Err(libc::EINVAL);
            if is_unknown { diagnosis::kernel_too_old(error) } else { error }
        })
    }

    #[cold]
    pub(super) fn error(&self, operation: CallInfo, errno: Errno) -> Error {
        match errno {
            libc::EINVAL => self.wrong_state(operation),
            _ => self.addressed(command_error(operation.name, errno)),
        }
    }

    #[cold]
    pub(super) fn wrong_state(&self, operation: CallInfo) -> Error {
        if self.handle.file.is_inherited() {
            return Error::inherited(operation.name);
        }
        if self.phase() == Phase::Removed {
            return self.addressed(Error::os(operation.name, libc::ENXIO));
        }
        let cause = format!("this needs {}, and the id {}", operation.needs, self.phase().describe());
        self.addressed(Error::new(ErrorKind::InvalidState, operation.name, cause).with_errno(libc::EINVAL))
    }

    pub(super) fn addressed(&self, error: Error) -> Error {
        let endpoints = self.update(|state| state.endpoints);
        error.with_local(endpoints.local).with_peer(endpoints.peer)
    }
}

#[cold]
fn on_blank_state<T>(change: impl FnOnce(&mut IdState) -> T) -> T {
    change(&mut IdState::default())
}

impl fmt::Debug for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (phase, endpoints) = self.update(|state| (state.phase, state.endpoints));
        f.debug_struct("Identifier")
            .field("key", &self.key().0)
            .field("phase", &phase)
            .field("local", &endpoints.local)
            .field("peer", &endpoints.peer)
            .finish()
    }
}

/// Options.
impl Identifier {
    /// Sets the type of service of the packets that this end sends. A client sets it before resolving the
    /// route, and its server then uses the same unless it sets its own: on the listener, or on a request's id.
    ///
    /// On iWARP it is up to the driver. Some take a client's and a listener's, and Soft-iWARP none.
    #[doc(alias = "rdma_set_option", alias = "RDMA_OPTION_ID_TOS")]
    pub fn set_type_of_service(&self, value: u8) -> Result<()> {
        let operation = CallInfo { name: "set the type of service", needs: "a live id" };
        self.set_option(operation, option::TOS, &[value])?;
        self.update(|state| state.type_of_service = Some(value));
        Ok(())
    }

    /// Sets the wait for an acknowledgement to 4.096 µs × 2^`exponent`; 0 means no limit. Set it before
    /// resolving the route, so that it reaches the peer too.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    pub fn set_ack_timeout(&self, exponent: u8) -> Result<()> {
        let operation = CallInfo { name: "set the ACK timeout", needs: "an id for a reliable connection" };
        if exponent > 31 {
            let cause = format!("the exponent is {exponent}, and the limit is 31");
            return Err(Error::new(ErrorKind::InvalidInput, operation.name, cause).with_errno(libc::EINVAL));
        }
        self.set_option(operation, option::ACK_TIMEOUT, &[exponent])
    }

    /// Lets other ids that set this bind the same address. Only one of them can listen.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    pub fn set_reuse_address(&self, reuse: bool) -> Result<()> {
        let operation = CallInfo { name: "set address reuse", needs: "an id that is not bound yet" };
        self.set_option(operation, option::REUSEADDR, i32::from(reuse).as_bytes())
    }

    /// Whether a listener on `::` takes IPv6 clients only. Set it before binding; the default is
    /// `net.ipv6.bindv6only`. Soft-iWARP resets IPv4 clients of `::` either way.
    #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
    pub fn set_only_v6(&self, only: bool) -> Result<()> {
        let operation = CallInfo { name: "set IPv6-only", needs: "a new or bound id" };
        self.set_option(operation, option::AFONLY, i32::from(only).as_bytes())
    }

    /// Sets an option by its numbers.
    pub(crate) fn set_raw_option(&self, level: u32, name: u32, value: &[u8]) -> Result<()> {
        self.set_option(RAW, (level, name), value)
    }

    pub(super) fn set_option(&self, operation: CallInfo, which: (u32, u32), value: &[u8]) -> Result<()> {
        let ((level, optname), optlen) = (which, value.len().try_into().unwrap_or(u32::MAX));
        let mut exchange =
            Exchange::new(SetOption { optval: 0, id: self.handle.number, level, optname, optlen });
        self.file(operation)?
            .call(exchange.call().with_payload(value))
            .map_err(|errno| self.error(operation, errno))?;
        match which {
            option::IB_PATH => self.advance(Phase::RouteResolved),
            // A request's attributes may have been fetched with the old value.
            option::ACK_TIMEOUT => self.update(|state| state.transitions = None),
            _ => {}
        }
        Ok(())
    }
}

const CREATE: &str = "create an id";

/// An id that is not created yet, from [`EventChannel::id_builder`](super::EventChannel::id_builder).
#[derive(Debug)]
#[must_use]
pub struct IdentifierBuilder<'a> {
    file: &'a Arc<ChannelFile>,
    space: PortSpace,
    qp_type: QpType,
    context: Option<Context>,
}

impl<'a> IdentifierBuilder<'a> {
    pub(super) fn new(file: &'a Arc<ChannelFile>, space: PortSpace) -> Self {
        Self { file, space, qp_type: space.usual_qp_type(), context: None }
    }

    /// Only [`PortSpace::InfiniBand`] has a choice, and defaults to a reliable connection.
    pub fn qp_type(self, qp_type: QpType) -> Self {
        Self { qp_type, ..self }
    }

    /// The value that the id's events hand back; see [`Identifier::set_context`].
    pub fn context(self, context: Arc<dyn Any + Send + Sync>) -> Self {
        Self { context: Some(context), ..self }
    }

    /// Creates the id.
    pub fn create(self) -> Result<Identifier> {
        self.create_with(None, None).map(|(id, _)| id)
    }

    /// Also tells whether `resolve` succeeded.
    pub(super) fn create_with(
        self,
        resolve: Option<&mut Exchange<ResolveAddr>>,
        peer: Option<Address>,
    ) -> Result<(Identifier, bool)> {
        let Self { file, space, qp_type, context } = self;
        file.check(CREATE)?;
        if space != PortSpace::InfiniBand && qp_type != space.usual_qp_type() {
            let cause =
                format!("port space {space:?} has no {qp_type:?} queue pairs; use PortSpace::InfiniBand");
            return Err(Error::new(ErrorKind::InvalidInput, CREATE, cause).with_errno(libc::EINVAL));
        }
        let mut state =
            IdState { context, is_ip_over_ib: space == PortSpace::IpOverIb, ..IdState::default() };
        if let Some(peer) = peer {
            state.start_resolving(peer);
        }
        let record = file.table.list_new(qp_type, false, state);
        let (uid, ps, qp_type) = (record.key.0, space.as_raw(), qp_type.as_raw());
        let mut create = Exchange::new(CreateId { uid, ps, qp_type, ..FromZeros::new_zeroed() });
        let outcome = match resolve {
            Some(resolve) => {
                file.batch([create.call(), resolve.call().with_previous_handle(offset_of!(ResolveAddr, id))])
            }
            None => file.call(create.call()).map(|()| 1),
        };
        match outcome {
            Ok(done) => {
                let handle = IdHandle { file: Arc::clone(file), number: create.reply };
                Ok((Identifier { handle, record }, done == 2))
            }
            Err(errno) => {
                file.table.unlist(record.key);
                Err(command_error(CREATE, errno))
            }
        }
    }
}

/// A set of port numbers, separate from the others and from those of IP sockets.
///
/// iWARP is the exception: its connections are TCP connections, and occupy the same TCP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_port_space")]
pub enum PortSpace {
    /// Reliable connections.
    Tcp = 0x0106,
    /// Unreliable datagrams and multicast.
    Udp = 0x0111,
    /// Datagrams and multicast that interoperate with IP over InfiniBand.
    IpOverIb = 0x0002,
    /// Any [`QpType`], on InfiniBand and RoCE.
    InfiniBand = 0x013f,
}

impl PortSpace {
    /// The value of `enum rdma_port_space`.
    pub fn as_raw(self) -> u16 {
        self as u16
    }

    /// The port space with that value.
    pub fn from_raw(raw: u16) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::IpOverIb, Self::InfiniBand]
            .into_iter()
            .find(|space| space.as_raw() == raw)
    }

    pub(super) fn usual_qp_type(self) -> QpType {
        match self {
            Self::Tcp | Self::InfiniBand => QpType::ReliableConnection,
            Self::Udp | Self::IpOverIb => QpType::UnreliableDatagram,
        }
    }
}
