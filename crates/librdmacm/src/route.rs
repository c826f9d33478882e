//! The addresses, device and paths that programs read from an id's struct.

use std::cell::Cell;
use std::ffi::c_int;

use ucma::Address;
use ucma::cm::Identifier;
use ucma::internal::abi::{
    PRIMARY_PATH, QueryAddr, RouteReply, SockaddrIb, SockaddrStorage, UserPathRec, decode_sockaddr, query,
};
use ucma::internal::{self, DeviceName};

use crate::abi::{AF_IB, ibv_sa_path_rec, rdma_ib_addr};
use crate::device;
use crate::entry::{self, INVALID, Result};
use crate::id::{Id, IdState};

/// Fills in everything with one query, where librdmacm makes up to three.
pub fn refresh(id: &Id, kernel: &Identifier, state: &mut IdState) -> Result<()> {
    internal::query_route(kernel, |reply| show(reply, id, kernel, state))?
}

fn show(reply: &RouteReply, id: &Id, kernel: &Identifier, state: &mut IdState) -> Result<()> {
    let route = &id.route;
    if reply.src_addr.starts_with(&(AF_IB as u16).to_ne_bytes()) {
        let whole = internal::execute(kernel, |id| QueryAddr { response: 0, id, option: query::ADDR })?;
        route.addr.src_storage.set(whole.src_addr);
        route.addr.dst_storage.set(whole.dst_addr);
    } else {
        store(&reply.src_addr, &route.addr.src_storage);
        store(&reply.dst_addr, &route.addr.dst_storage);
    }
    if reply.port_num == 0 {
        return Ok(());
    }

    if state.device.is_none() {
        let index = Some(reply.ibdev_index).filter(|&index| index != u32::MAX);
        let device = state.device.insert(device::lease(DeviceName { index, guid: reply.node_guid.get() })?);
        id.verbs.set(device.context);
        id.pd.set(device.pd);
        id.port_num.set(reply.port_num);
    }
    let UserPathRec { sgid, dgid, pkey, .. } = reply.ib_route[0];
    let has_partitions = state.device()?.infiniband_ports.contains(&reply.port_num);
    let pkey = if has_partitions { pkey.get().to_be() } else { 0 };
    route.addr.addr.set(rdma_ib_addr { alignment: [], sgid, dgid, pkey });
    if reply.num_paths > 0 {
        for (shown, raw) in id.paths.iter().zip(&reply.ib_route).take(reply.num_paths as usize) {
            shown.set(path(raw));
        }
        route.path_rec.set(id.paths.as_ptr().cast_mut().cast());
        route.num_paths.set(reply.num_paths.min(2) as c_int);
    }
    Ok(())
}

pub fn is_infiniband(storage: &Cell<SockaddrStorage>) -> bool {
    storage.get().starts_with(&(AF_IB as u16).to_ne_bytes())
}

/// No IP address is longer than this, so the rest of the storage keeps its zeros.
fn store(sockaddr: &[u8; 28], storage: &Cell<SockaddrStorage>) {
    // SAFETY: the storage is longer, and a cell lends no references.
    unsafe { storage.as_ptr().cast::<[u8; 28]>().write(*sockaddr) }
}

/// The fields that do not come from the kernel have the values that librdmacm gives them.
fn path(raw: &UserPathRec) -> ibv_sa_path_rec {
    const EXACTLY: u8 = 2;
    ibv_sa_path_rec {
        alignment: [],
        dgid: raw.dgid,
        sgid: raw.sgid,
        dlid: raw.dlid.get().to_be(),
        slid: raw.slid.get().to_be(),
        raw_traffic: 0,
        flow_label: raw.flow_label.get().to_be(),
        hop_limit: raw.hop_limit,
        traffic_class: raw.traffic_class,
        reversible: raw.reversible as c_int,
        numb_path: 1,
        pkey: raw.pkey.get().to_be(),
        sl: raw.sl,
        mtu_selector: EXACTLY,
        mtu: raw.mtu as u8,
        rate_selector: EXACTLY,
        rate: raw.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: raw.packet_life_time,
        preference: PRIMARY_PATH as u8,
    }
}

/// # Safety
/// `sockaddr` is null, or a whole address of the family that it names.
pub unsafe fn read_address(sockaddr: *const libc::sockaddr) -> Result<Address> {
    if sockaddr.is_null() {
        return Err(INVALID);
    }
    // SAFETY: the caller's promise. Every address starts with its family.
    let length = match unsafe { sockaddr.cast::<libc::sa_family_t>().read_unaligned() }.into() {
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        AF_IB => size_of::<SockaddrIb>(),
        _ => return Err(INVALID),
    };
    // SAFETY: the caller's promise.
    decode_sockaddr(unsafe { entry::bytes(sockaddr, length) }).ok_or(INVALID)
}

/// In network byte order, or 0 if there is no address.
pub fn port(sockaddr: SockaddrStorage) -> u16 {
    let port =
        |address: Address| address.as_infiniband().map_or(address.port(), |(_, _, service)| service as u16);
    decode_sockaddr(&sockaddr).map_or(0, port).to_be()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| port(id.route.addr.src_storage.get()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: Option<&Id>) -> u16 {
    id.map_or(0, |id| port(id.route.addr.dst_storage.get()))
}
