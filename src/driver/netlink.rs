//! Asking the kernel for a device's driver, which it tells over netlink only.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Remembers the last answer, which stays true because the kernel does not reuse a device's index.
pub fn driver_id(index: u32) -> Option<u32> {
    static LAST: AtomicU64 = AtomicU64::new(u64::MAX);
    if_simulated!(host => host.driver_id(index));
    let last = LAST.load(Ordering::Relaxed);
    if last >> 32 == u64::from(index) {
        return Some(last as u32);
    }
    let id = ask_kernel(index)?;
    LAST.store(u64::from(index) << 32 | u64::from(id), Ordering::Relaxed);
    Some(id)
}

/// `RDMA_NLDEV_CMD_GET_CHARDEV`, for the client `RDMA_NL_NLDEV`.
const GET_CHARDEV: u16 = 5 << 10 | 15;
const DEVICE_INDEX: u16 = 1;
const CHARDEV_TYPE: u16 = 69;
const DRIVER_ID: u16 = 73;

/// `struct nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// `struct nlattr`. Its length includes itself, but not the padding after the value.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Attribute {
    len: u16,
    kind: u16,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    header: Header,
    index_attribute: Attribute,
    index: u32,
    type_attribute: Attribute,
    chardev_type: [u8; 8],
}

fn ask_kernel(index: u32) -> Option<u32> {
    let len = size_of::<Question>() as u32;
    let question = Question {
        header: Header { len, kind: GET_CHARDEV, flags: libc::NLM_F_REQUEST as u16, sequence: 1, port: 0 },
        index_attribute: Attribute { len: 8, kind: DEVICE_INDEX },
        index,
        type_attribute: Attribute { len: 11, kind: CHARDEV_TYPE },
        chardev_type: *b"uverbs\0\0",
    };
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkRDMA);
    let socket = socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol).ok()?;
    socket::send(socket.as_raw_fd(), question.as_bytes(), MsgFlags::empty()).ok()?;

    // The kernel has answered by the time `send` returns.
    let mut answer = [0; 512];
    let len = socket::recv(socket.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT).ok()?;
    driver_id_in(&answer[..len])
}

fn driver_id_in(answer: &[u8]) -> Option<u32> {
    let (header, mut rest) = Header::read_from_prefix(answer).ok()?;
    if header.kind != GET_CHARDEV {
        return None;
    }
    loop {
        let (attribute, value) = Attribute::read_from_prefix(rest).ok()?;
        if attribute.kind == DRIVER_ID {
            return u32::read_from_prefix(value).ok().map(|(id, _)| id);
        }
        let value_len = usize::from(attribute.len).checked_sub(size_of::<Attribute>())?;
        rest = value.get(value_len.next_multiple_of(4)..)?;
    }
}
