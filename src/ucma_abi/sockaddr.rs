//! Socket addresses in the kernel's forms.

use std::net::{SocketAddr, SocketAddrV6};

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::layouts::{SockaddrStorage, layouts};
use crate::address::{Address, Family, IbAddress, Niche};

const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;
const AF_IB: u16 = 27;

layouts! {
    SockaddrIn { sin_family: u16, sin_port: U16, sin_addr: [u8; 4], sin_zero: [u8; 8] }
    SockaddrIn6 { sin6_family: u16, sin6_port: U16, sin6_flowinfo: u32, sin6_addr: [u8; 16], sin6_scope_id: u32 }
    SockaddrIb {
        sib_family: u16,
        sib_pkey: U16,
        sib_flowinfo: U32,
        sib_addr: [u8; 16],
        sib_sid: U64,
        sib_sid_mask: U64,
        sib_scope_id: u64,
    }
}

/// The address, zero-padded, and its exact size, which the kernel insists on.
pub fn encode_sockaddr(address: Address) -> (SockaddrStorage, u16) {
    let mut storage = [0; 128];
    let size = write_sockaddr(address, &mut storage);
    (storage, size)
}

/// The same, into storage that is all zeros.
pub(crate) fn write_sockaddr(address: Address, storage: &mut SockaddrStorage) -> u16 {
    fn store(storage: &mut SockaddrStorage, sockaddr: impl IntoBytes + Immutable) -> u16 {
        let bytes = sockaddr.as_bytes();
        storage[..bytes.len()].copy_from_slice(bytes);
        bytes.len() as u16
    }
    match address.0 {
        Family::Ip(SocketAddr::V4(v4)) => store(
            storage,
            SockaddrIn {
                sin_family: AF_INET,
                sin_port: v4.port().into(),
                sin_addr: v4.ip().octets(),
                sin_zero: [0; 8],
            },
        ),
        Family::Ip(SocketAddr::V6(v6)) => store(
            storage,
            SockaddrIn6 {
                sin6_family: AF_INET6,
                sin6_port: v6.port().into(),
                sin6_flowinfo: v6.flowinfo(),
                sin6_addr: v6.ip().octets(),
                sin6_scope_id: v6.scope_id(),
            },
        ),
        Family::InfiniBand(ib) => store(
            storage,
            SockaddrIb {
                sib_family: AF_IB,
                sib_pkey: ib.pkey.into(),
                sib_flowinfo: ib.flow_info.into(),
                sib_addr: ib.gid,
                sib_sid: ib.service_id.into(),
                sib_sid_mask: ib.service_id_mask.into(),
                sib_scope_id: ib.scope_id,
            },
        ),
    }
}

/// `None` for an unset address, another family, or too few bytes.
pub fn decode_sockaddr(bytes: &[u8]) -> Option<Address> {
    fn load<T: FromBytes>(bytes: &[u8]) -> Option<T> {
        T::read_from_prefix(bytes).ok().map(|(value, _)| value)
    }
    match load(bytes)? {
        AF_INET => load(bytes).map(|v4: SockaddrIn| (v4.sin_addr, v4.sin_port.get()).into()),
        AF_INET6 => load(bytes).map(|v6: SockaddrIn6| {
            let ip = v6.sin6_addr.into();
            SocketAddr::V6(SocketAddrV6::new(ip, v6.sin6_port.get(), v6.sin6_flowinfo, v6.sin6_scope_id))
                .into()
        }),
        AF_IB => load(bytes).map(|ib: SockaddrIb| {
            Address(Family::InfiniBand(IbAddress {
                gid: ib.sib_addr,
                pkey: ib.sib_pkey.get(),
                flow_info: ib.sib_flowinfo.get(),
                service_id: ib.sib_sid.get(),
                service_id_mask: ib.sib_sid_mask.get(),
                scope_id: ib.sib_scope_id,
                niche: Niche::Unused,
            }))
        }),
        _ => None,
    }
}

pub(crate) fn is_infiniband(sockaddr: &[u8]) -> bool {
    sockaddr.starts_with(AF_IB.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_survives_a_round_trip_and_not_a_cut() {
        let ib = Address::infiniband([7; 16], 0xffff, 0x013f_1234);
        for (address, size) in
            [("192.0.2.1:7".parse().unwrap(), 16), ("[fe80::1%3]:7".parse().unwrap(), 28), (ib, 48)]
        {
            let (storage, actual_size) = encode_sockaddr(address);
            assert_eq!(usize::from(actual_size), size);
            assert_eq!(decode_sockaddr(&storage[..size]), Some(address));
            assert_eq!(decode_sockaddr(&storage[..size - 1]), None);
        }
    }
}
