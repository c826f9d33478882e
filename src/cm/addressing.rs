//! Binding, listening, and finding the way to a peer.

use std::time::Duration;

use zerocopy::FromZeros;

use super::device::route_query;
use super::diagnosis;
use super::id::{CallInfo, Identifier, IdentifierBuilder};
use super::queue_pair::QpState;
use super::table::{Phase, attribute_query};
use crate::ucma_abi::{
    Bind, Exchange, IbService, Listen, NO_HANDLE, QueryIbService, ResolveAddr, ResolveIbService,
    ResolveRoute, encode_sockaddr, query, write_sockaddr,
};
use crate::{Address, Error, ErrorKind, Result};

const BIND: CallInfo = CallInfo { name: "bind", needs: "a new id" };
const LISTEN: CallInfo = CallInfo { name: "listen", needs: "a new or bound id" };
const RESOLVE_ADDR: CallInfo = CallInfo { name: "resolve the address", needs: "a new or bound id" };
const RESOLVE_ROUTE: CallInfo = CallInfo { name: "resolve the route", needs: "a resolved address" };

impl Identifier {
    /// Takes a local address. With port 0 the kernel picks one; see [`local_addr`](Self::local_addr).
    ///
    /// A specific address also binds the id to its device. A wildcard serves all devices, including
    /// those added later.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: impl Into<Address>) -> Result<()> {
        let address = address.into();
        let (addr, addr_size) = encode_sockaddr(address);
        self.execute(BIND, Bind { id: self.handle.number, addr_size, reserved: 0, addr })
            .map_err(|error| self.explain_bind(error, address))?;
        self.update(|state| {
            state.endpoints.local.get_or_insert(address);
            state.advance(Phase::Bound);
        });
        Ok(())
    }

    /// Starts to take connect requests. An unbound id first gets 0.0.0.0 and a free port.
    ///
    /// `backlog` limits the requests that are not fetched yet; fetched ones do not count. 0, or more
    /// than `net.rdma_ucm.max_backlog` (1024), means that maximum.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.execute(LISTEN, Listen { id: self.handle.number, backlog }).map_err(|error| {
            match error.kind() {
                ErrorKind::AddrInUse => diagnosis::cannot_listen(error.with_local(self.local_addr().ok())),
                _ => error,
            }
        })?;
        self.advance(Phase::Listening);
        Ok(())
    }

    /// Starts to find the local device that leads to `peer`, binding to `source` if given.
    ///
    /// The outcome is [`AddressResolved`](super::EventKind::AddressResolved) or
    /// [`AddressError`](super::EventKind::AddressError). Keep the timeout short and try again: if a
    /// neighbour answers very quickly, the kernel can miss that, and look again only at the timeout.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_addr(
        &self,
        source: Option<Address>,
        peer: impl Into<Address>,
        timeout: Duration,
    ) -> Result<()> {
        let peer = peer.into();
        let file = self.file(RESOLVE_ADDR)?;
        // Before the command, because another thread may fetch its failure event before it returns.
        let earlier = self.update(|state| state.start_resolving(peer));
        let mut resolve = Exchange::blank();
        encode_resolve(resolve.request(), self.handle.number, source, peer, timeout);
        let outcome = file.call(resolve.call());
        let Err(errno) = outcome else { return Ok(()) };
        self.update(|state| state.stop_resolving(earlier));
        let error = self.error(RESOLVE_ADDR, errno);
        Err(match (error.raw_os_error(), source) {
            (Some(libc::ENETUNREACH), _) => {
                error.because(ErrorKind::Unreachable, "this host has no route to it")
            }
            (Some(libc::EINVAL), _) if self.phase() <= Phase::Bound => {
                match self.update(|state| state.endpoints.local).or(source) {
                    Some(local) if !local.has_family_of(peer) => error
                        .with_local(local)
                        .because(ErrorKind::InvalidInput, "the two addresses are of different families"),
                    Some(local) => self.explain_bind(error, local),
                    None => error,
                }
            }
            (_, Some(source)) => self.explain_bind(error, source),
            (Some(libc::ENODEV), None) => diagnosis::no_device_towards(error, Some(peer)),
            _ => error,
        })
    }

    /// Starts to find the path to the resolved address.
    ///
    /// The outcome is [`RouteResolved`](super::EventKind::RouteResolved) or
    /// [`RouteError`](super::EventKind::RouteError). The same system call learns the id's addresses
    /// and device, so asking for them afterwards costs nothing.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let id = self.handle.number;
        let mut resolve = Exchange::new(ResolveRoute { id, timeout_ms: milliseconds(timeout).max(1) });
        let (mut initial, mut route) = (attribute_query(id, QpState::Init), route_query(id));
        let (has_initial, has_endpoints) =
            self.update(|state| (state.initial.is_some(), state.has_final_endpoints));
        let file = self.file(RESOLVE_ROUTE)?;
        let outcome = if !has_endpoints {
            file.batch([resolve.call(), initial.call(), route.call()])
        } else if !has_initial {
            file.batch([resolve.call(), initial.call()])
        } else {
            file.call(resolve.call()).map(|()| 1)
        };
        let done = outcome.map_err(|errno| match self.error(RESOLVE_ROUTE, errno) {
            error if errno == libc::ENODEV => diagnosis::no_device_towards(error, self.peer_addr().ok()),
            error if errno == libc::EINVAL && self.phase() == Phase::AddressResolved => {
                diagnosis::refused_though_ready(error, "its interface's MTU is too small for RoCE")
            }
            error => error,
        })?;
        self.advance(Phase::ResolvingRoute);
        if done > 1 {
            self.learn_initial(&initial.reply);
        }
        // A failure here only means that the next getter asks again.
        if done > 2
            && let Ok(endpoints) = self.decode_endpoints(&route.reply)
        {
            self.learn_endpoints(endpoints);
        }
        Ok(())
    }

    #[cold]
    fn explain_bind(&self, error: Error, address: Address) -> Error {
        let error = error.with_local(address);
        // EACCES also stands for changed credentials, but then no command works.
        if error.raw_os_error() == Some(libc::EACCES) && self.query_route(|_| ()).is_ok() {
            let cause = "a port below 1024 needs the capability CAP_NET_BIND_SERVICE";
            return error.because(ErrorKind::PermissionDenied, cause);
        }
        if error.raw_os_error() == Some(libc::EINVAL) {
            return match self.update(|state| (state.phase, state.is_ip_over_ib)) {
                (Phase::Fresh, true) => diagnosis::lacks_zone(diagnosis::not_infiniband(error), address),
                (Phase::Fresh, false) => diagnosis::lacks_zone(error, address),
                _ => error,
            };
        }
        diagnosis::cannot_bind(error, address)
    }
}

impl IdentifierBuilder<'_> {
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
}

/// Fills in a blank request.
fn encode_resolve(
    request: &mut ResolveAddr,
    id: u32,
    source: Option<Address>,
    peer: Address,
    timeout: Duration,
) {
    (request.id, request.timeout_ms) = (id, milliseconds(timeout));
    request.src_size = source.map_or(0, |source| write_sockaddr(source, &mut request.src_addr));
    request.dst_size = write_sockaddr(peer, &mut request.dst_addr);
}

/// Rounded up, and capped where the kernel's conversion to jiffies would see a negative number.
fn milliseconds(timeout: Duration) -> u32 {
    let fraction = timeout.subsec_nanos().div_ceil(1_000_000);
    timeout.as_secs().saturating_mul(1000).saturating_add(fraction.into()).min(i32::MAX as u64) as u32
}

const RESOLVE_SERVICE: CallInfo =
    CallInfo { name: "resolve the service", needs: "an id bound to an InfiniBand port" };
const SERVICES: CallInfo = CallInfo { name: "list the services", needs: "a resolved service" };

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
    /// [`ServiceResolved`](super::EventKind::ServiceResolved) or [`ServiceError`](super::EventKind::ServiceError).
    ///
    /// Older kernels give [`ErrorKind::Unsupported`], as do RoCE and iWARP.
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
                return Err(
                    Error::new(ErrorKind::TooLarge, RESOLVE_SERVICE.name, cause).with_errno(libc::EINVAL)
                );
            }
        }
        self.execute_since_6_18(RESOLVE_SERVICE, |id| ResolveIbService { id, reserved: 0, ibs }).map_err(
            |error| match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) => {
                    error.because(ErrorKind::Unsupported, "only InfiniBand has a subnet administrator to ask")
                }
                _ => error,
            },
        )
    }

    /// The first 16 addresses that [`resolve_service`](Self::resolve_service) found.
    #[doc(alias = "rdma_query_addrinfo")]
    pub fn services(&self) -> Result<Vec<Address>> {
        let command = QueryIbService { response: 0, id: self.handle.number, option: query::IB_SERVICE };
        let reply = self.execute(SERVICES, command).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSYS) => diagnosis::kernel_too_old(error),
            Some(libc::ENODATA) => self.wrong_state(SERVICES).with_errno(libc::ENODATA),
            _ => error,
        })?;
        let records = reply.recs.iter().take(reply.num_service_recs as usize);
        Ok(records
            .map(|record| Address::infiniband(record.gid, record.pkey.get(), record.id.get()))
            .collect())
    }
}
