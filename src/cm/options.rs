//! Options of an id.

use zerocopy::IntoBytes;

use super::identifier::Operation;
use super::record::Phase;
use super::{Identifier, PathRecord};
use crate::ucma_abi::{Exchange, PRIMARY_PATH, PathData, SetOption, option};
use crate::{Error, ErrorKind, Result};

impl Identifier {
    /// Sets the type of service of the connection's packets. Set it before resolving the route, or on
    /// a listener for its connections.
    #[doc(alias = "rdma_set_option", alias = "RDMA_OPTION_ID_TOS")]
    pub fn set_type_of_service(&self, value: u8) -> Result<()> {
        self.set_option(
            Operation { name: "set the type of service", needs: "a live id" },
            option::TOS,
            &[value],
        )
    }

    /// Sets the wait for an acknowledgement to 4.096 µs × 2^`exponent`; 0 means no limit. Set it before
    /// resolving the route, so that it reaches the peer too.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    pub fn set_ack_timeout(&self, exponent: u8) -> Result<()> {
        let operation = Operation { name: "set the ACK timeout", needs: "an id for a reliable connection" };
        if exponent > 31 {
            let cause = format!("the exponent is {exponent}, and the limit is 31");
            return Err(Error::new(ErrorKind::InvalidInput, operation.name, cause).with_errno(libc::EINVAL));
        }
        self.set_option(operation, option::ACK_TIMEOUT, &[exponent])
    }

    /// Lets other ids that set this bind the same address. Only one of them can listen.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    pub fn set_reuse_address(&self, reuse: bool) -> Result<()> {
        let operation = Operation { name: "set address reuse", needs: "an id that is not bound yet" };
        self.set_option(operation, option::REUSEADDR, i32::from(reuse).as_bytes())
    }

    /// Whether a listener on `::` takes IPv6 clients only. Set it before binding; the default is
    /// `net.ipv6.bindv6only`. Soft-iWARP resets IPv4 clients of `::` either way.
    #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
    pub fn set_only_v6(&self, only: bool) -> Result<()> {
        let operation = Operation { name: "set IPv6-only", needs: "a new or bound id" };
        self.set_option(operation, option::AFONLY, i32::from(only).as_bytes())
    }

    /// Gives the id its path, in place of [`resolve_route`](Self::resolve_route). It raises
    /// [`RouteResolved`](super::EventKind::RouteResolved).
    #[doc(alias = "RDMA_OPTION_IB_PATH")]
    pub fn set_path(&self, path: &PathRecord) -> Result<()> {
        let operation = Operation { name: "set the path", needs: "a resolved address on InfiniBand or RoCE" };
        let data = PathData { flags: PRIMARY_PATH, reserved: 0, path_rec: path.to_bytes() };
        self.set_option(operation, option::IB_PATH, data.as_bytes())
    }

    pub(super) fn set_option(&self, operation: Operation, which: (u32, u32), value: &[u8]) -> Result<()> {
        let ((level, optname), optlen) = (which, value.len().try_into().unwrap_or(u32::MAX));
        let mut exchange =
            Exchange::new(SetOption { optval: 0, id: self.handle.number, level, optname, optlen });
        self.link(operation)?
            .call(exchange.call().with_payload(value))
            .map_err(|errno| self.error(operation, errno))?;
        match which {
            option::IB_PATH => self.advance(Phase::RouteResolved),
            // A request's attributes may have been fetched with the old value.
            option::ACK_TIMEOUT => self.update(|state| state.plan = None),
            _ => {}
        }
        Ok(())
    }
}
