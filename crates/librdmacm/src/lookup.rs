//! Lookups that end in an event, and lookups of InfiniBand services.

use std::ffi::{CStr, c_char, c_int};
use std::mem;
use std::time::Duration;

use ucma::Address;
use ucma::cm::{self, EventChannel, EventKind, Identifier, PortSpace, Service};
use ucma::internal::abi::{decode_sockaddr, encode_sockaddr};
use zerocopy::IntoBytes;

use crate::abi::{AF_IB, RAI_SA, kind, rdma_addrinfo};
use crate::addrinfo::{Failure, List, Query, infiniband_sockaddr};
use crate::device::{self, Device};
use crate::entry::{self, Errno, INVALID, Out, Result};
use crate::ibv::{self, Zeroed};
use crate::id::{Id, State};
use crate::{notice, route};

const NOT_FOUND: Errno = Errno(libc::ENOENT);

/// How far `rdma_resolve_addrinfo` has come on an id.
pub enum Lookup {
    Idle,
    Pending,
    Done(List),
}

/// # Safety
/// `text` is a C string.
unsafe fn service<'a>(text: *const c_char) -> Result<Service<'a>> {
    let mut end = text.cast_mut();
    Errno(0).set();
    // SAFETY: the caller's promise; `end` stays within the string.
    unsafe {
        let number = libc::strtoull(text, &mut end, 0);
        if ibv::errno() == 0 && end != text.cast_mut() && *end == 0 {
            return Ok(Service::Id(number));
        }
        CStr::from_ptr(text).to_str().map(Service::Name).map_err(|_| INVALID)
    }
}

/// The services that the id has found, each with `gid` as its source if that is given.
fn services(kernel: &Identifier, gid: Option<[u8; 16]>) -> Result<List> {
    let ai_port_space = PortSpace::InfiniBand.as_raw().into();
    let like = rdma_addrinfo { ai_flags: RAI_SA, ai_family: AF_IB, ai_port_space, ..Zeroed::zeroed() };
    let (found, mut list) = (kernel.services()?, List::new());
    for &service in found.iter().rev() {
        let pkey = service.as_infiniband().map_or(0, |(_, pkey, _)| pkey);
        let source = gid.map(|gid| infiniband_sockaddr(gid, pkey, ai_port_space, 0));
        let (destination, length) = encode_sockaddr(service);
        list.push(&like, source.as_ref().map_or(&[], IntoBytes::as_bytes), &destination[..length.into()])?;
    }
    if found.is_empty() { Err(NOT_FOUND) } else { Ok(list) }
}

/// Keeps what the subnet administrator answered, for `rdma_query_addrinfo`.
pub fn take_services(source: &cm::Event, id: &Id, kernel: &Identifier, state: &mut State) -> Result<()> {
    state.lookup = Lookup::Idle;
    if source.kind() == EventKind::ServiceResolved {
        route::refresh(id, kernel, state)?;
        state.lookup = Lookup::Done(services(kernel, None)?);
    }
    Ok(())
}

/// Asks through each active InfiniBand port until one knows the service.
///
/// # Safety
/// `name` is a C string.
pub unsafe fn search_subnets(name: *const c_char) -> Result<List> {
    // SAFETY: the caller's promise.
    let wanted = unsafe { service(name) }?;
    let ask = |gid| -> Result<List> {
        let channel = EventChannel::open()?;
        let id = channel.create_id(PortSpace::InfiniBand)?;
        let local: Address = decode_sockaddr(infiniband_sockaddr(gid, 0, 0, 0).as_bytes()).ok_or(INVALID)?;
        id.bind(local)?;
        id.resolve_service(wanted)?;
        channel.next_timeout(Duration::from_secs(60))?.require(EventKind::ServiceResolved)?;
        services(&id, Some(gid))
    };
    let devices = device::lease_all()?;
    let mut gids = devices
        .iter()
        .flat_map(|device| device.infiniband_ports.iter().filter_map(|&port| gid_if_active(device, port)));
    gids.find_map(|gid| ask(gid).ok()).ok_or(NOT_FOUND)
}

fn gid_if_active(device: &Device, port: u8) -> Option<[u8; 16]> {
    let (mut attr, mut gid) = (ibv::ibv_port_attr::zeroed(), ibv::ibv_gid::zeroed());
    // SAFETY: the context is open, the structs are whole, and a GID is plain bytes.
    unsafe {
        let is_active =
            ibv::ibv_query_port(device.context, port, &mut attr) == 0 && attr.state >= ibv::IBV_PORT_ACTIVE;
        (is_active && ibv::ibv_query_gid(device.context, port, 0, &mut gid) == 0).then_some(gid.raw)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addrinfo(
    id: Option<&Id>,
    node: *const c_char,
    name: *const c_char,
    hints: Option<&rdma_addrinfo>,
) -> c_int {
    entry::status(|caller| {
        let (id, query) = (id.ok_or(INVALID)?, Query { node, service: name, hints });
        // SAFETY: the program's names and hints are whole.
        let answer = (!query.is_for_a_service()?).then(|| unsafe { query.resolve(caller) });
        id.run(caller, |kernel, state| {
            if !matches!(state.lookup, Lookup::Idle) {
                return Err(Errno(libc::EBUSY));
            }
            state.lookup = match answer {
                None => {
                    // SAFETY: as above.
                    kernel.resolve_service(unsafe { service(name) }?)?;
                    Lookup::Pending
                }
                Some(Ok(list)) => {
                    notice::post(id, state, kind::ADDRINFO_RESOLVED, 0, 0).map(|()| Lookup::Done(list))?
                }
                Some(Err(Failure::Resolver(code))) => {
                    let errno = if code == libc::EAI_AGAIN { libc::EAGAIN } else { libc::ENOENT };
                    notice::post(id, state, kind::ADDRINFO_ERROR, -errno, 0).map(|()| Lookup::Idle)?
                }
                Some(Err(Failure::System(errno))) => return Err(errno),
            };
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_query_addrinfo(id: Option<&Id>, result: Out<*mut rdma_addrinfo>) -> c_int {
    entry::status(|_| {
        let (id, result) = id.zip(result).ok_or(INVALID)?;
        let lookup = &mut id.lock()?.state.lookup;
        let Lookup::Done(list) = lookup else { return Err(NOT_FOUND) };
        result.write(mem::replace(list, List::new()).into_raw());
        *lookup = Lookup::Idle;
        Ok(())
    })
}
