//! Ports, devices, routes and multicast groups.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use libc::{EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT, EINVAL, ENETUNREACH, ENODEV, ETIMEDOUT};
use ucma::internal::abi::{Errno, EventReply, ResolveAddr, RouteReply, decode_sockaddr, encode_sockaddr};
use zerocopy::FromZeros;

use super::Model;
use super::state::{Join, Queued, Stage, State, event, kind};

const ANY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
const FIRST_EPHEMERAL_PORT: u16 = 32768;
const MAX_BACKLOG: u32 = 1024;

fn decode(sockaddr: &[u8]) -> Result<SocketAddr, Errno> {
    let address = decode_sockaddr(sockaddr).and_then(|address| address.as_socket_addr());
    address.filter(SocketAddr::is_ipv4).ok_or(EAFNOSUPPORT)
}

fn encode(address: Option<SocketAddr>) -> [u8; 28] {
    let storage = address.map_or([0; 128], |address| encode_sockaddr(address.into()).0);
    std::array::from_fn(|at| storage[at])
}

fn device_with(ip: IpAddr) -> Option<usize> {
    (0..Model::DEVICES).find(|&device| Model::address(device, 0).ip() == ip)
}

fn device_towards(ip: IpAddr) -> Option<usize> {
    let IpAddr::V4(ip) = ip else { return None };
    let [a, b, c, _] = ip.octets();
    device_with([a, b, c, 1].into())
}

impl State {
    pub fn bind(&mut self, handle: u32, sockaddr: &[u8]) -> Result<(), Errno> {
        self.bind_to(handle, decode(sockaddr)?)
    }

    fn bind_to(&mut self, handle: u32, mut address: SocketAddr) -> Result<(), Errno> {
        if self.ids[handle].stage != Stage::Idle {
            return Err(EINVAL);
        }
        let is_wildcard = address.ip().is_unspecified();
        let device = if is_wildcard { None } else { Some(device_with(address.ip()).ok_or(EADDRNOTAVAIL)?) };
        if device.is_some_and(|device| self.is_unplugged[device]) {
            return Err(ENODEV);
        }
        let space = self.ids[handle].space;
        let taken =
            || self.ids.values().filter(|id| id.owns_port && id.space == space).filter_map(|id| id.local);
        if address.port() == 0 {
            let free = (FIRST_EPHEMERAL_PORT..).find(|&port| taken().all(|other| other.port() != port));
            address.set_port(free.ok_or(EADDRNOTAVAIL)?);
        }
        for other in taken().filter(|other| other.port() == address.port()) {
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
        let device = device_towards(remote.ip()).ok_or(ENETUNREACH)?;
        let id = &mut self.ids[handle];
        id.remote = Some(remote);
        let outcome = if device_with(remote.ip()).is_none() || id.device.is_some_and(|own| own != device) {
            event(kind::ADDR_ERROR, -ETIMEDOUT)
        } else if self.is_unplugged[device] {
            event(kind::ADDR_ERROR, -ENODEV)
        } else {
            (id.stage, id.device) = (Stage::AddressResolved, Some(device));
            id.local = id.local.map(|local| Model::address(device, local.port()));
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
        RouteReply {
            src_addr: encode(id.local),
            dst_addr: encode(id.remote),
            port_num: id.device.is_some().into(),
            ibdev_index: id.device.unwrap_or(0) as u32,
            ..FromZeros::new_zeroed()
        }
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
