//! Creating ids.

use std::any::Any;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::FromZeros;

use super::addressing::encode_resolve;
use super::identifier::Handle;
use super::link::{Link, command_error};
use super::record::{Context, Phase, Record, State};
use super::{Identifier, PortSpace, QpType};
use crate::ucma_abi::{CreateId, Exchange, NO_HANDLE, ResolveAddr};
use crate::{Address, Error, ErrorKind, Result};

const CREATE: &str = "create an id";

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
        Self { link, space, qp_type: space.usual_qp_type(), context: None }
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
        if space != PortSpace::InfiniBand && qp_type != space.usual_qp_type() {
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
