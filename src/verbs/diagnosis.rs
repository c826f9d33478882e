//! Turning what libibverbs reports, or silently leaves out, into a cause and a fix.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::sysfs::{self, KernelDevice, Node};
use crate::{Error, ErrorKind};

/// The meaning of an errno from any verb.
#[cold]
pub fn explain(operation: &'static str, errno: i32) -> Error {
    let error = Error::os(operation, errno);
    match errno {
        libc::EIO | libc::ENODEV => error.because(ErrorKind::DeviceRemoved, "the RDMA device was removed"),
        0 => error.because(ErrorKind::Other, "the device's provider failed and gave no reason"),
        _ => error,
    }
}

/// The meaning of an errno from a verb that makes an object on the device.
#[cold]
pub fn explain_creation(operation: &'static str, errno: i32) -> Error {
    let cause = match errno {
        // From `rdmacg_try_charge`, and from mlx5's firmware when it has no resources (`cmd_status_to_err`).
        libc::EAGAIN => {
            "the cgroup's limit on RDMA objects is reached, or the adapter's own; raise `hca_object` and \
             `hca_handle` in its rdma.max"
        }
        // A table of the driver's is full: irdma says EOVERFLOW, and those with a bitmap or an IDA say ENOSPC.
        libc::ENOMEM | libc::ENOSPC | libc::EOVERFLOW => {
            "the device has no room for another; `ibv_devinfo -v` lists its limits, such as max_pd and max_qp"
        }
        _ => return explain(operation, errno),
    };
    Error::os(operation, errno).because(ErrorKind::ResourceExhausted, cause)
}

/// The same for one that pins memory: a registration, or a queue on hardware.
#[cold]
pub fn explain_pinning(operation: &'static str, errno: i32) -> Error {
    let error = explain_creation(operation, errno);
    match (errno, locked_memory_limit()) {
        // With a limit of zero the kernel says EPERM.
        (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => {
            let cause = format!(
                "out of locked memory, which is limited to {} KiB, or of device resources; \
                 raise `ulimit -l` (LimitMEMLOCK in a systemd unit)",
                limit / 1024
            );
            error.because(ErrorKind::ResourceExhausted, cause)
        }
        _ => error,
    }
}

fn locked_memory_limit() -> Option<u64> {
    if_simulated!(host => host.locked_memory_limit());
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

/// The meaning of an errno from opening the node `/dev/infiniband/{node}` of a listed device.
#[cold]
pub fn explain_open(operation: &'static str, errno: i32, node: &str) -> Error {
    // After a refusal libibverbs tries other paths, and reports the errno of the last.
    let node = Node::verbs(node);
    let errno = match node.open(0).map_err(|error| error.raw_os_error()) {
        Ok(_) => return explain_creation(operation, errno),
        Err(cause) => cause.unwrap_or(errno),
    };
    let error = explain(operation, errno);
    match errno {
        libc::EACCES | libc::EPERM => error.because(
            ErrorKind::PermissionDenied,
            format!("no permission for {}; grant this user or container read and write access", node.path),
        ),
        libc::ENOENT => error.because(ErrorKind::NotInstalled, missing_node(&node)),
        _ => error,
    }
}

/// The error for a process that is short of descriptors, if this one is.
///
/// The loader and libibverbs then take every file for missing, and they hold up to four at a time.
#[cold]
pub fn descriptor_shortage(operation: &'static str) -> Option<Error> {
    let held: io::Result<Vec<_>> = (0..4).map(|_| File::open("/")).collect();
    let errno = held.err()?.raw_os_error().filter(|&errno| matches!(errno, libc::EMFILE | libc::ENFILE))?;
    Some(Error::os(operation, errno))
}

/// Why libibverbs does not list a device that the kernel has.
pub fn explain_unlisted(operation: &'static str, device: &KernelDevice) -> Error {
    let name = &device.name;
    let cause = match device.node() {
        None if Path::new(sysfs::VERBS).exists() => {
            let cause = format!("{name} is being added or removed, or its driver serves only the kernel");
            return Error::new(ErrorKind::NoDevice, operation, cause);
        }
        None => format!("the kernel offers {name} to no program; run `modprobe ib_uverbs`"),
        Some(node) if !Path::new(&*node.path).exists() => missing_node(&node),
        Some(_) => format!(
            "libibverbs has no provider for {name}; install ibverbs-providers (Debian, Ubuntu) \
             or the vendor's package"
        ),
    };
    Error::new(ErrorKind::NotInstalled, operation, cause)
}

fn missing_node(node: &Node) -> String {
    format!("{} does not exist; in a container, pass it in with `--device /dev/infiniband`", node.path)
}
