//! The commands that came with Linux 6.18.

use zerocopy::FromZeros;

use super::identifier::Operation;
use super::{EventKind, Identifier};
use crate::ucma_abi::{Command, IbService, NO_HANDLE, QueryIbService, ResolveIbService, WriteCmEvent, query};
use crate::{Address, Error, ErrorKind, Result};

const RESOLVE: Operation =
    Operation { name: "resolve the service", needs: "an id bound to an InfiniBand port" };
const SERVICES: Operation = Operation { name: "list the services", needs: "a resolved service" };
const WRITE: Operation = Operation { name: "write an event", needs: "an id of this channel" };

/// How a service is registered with an InfiniBand subnet administrator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service<'a> {
    /// By its service id.
    Id(u64),
    /// By its name, of at most 63 bytes.
    Name(&'a str),
}

impl Identifier {
    /// Starts to ask the subnet administrator who offers a service. The outcome is
    /// [`ServiceResolved`](EventKind::ServiceResolved) or [`ServiceError`](EventKind::ServiceError).
    ///
    /// Older kernels give [`ErrorKind::Unsupported`], which is all that has been tested.
    #[doc(alias = "rdma_resolve_addrinfo")]
    pub fn resolve_service(&self, service: Service<'_>) -> Result<()> {
        let mut ibs = IbService::new_zeroed();
        match service {
            Service::Id(id) => (ibs.service_id, ibs.flags) = (id, IbService::BY_ID),
            Service::Name(name) if name.len() < ibs.service_name.len() => {
                ibs.service_name[..name.len()].copy_from_slice(name.as_bytes());
                ibs.flags = IbService::BY_NAME;
            }
            Service::Name(name) => {
                let cause = format!("its name is {} bytes, and the limit is 63", name.len());
                return Err(Error::new(ErrorKind::TooLarge, RESOLVE.name, cause).with_errno(libc::EINVAL));
            }
        }
        self.execute_recent(RESOLVE, |id| ResolveIbService { id, reserved: 0, ibs })
    }

    /// The first 16 addresses that [`resolve_service`](Self::resolve_service) found.
    #[doc(alias = "rdma_query_addrinfo")]
    pub fn services(&self) -> Result<Vec<Address>> {
        let command = QueryIbService { response: 0, id: self.handle.number, option: query::IB_SERVICE };
        let reply = self.execute(SERVICES, command).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSYS) => too_old(error),
            _ => error,
        })?;
        let records = reply.recs.iter().take(reply.num_service_recs as usize);
        Ok(records
            .map(|record| Address::infiniband(record.gid, record.pkey.get(), record.id.get()))
            .collect())
    }

    /// Queues a [`User`](EventKind::User) event for this id, behind those already queued.
    ///
    /// Older kernels give [`ErrorKind::Unsupported`], which is all that has been tested.
    #[doc(alias = "rdma_write_cm_event")]
    pub fn write_event(&self, status: i32, argument: u64) -> Result<()> {
        let (event, arg) = (EventKind::RAW_USER, argument);
        self.execute_recent(WRITE, |id| WriteCmEvent { id, event, status, arg, ..FromZeros::new_zeroed() })
    }

    /// An unknown command gives EINVAL, as a wrong state does. With a handle that cannot exist, only a
    /// kernel that knows the command says ENOENT instead.
    fn execute_recent<C: Command<Reply = ()>>(
        &self,
        operation: Operation,
        command: impl Fn(u32) -> C,
    ) -> Result<()> {
        self.execute(operation, command(self.handle.number)).map_err(|error| {
            let is_unknown = error.raw_os_error() == Some(libc::EINVAL)
                && self.handle.link.execute(command(NO_HANDLE)) == Err(libc::EINVAL);
            if is_unknown { too_old(error) } else { error }
        })
    }
}

fn too_old(error: Error) -> Error {
    error.because(ErrorKind::Unsupported, "unsupported by this kernel; it needs Linux 6.18 or later")
}
