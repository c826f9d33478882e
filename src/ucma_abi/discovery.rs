//! Finding and opening the device node, or saying why that failed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use zerocopy::{Immutable, IntoBytes};

use super::ABI_VERSION;
use crate::{Error, ErrorKind, Result};

pub const NODE: &str = "/dev/infiniband/rdma_cm";
/// Exists while the `rdma_ucm` module is loaded.
pub const SYSFS: &str = "/sys/class/misc/rdma_cm";
pub(super) const OPERATION: &str = "open the RDMA connection manager";

pub(super) fn open(nonblocking: bool) -> Result<File> {
    let flags = if nonblocking { libc::O_NONBLOCK } else { 0 };
    let open = |path: &str| File::options().read(true).write(true).custom_flags(flags).open(path);
    let mut opened = open(NODE);
    if opened.as_ref().is_err_and(is_missing) && !Path::new(SYSFS).exists() {
        let _ = request_module();
        opened = open(NODE);
    }
    if opened.as_ref().is_err_and(is_missing)
        && let Some(number) = attribute("dev")
    {
        opened = open(&format!("/dev/char/{number}")).or(opened);
    }
    let file = opened.map_err(explain)?;
    check_version()?;
    Ok(file)
}

/// A node that outlived its driver gives ENODEV or ENXIO.
fn is_missing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO))
}

fn attribute(name: &str) -> Option<String> {
    fs::read_to_string(Path::new(SYSFS).join(name)).ok().map(|text| text.trim().to_owned())
}

fn explain(error: io::Error) -> Error {
    let missing = is_missing(&error);
    let error = Error::io(OPERATION, error);
    match attribute("dev") {
        Some(number) if missing => error.because(
            ErrorKind::NotInstalled,
            format!(
                "the device node {NODE} is missing; give a container `--device /dev/infiniband`, or run \
                 `mkdir -p /dev/infiniband && mknod -m 666 {NODE} c {}`",
                number.replace(':', " ")
            ),
        ),
        None if missing => error.because(
            ErrorKind::NotInstalled,
            "the kernel module rdma_ucm is not loaded; run `modprobe rdma_ucm` on the host",
        ),
        _ if error.kind() == ErrorKind::PermissionDenied => error.because(
            ErrorKind::PermissionDenied,
            format!(
                "no permission to use {NODE}; run `chmod 666 {NODE}`, or give a container \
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
    match attribute("abi_version") {
        Some(version) if version.parse() != Ok(ABI_VERSION) => {
            let cause = format!("the kernel speaks ABI version {version}, and this library {ABI_VERSION}");
            Err(Error::new(ErrorKind::Unsupported, OPERATION, cause).with_errno(libc::ENOSYS))
        }
        version => {
            CHECKED.store(version.is_some(), Ordering::Relaxed);
            Ok(())
        }
    }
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
