//! What `localhost` means here. RDMA has no loopback device, so a host reaches itself through any other.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::cm::{self, Identifier};
use crate::{Address, Result};

pub fn is_loopback(address: Address) -> bool {
    address.ip().is_some_and(|ip| ip.is_loopback())
}

/// Whether a client that dials it means this host, as with TCP.
pub fn is_this_host(address: Address) -> bool {
    address.ip().is_some_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

/// Puts IPv4 first among the addresses of `localhost`, so that a listener and its clients agree.
pub fn prefer_ipv4(addresses: &mut [Address]) {
    if addresses.iter().copied().all(is_loopback) {
        addresses.sort_by_key(|address| address.ip().is_some_and(|ip| ip.is_ipv6()));
    }
}

/// This host's addresses that have an RDMA device, with the family and the port of `address`.
pub fn stand_ins(address: Address) -> Result<Vec<SocketAddr>> {
    let mut all: Vec<_> = cm::interfaces()?.into_iter().map(|interface| interface.address).collect();
    all.retain(|local| address.has_family_of((*local).into()));
    all.iter_mut().for_each(|local| local.set_port(address.port()));
    Ok(all)
}

/// What a listener on the loopback `address` really binds. It must then [admit](is_from_this_host) no other host.
pub fn wildcard_for(address: Address) -> Address {
    let ip = if address.ip().is_some_and(|ip| ip.is_ipv6()) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    };
    SocketAddr::new(ip, address.port()).into()
}

/// Whether a request comes from the very address that it has dialled.
///
/// On InfiniBand and RoCE a client may claim any IP address, but the answer goes along its path.
pub fn is_from_this_host(id: &Identifier, local: Address, peer: Address) -> bool {
    let stays_here = |path: &cm::PathRecord| path.source_gid() == path.destination_gid();
    local.ip() == peer.ip() && id.paths().is_ok_and(|paths| paths.iter().all(stays_here))
}
