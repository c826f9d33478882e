//! Finding and opening the device node, or saying why that failed.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use zerocopy::{Immutable, IntoBytes};

use crate::sysfs::{self, Node};
use crate::{Error, ErrorKind, Result};

pub(super) const OPERATION: &str = "open the RDMA connection manager";

pub(super) fn open(nonblocking: bool) -> Result<File> {
    let flags = if nonblocking { libc::O_NONBLOCK } else { 0 };
    let mut opened = Node::CM.open(flags);
    if opened.as_ref().is_err_and(Node::is_missing) && !Path::new(sysfs::CM).exists() {
        let _ = request_module();
        opened = Node::CM.open(flags);
    }
    let file = opened.map_err(explain)?;
    check_version()?;
    Ok(file)
}

fn explain(error: io::Error) -> Error {
    let (missing, node) = (Node::is_missing(&error), Node::CM.path);
    let error = Error::io(OPERATION, error);
    match Node::CM.mknod() {
        Some(mknod) if missing => error.because(
            ErrorKind::NotInstalled,
            format!(
                "the device node {node} is missing; give a container `--device /dev/infiniband`, or run \
                 `mkdir -p /dev/infiniband && {mknod}`"
            ),
        ),
        None if missing => error.because(
            ErrorKind::NotInstalled,
            "the kernel module rdma_ucm is not loaded; run `modprobe rdma_ucm` on the host",
        ),
        _ if error.kind() == ErrorKind::PermissionDenied => error.because(
            ErrorKind::PermissionDenied,
            format!(
                "no permission to use {node}; run `chmod 666 {node}`, or give a container \
                 `--device /dev/infiniband`"
            ),
        ),
        _ => error,
    }
}

/// Without sysfs, as in some containers, the version is taken on trust.
fn check_version() -> Result<()> {
    static CHECKED: AtomicBool = AtomicBool::new(false);
    if CHECKED.load(Ordering::Relaxed) {
        return Ok(());
    }
    if let Some(verdict) = sysfs::check_abi() {
        verdict
            .map_err(|cause| Error::new(ErrorKind::Unsupported, OPERATION, cause).with_errno(libc::ENOSYS))?;
        CHECKED.store(true, Ordering::Relaxed);
    }
    Ok(())
}

/// Asking RDMA netlink about the device makes the kernel load its module, for any user.
fn request_module() -> nix::Result<()> {
    /// `RDMA_NLDEV_CMD_GET_CHARDEV` with one attribute, `RDMA_NLDEV_ATTR_CHARDEV_TYPE`.
    #[derive(IntoBytes, Immutable)]
    #[repr(C)]
    struct GetChardev {
        length: u32,
        kind: u16,
        flags: u16,
        sequence: u32,
        sender: u32,
        attribute_length: u16,
        attribute_kind: u16,
        name: [u8; 8],
    }
    let request = GetChardev {
        length: size_of::<GetChardev>() as u32,
        kind: 5 << 10 | 15,
        flags: libc::NLM_F_REQUEST as u16,
        sequence: 1,
        sender: 0,
        attribute_length: 12,
        attribute_kind: 69,
        name: *b"rdma_cm\0",
    };
    let netlink = socket::socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRDMA,
    )?;
    // The kernel handles the request inside the send, so there is no reply to wait for.
    socket::send(netlink.as_raw_fd(), request.as_bytes(), MsgFlags::empty()).map(drop)
}
