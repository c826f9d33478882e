//! Asking an InfiniBand subnet administrator who offers a service.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Identifier, PortSpace, Service};
use ucma::internal::abi::{decode_sockaddr, encode_sockaddr};
use zerocopy::IntoBytes;

use crate::abi::{AF_IB, RAI_SA, rdma_addrinfo};
use crate::addrinfo::{AddrInfoList, infiniband_sockaddr};
use crate::device::{self, Device};
use crate::entry::{Errno, INVALID, Result};
use crate::ibv::{self, Zeroed};

pub const NOT_FOUND: Errno = Errno(libc::ENOENT);

/// # Safety
/// `text` is a C string.
pub unsafe fn parse<'a>(text: *const c_char) -> Result<Service<'a>> {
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
pub fn found_by(kernel: &Identifier, gid: Option<[u8; 16]>) -> Result<AddrInfoList> {
    let ai_port_space = PortSpace::InfiniBand.as_raw().into();
    let like = rdma_addrinfo { ai_flags: RAI_SA, ai_family: AF_IB, ai_port_space, ..Zeroed::zeroed() };
    let (found, mut list) = (kernel.services()?, AddrInfoList::new());
    for &service in found.iter().rev() {
        let pkey = service.as_infiniband().map_or(0, |(_, pkey, _)| pkey);
        let source = gid.map(|gid| infiniband_sockaddr(gid, pkey, ai_port_space, 0));
        let (destination, length) = encode_sockaddr(service);
        list.push(&like, source.as_ref().map_or(&[], IntoBytes::as_bytes), &destination[..length.into()])?;
    }
    if found.is_empty() { Err(NOT_FOUND) } else { Ok(list) }
}

/// Asks through each active InfiniBand port until one knows the service.
///
/// # Safety
/// `name` is a C string.
pub unsafe fn search_subnets(name: *const c_char) -> Result<AddrInfoList> {
    // SAFETY: the caller's promise.
    let wanted = unsafe { parse(name) }?;
    let ask = |gid| -> Result<AddrInfoList> {
        let channel = EventChannel::open()?;
        let id = channel.create_id(PortSpace::InfiniBand)?;
        let local: Address = decode_sockaddr(infiniband_sockaddr(gid, 0, 0, 0).as_bytes()).ok_or(INVALID)?;
        id.bind(local)?;
        id.resolve_service(wanted)?;
        channel.next_timeout(Duration::from_secs(60))?.require(EventKind::ServiceResolved)?;
        found_by(&id, Some(gid))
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
