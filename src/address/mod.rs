//! The addresses that the connection manager understands.

mod parse;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// An IP socket address, or a native InfiniBand one (`AF_IB`).
///
/// It parses from `192.0.2.1:7471`, `[2001:db8::1]:7471` and `[fe80::1%eth0]:7471`. Spaces around
/// the address are ignored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "rdma_getaddrinfo", alias = "rdma_freeaddrinfo")]
pub struct Address(pub(crate) Family);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Ip(SocketAddr),
    InfiniBand(IbAddress),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct IbAddress {
    pub gid: [u8; 16],
    pub pkey: u16,
    pub flow_info: u32,
    pub service_id: u64,
    pub service_id_mask: u64,
    pub scope_id: u64,
    pub niche: Niche,
}

/// A byte of padding in which an enum can keep its tag. Every id holds two addresses.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(u8)]
pub(crate) enum Niche {
    #[default]
    Unused,
}

impl Address {
    /// A native InfiniBand address. Bits 16 to 31 of the service id are the number of a
    /// [`PortSpace`](crate::cm::PortSpace), and the low 16 are the port.
    #[doc(alias = "AF_IB", alias = "sockaddr_ib")]
    pub fn infiniband(gid: [u8; 16], pkey: u16, service_id: u64) -> Self {
        let service_id_mask = u64::MAX;
        Self(Family::InfiniBand(IbAddress { gid, pkey, service_id, service_id_mask, ..IbAddress::default() }))
    }

    /// The IP address and port, unless this is an InfiniBand address.
    pub fn as_socket_addr(&self) -> Option<SocketAddr> {
        match self.0 {
            Family::Ip(address) => Some(address),
            Family::InfiniBand(_) => None,
        }
    }

    /// The GID, partition key and service id, if this is an InfiniBand address.
    pub fn as_infiniband(&self) -> Option<([u8; 16], u16, u64)> {
        match self.0 {
            Family::Ip(_) => None,
            Family::InfiniBand(ib) => Some((ib.gid, ib.pkey, ib.service_id)),
        }
    }

    /// The port.
    #[doc(alias = "rdma_get_src_port", alias = "rdma_get_dst_port")]
    pub fn port(&self) -> u16 {
        match self.0 {
            Family::Ip(address) => address.port(),
            Family::InfiniBand(ib) => (ib.service_id & ib.service_id_mask) as u16,
        }
    }

    /// Whether it has neither a host nor a port.
    pub(crate) fn is_unspecified(&self) -> bool {
        self.port() == 0
            && match self.0 {
                Family::Ip(address) => address.ip().is_unspecified(),
                Family::InfiniBand(ib) => ib.gid == [0; 16],
            }
    }

    pub(crate) fn has_family_of(&self, other: Self) -> bool {
        self.ip().map(|ip| ip.is_ipv4()) == other.ip().map(|ip| ip.is_ipv4())
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        self.as_socket_addr().map(|address| address.ip())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(Family::Ip(address))
    }
}

impl<I: Into<IpAddr>> From<(I, u16)> for Address {
    fn from(parts: (I, u16)) -> Self {
        SocketAddr::from(parts).into()
    }
}

impl PartialEq<SocketAddr> for Address {
    fn eq(&self, other: &SocketAddr) -> bool {
        self.as_socket_addr() == Some(*other)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Family::Ip(address) => address.fmt(f),
            Family::InfiniBand(ib) => {
                write!(f, "GID {} service {:#x}", Ipv6Addr::from(ib.gid), ib.service_id)
            }
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
