//! Resolving names, and the lists that lookups return.

use std::ffi::{c_char, c_int};
use std::net::SocketAddr;
use std::{mem, ptr};

use libc::{sockaddr, socklen_t};
use ucma::Address;
use ucma::cm::PortSpace;
use ucma::internal::abi::{SockaddrIb, decode_sockaddr, encode_sockaddr};
use zerocopy::IntoBytes;

use crate::abi::{AF_IB, RAI_DNS, RAI_FAMILY, RAI_NUMERICHOST, RAI_PASSIVE, RAI_SA, rdma_addrinfo};
use crate::entry::{self, Caller, Errno, INVALID, Result};
use crate::ibv::{self, Zeroed};

/// A list of results. Programs replace and free its parts, so each comes from `malloc`.
pub struct AddrInfoList(*mut rdma_addrinfo);

impl AddrInfoList {
    pub const fn new() -> Self {
        Self(ptr::null_mut())
    }

    /// Puts an entry in front, with the numbers of `like` and copies of the two addresses.
    pub fn push(&mut self, like: &rdma_addrinfo, source: &[u8], destination: &[u8]) -> Result<()> {
        let &rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = like;
        // SAFETY: the allocation has the size of an entry, and the list owns it from here on.
        let entry = unsafe {
            let entry = ibv::created(libc::malloc(size_of::<rdma_addrinfo>()))?.cast::<rdma_addrinfo>();
            let ai_next = mem::replace(&mut self.0, entry.as_ptr());
            entry.write(rdma_addrinfo {
                ai_flags,
                ai_family,
                ai_qp_type,
                ai_port_space,
                ai_next,
                ..Zeroed::zeroed()
            });
            &mut *entry.as_ptr()
        };
        (entry.ai_src_addr, entry.ai_src_len) = duplicate(source)?;
        (entry.ai_dst_addr, entry.ai_dst_len) = duplicate(destination)?;
        Ok(())
    }

    pub fn into_raw(self) -> *mut rdma_addrinfo {
        mem::ManuallyDrop::new(self).0
    }
}

impl Drop for AddrInfoList {
    fn drop(&mut self) {
        while !self.0.is_null() {
            // SAFETY: the list owns each entry, and whatever the entry points to.
            unsafe {
                let entry = self.0.read();
                let (source, destination) = (entry.ai_src_addr.cast(), entry.ai_dst_addr.cast());
                let names = (entry.ai_src_canonname.cast(), entry.ai_dst_canonname.cast());
                for part in
                    [source, destination, names.0, names.1, entry.ai_route, entry.ai_connect, self.0.cast()]
                {
                    libc::free(part);
                }
                self.0 = entry.ai_next;
            }
        }
    }
}

fn duplicate(address: &[u8]) -> Result<(*mut sockaddr, socklen_t)> {
    if address.is_empty() {
        return Ok((ptr::null_mut(), 0));
    }
    // SAFETY: the allocation has the size of what is copied into it.
    unsafe {
        let copy = ibv::created(libc::malloc(address.len()))?.as_ptr();
        copy.copy_from(address.as_ptr().cast(), address.len());
        Ok((copy.cast(), address.len() as socklen_t))
    }
}

/// An `AF_IB` address in a port space. Without a port, the kernel picks one.
pub fn infiniband_sockaddr(gid: [u8; 16], pkey: u16, port_space: c_int, port: u16) -> SockaddrIb {
    let mask = if port_space == 0 { 0 } else { !0xffff } | if port == 0 { 0 } else { 0xffff };
    SockaddrIb {
        sib_family: AF_IB as u16,
        sib_pkey: pkey.into(),
        sib_flowinfo: 0.into(),
        sib_addr: gid,
        sib_sid: (u64::from(port_space.cast_unsigned()) << 16 | u64::from(port)).into(),
        sib_sid_mask: mask.into(),
        sib_scope_id: 0,
    }
}

/// What the C library's resolver found first.
struct Found {
    address: Address,
    socket_type: c_int,
    protocol: c_int,
}

fn raw(space: PortSpace) -> c_int {
    space.as_raw().into()
}

/// Whether the node is a GID, which is written as an IPv6 address is.
fn names_a_gid(hints: &rdma_addrinfo) -> bool {
    const BOTH: c_int = RAI_FAMILY | RAI_NUMERICHOST;
    hints.ai_family == AF_IB && hints.ai_flags & BOTH == BOTH
}

fn resolver_hints(hints: &rdma_addrinfo) -> libc::addrinfo {
    let flag = |ours: c_int, theirs: c_int| if hints.ai_flags & ours != 0 { theirs } else { 0 };
    let ai_socktype = match hints.ai_qp_type.cast_unsigned() {
        ibv::IBV_QPT_UD => libc::SOCK_DGRAM,
        ibv::IBV_QPT_RC | ibv::IBV_QPT_UC | ibv::IBV_QPT_XRC_SEND | ibv::IBV_QPT_XRC_RECV => {
            libc::SOCK_STREAM
        }
        _ => 0,
    };
    libc::addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: match hints.ai_family {
            _ if names_a_gid(hints) => libc::AF_INET6,
            AF_IB => libc::AF_UNSPEC,
            family => family,
        },
        ai_socktype,
        ai_protocol: match hints.ai_port_space.try_into().ok().and_then(PortSpace::from_raw) {
            Some(PortSpace::Tcp) => libc::IPPROTO_TCP,
            Some(PortSpace::Udp | PortSpace::IpOverIb) => libc::IPPROTO_UDP,
            _ => 0,
        },
        ai_addrlen: 0,
        ai_addr: ptr::null_mut(),
        ai_canonname: ptr::null_mut(),
        ai_next: ptr::null_mut(),
    }
}

/// Why a name has no address.
#[derive(Clone, Copy)]
pub enum Failure {
    /// An `EAI_*` code.
    Resolver(c_int),
    System(Errno),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

/// The arguments of `rdma_getaddrinfo`.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub node: *const c_char,
    pub service: *const c_char,
    pub hints: Option<&'a rdma_addrinfo>,
}

impl Query<'_> {
    /// Whether it is for the subnet administrator rather than the resolver. Fails if it is for neither.
    pub fn is_for_a_service(&self) -> Result<bool> {
        let flags = self.hints.map_or(0, |hints| hints.ai_flags);
        match flags & RAI_SA != 0 {
            true if flags & RAI_DNS != 0 || !self.node.is_null() => Err(Errno(libc::EOPNOTSUPP)),
            true if self.service.is_null() => Err(INVALID),
            false if self.is_nameless() && self.hints.is_none() => Err(INVALID),
            is_for_a_service => Ok(is_for_a_service),
        }
    }

    fn is_nameless(&self) -> bool {
        self.node.is_null() && self.service.is_null()
    }

    unsafe fn ask_resolver(&self, caller: Caller) -> Result<Found, Failure> {
        let (hints, mut list) = (self.hints.map(resolver_hints), ptr::null_mut());
        let hints = hints.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the names are null or C strings. On success there is an entry, which we free.
        unsafe {
            match caller.cancellable(|| libc::getaddrinfo(self.node, self.service, hints, &mut list)) {
                0 => {}
                code => return Err(Failure::Resolver(code)),
            }
            let libc::addrinfo {
                ai_addr, ai_addrlen, ai_socktype: socket_type, ai_protocol: protocol, ..
            } = *list;
            let address = decode_sockaddr(entry::bytes(ai_addr, ai_addrlen as usize));
            libc::freeaddrinfo(list);
            Ok(Found { address: address.ok_or(Failure::Resolver(libc::EAI_FAMILY))?, socket_type, protocol })
        }
    }

    /// # Safety
    /// The names are null or C strings, and the addresses of the hints are as long as they say.
    pub unsafe fn resolve(&self, caller: Caller) -> Result<AddrInfoList, Failure> {
        let mut entry = self.hints.copied().unwrap_or_else(Zeroed::zeroed);
        // SAFETY: the caller's promise.
        let (found, source, destination) = unsafe {
            (
                (!self.is_nameless()).then(|| self.ask_resolver(caller)).transpose()?,
                entry::bytes(entry.ai_src_addr, entry.ai_src_len as usize),
                entry::bytes(entry.ai_dst_addr, entry.ai_dst_len as usize),
            )
        };
        let mut list = AddrInfoList::new();
        let Some(Found { address, socket_type, protocol }) = found else {
            list.push(&entry, source, destination)?;
            return Ok(list);
        };

        entry.ai_qp_type = match (entry.ai_qp_type, socket_type) {
            (0, libc::SOCK_STREAM) => ibv::IBV_QPT_RC.cast_signed(),
            (0, libc::SOCK_DGRAM) => ibv::IBV_QPT_UD.cast_signed(),
            (given, _) => given,
        };
        entry.ai_port_space = match (entry.ai_port_space, protocol) {
            (0, libc::IPPROTO_TCP) => raw(PortSpace::Tcp),
            (0, libc::IPPROTO_UDP) => raw(PortSpace::Udp),
            (given, _) => given,
        };
        let (gid, ip, ip_length);
        let found = match address.as_socket_addr() {
            Some(SocketAddr::V6(v6)) if names_a_gid(&entry) => {
                let sockaddr = infiniband_sockaddr(v6.ip().octets(), 0xffff, entry.ai_port_space, v6.port());
                gid = SockaddrIb { sib_scope_id: v6.scope_id().into(), ..sockaddr };
                gid.as_bytes()
            }
            _ => {
                (ip, ip_length) = encode_sockaddr(address);
                &ip[..ip_length.into()]
            }
        };
        entry.ai_family = u16::from_ne_bytes([found[0], found[1]]).into();
        entry.ai_flags &= RAI_PASSIVE;
        match entry.ai_flags {
            RAI_PASSIVE => list.push(&entry, found, &[])?,
            _ => list.push(&entry, source, found)?,
        }
        Ok(list)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(list: *mut rdma_addrinfo) {
    drop(AddrInfoList(list));
}
