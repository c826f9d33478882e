//! Ports, devices, routes and multicast groups.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use libc::{EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT, EINVAL, ENETUNREACH, ENODEV, ETIMEDOUT};
use ucma::internal::abi::{Errno, EventReply, ResolveAddr, RouteReply, decode_sockaddr, encode_sockaddr};
use zerocopy::FromZeros;

use crate::stage::Stage;
use crate::state::{Device, Join, Queued, State, event, kind};

const ANY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
const FIRST_EPHEMERAL_PORT: u16 = 32768;
const DEFAULT_PARTITION: u16 = 0xffff;
const MAX_BACKLOG: u32 = 1024;

fn decode(sockaddr: &[u8]) -> Result<SocketAddr, Errno> {
    let address = decode_sockaddr(sockaddr).and_then(|address| address.as_socket_addr());
    address.filter(SocketAddr::is_ipv4).ok_or(EAFNOSUPPORT)
}

fn encode(address: Option<SocketAddr>) -> [u8; 28] {
    let storage = address.map_or([0; 128], |address| encode_sockaddr(address.into()).0);
    std::array::from_fn(|at| storage[at])
}

impl State {
    fn device_with(&self, ip: IpAddr) -> Option<usize> {
        self.devices.iter().position(|device| device.ip == ip)
    }

    /// Of several devices on the network, that which an id is `bound` to, or else has the address, or else works.
    pub fn device_towards(&self, host: usize, bound: Option<usize>, ip: IpAddr) -> Option<usize> {
        let IpAddr::V4(ip) = ip else { return None };
        let has_route = |device: &Device| {
            let is_near = (device.ip.to_bits() ^ ip.to_bits()).leading_zeros() >= device.prefix_len;
            device.host == host && is_near && !device.is_down
        };
        let routes = self.devices.iter().enumerate().filter(|(_, device)| has_route(device));
        let best = routes
            .min_by_key(|&(index, device)| (bound != Some(index), device.ip != ip, device.is_unplugged));
        best.map(|(index, _)| index)
    }

    pub fn bind(&mut self, handle: u32, sockaddr: &[u8]) -> Result<(), Errno> {
        self.bind_to(handle, decode(sockaddr)?)
    }

    fn bind_to(&mut self, handle: u32, mut address: SocketAddr) -> Result<(), Errno> {
        if self.ids[handle].stage != Stage::Idle {
            return Err(EINVAL);
        }
        let is_wildcard = address.ip().is_unspecified();
        let host = self.ids[handle].host;
        let device = self.device_with(address.ip()).filter(|&device| self.devices[device].host == host);
        if device.is_none() && !is_wildcard {
            return Err(EADDRNOTAVAIL);
        }
        if device.is_some_and(|device| self.devices[device].is_unplugged) {
            return Err(ENODEV);
        }
        let space = self.ids[handle].space;
        let holders = self.ids.values().filter(|id| id.owns_port && (id.host, id.space) == (host, space));
        let taken: Vec<_> = holders.filter_map(|id| id.local).collect();
        if address.port() == 0 {
            let ports: BTreeSet<_> = taken.iter().map(SocketAddr::port).collect();
            let free = (FIRST_EPHEMERAL_PORT..=u16::MAX).find(|port| !ports.contains(port));
            address.set_port(free.ok_or(EADDRNOTAVAIL)?);
        }
        for other in taken.into_iter().filter(|other| other.port() == address.port()) {
            if is_wildcard || other.ip().is_unspecified() {
                return Err(EADDRNOTAVAIL);
            } else if other == address {
                return Err(EADDRINUSE);
            }
        }
        let id = &mut self.ids[handle];
        (id.stage, id.local, id.owns_port, id.device) = (Stage::Bound, Some(address), true, device);
        Ok(())
    }

    /// Binds an id that has no address yet.
    fn ensure_bound(&mut self, handle: u32, address: SocketAddr) -> Result<(), Errno> {
        if self.ids[handle].stage == Stage::Bound { Ok(()) } else { self.bind_to(handle, address) }
    }

    pub fn listen(&mut self, handle: u32, backlog: u32) -> Result<(), Errno> {
        self.ensure_bound(handle, ANY)?;
        let id = &mut self.ids[handle];
        id.stage = Stage::Listening;
        id.backlog = if (1..MAX_BACKLOG).contains(&backlog) { backlog } else { MAX_BACKLOG };
        Ok(())
    }

    pub fn resolve_addr(&mut self, handle: u32, command: &ResolveAddr) -> Result<(), Errno> {
        let remote = decode(&command.dst_addr)?;
        self.ensure_bound(handle, if command.src_size == 0 { ANY } else { decode(&command.src_addr)? })?;
        let id = &self.ids[handle];
        let device = self.device_towards(id.host, id.device, remote.ip()).ok_or(ENETUNREACH)?;
        let peer_device = self.device_with(remote.ip());
        let id = &mut self.ids[handle];
        id.remote = Some(remote);
        let outcome = if peer_device.is_none() || id.device.is_some_and(|own| own != device) {
            event(kind::ADDR_ERROR, -ETIMEDOUT)
        } else if self.devices[device].is_unplugged {
            event(kind::ADDR_ERROR, -ENODEV)
        } else {
            (id.stage, id.device, id.peer_device) = (Stage::AddressResolved, Some(device), peer_device);
            id.local = id.local.map(|local| (self.devices[device].ip, local.port()).into());
            event(kind::ADDR_RESOLVED, 0)
        };
        self.raise(handle, outcome);
        Ok(())
    }

    pub fn resolve_route(&mut self, handle: u32) -> Result<(), Errno> {
        if self.ids[handle].stage != Stage::AddressResolved {
            return Err(EINVAL);
        }
        self.ids[handle].stage = Stage::RouteResolved;
        self.raise(handle, event(kind::ROUTE_RESOLVED, 0));
        Ok(())
    }

    pub fn route(&self, handle: u32) -> RouteReply {
        let id = &self.ids[handle];
        let mut reply =
            RouteReply { src_addr: encode(id.local), dst_addr: encode(id.remote), ..FromZeros::new_zeroed() };
        (reply.port_num, reply.ibdev_index) = (id.device.is_some().into(), id.device.unwrap_or(0) as u32);
        if let Some(device) = id.device.map(|device| &self.devices[device]) {
            reply.node_guid = device.guid.into();
            reply.ib_route[0].pkey = if device.is_iwarp { 0 } else { DEFAULT_PARTITION }.into();
        }
        reply
    }

    pub fn join(&mut self, owner: u32, uid: u64) -> Result<u32, Errno> {
        let id = &self.ids[owner];
        if !id.is_datagram
            || id.device.is_none()
            || !matches!(id.stage, Stage::Bound | Stage::AddressResolved)
        {
            return Err(EINVAL);
        }
        let serial = self.next_serial();
        let join = self.joins.insert(Join { serial, owner, is_abandoned: false });
        let reply = EventReply { uid, id: join, ..event(kind::MULTICAST_JOIN, 0) };
        self.queue(Queued { owner, child: None, join: Some(join), reply });
        Ok(join)
    }
}
