//! Creating ids.

use std::any::Any;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::FromZeros;

use super::Identifier;
use super::addressing::encode_resolve;
use super::identifier::Handle;
use super::link::{Link, command_error};
use super::record::{Context, Phase, Record, State};
use crate::ucma_abi::{CreateId, Exchange, NO_HANDLE, ResolveAddr};
use crate::{Address, Error, ErrorKind, Result};

const CREATE: &str = "create an id";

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
}

/// The service that a queue pair gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_type")]
pub enum QpType {
    /// RC.
    ReliableConnection = 2,
    /// UC.
    UnreliableConnection = 3,
    /// UD.
    UnreliableDatagram = 4,
    /// The sending end of an extended reliable connection.
    XrcSend = 9,
    /// The receiving end of an extended reliable connection.
    XrcReceive = 10,
}

impl QpType {
    /// The value of `enum ibv_qp_type`.
    pub fn as_raw(self) -> u8 {
        self as u8
    }

    /// The type with that value.
    pub fn from_raw(raw: u8) -> Option<Self> {
        use QpType::*;
        [ReliableConnection, UnreliableConnection, UnreliableDatagram, XrcSend, XrcReceive]
            .into_iter()
            .find(|qp_type| qp_type.as_raw() == raw)
    }
}

/// An id that is not created yet, from [`EventChannel::id_builder`](super::EventChannel::id_builder).
#[derive(Debug)]
#[must_use]
pub struct IdentifierBuilder<'a> {
    link: &'a Arc<Link>,
    space: PortSpace,
    qp_type: QpType,
    context: Option<Context>,
}

impl<'a> IdentifierBuilder<'a> {
    pub(super) fn new(link: &'a Arc<Link>, space: PortSpace) -> Self {
        Self { link, space, qp_type: usual_qp_type(space), context: None }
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

    /// Creates the id and starts [`Identifier::resolve_addr`], with one system call.
    pub fn resolve_addr(
        self,
        source: Option<Address>,
        peer: impl Into<Address>,
        timeout: Duration,
    ) -> Result<Identifier> {
        let peer = peer.into();
        let mut resolve = Exchange::blank();
        encode_resolve(resolve.request(), NO_HANDLE, source, peer, timeout);
        let (id, is_resolving) = self.create_with(Some(&mut resolve), Some(peer))?;
        if !is_resolving {
            id.update(|state| state.stop_resolving(Phase::Fresh));
            // The batch lost the errno.
            id.resolve_addr(source, peer, timeout)?;
        }
        Ok(id)
    }

    /// Also tells whether `resolve` succeeded.
    fn create_with(
        self,
        resolve: Option<&mut Exchange<ResolveAddr>>,
        peer: Option<Address>,
    ) -> Result<(Identifier, bool)> {
        let Self { link, space, qp_type, context } = self;
        link.check(CREATE)?;
        if space != PortSpace::InfiniBand && qp_type != usual_qp_type(space) {
            let cause =
                format!("port space {space:?} has no {qp_type:?} queue pairs; use PortSpace::InfiniBand");
            return Err(Error::new(ErrorKind::InvalidInput, CREATE, cause).with_errno(libc::EINVAL));
        }
        let mut state = State { context, is_ip_over_ib: space == PortSpace::IpOverIb, ..State::default() };
        if let Some(peer) = peer {
            state.start_resolving(peer);
        }
        let record = Record::listed(link, qp_type, false, state);
        let (uid, ps, qp_type) = (record.key.0, space.as_raw(), qp_type.as_raw());
        let mut create = Exchange::new(CreateId { uid, ps, qp_type, ..FromZeros::new_zeroed() });
        let outcome = match resolve {
            Some(resolve) => link.batch(&mut [
                create.call(),
                resolve.call().with_previous_handle(offset_of!(ResolveAddr, id)),
            ]),
            None => link.call(create.call()).map(|()| 1),
        };
        match outcome {
            Ok(done) => {
                let handle = Handle { link: Arc::clone(link), number: create.reply };
                Ok((Identifier { handle, record }, done == 2))
            }
            Err(errno) => {
                link.table.unlist(record.key);
                Err(command_error(CREATE, errno))
            }
        }
    }
}

fn usual_qp_type(space: PortSpace) -> QpType {
    match space {
        PortSpace::Tcp | PortSpace::InfiniBand => QpType::ReliableConnection,
        PortSpace::Udp | PortSpace::IpOverIb => QpType::UnreliableDatagram,
    }
}
