//! Turning what libibverbs reports, or silently leaves out, into a cause and a fix.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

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

/// The meaning of an errno from a verb that pins memory: a registration, or a queue on hardware.
#[cold]
pub fn explain_pinning(operation: &'static str, errno: i32) -> Error {
    let error = explain(operation, errno);
    match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        // With a limit of zero the kernel says EPERM.
        (libc::ENOMEM, Ok((limit, _))) | (libc::EPERM, Ok((limit @ 0, _))) if limit != RLIM_INFINITY => {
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

/// The meaning of an errno from opening the node `/dev/infiniband/{node}` of a listed device.
#[cold]
pub fn explain_open(operation: &'static str, errno: i32, node: &str) -> Error {
    // After a refusal libibverbs tries other paths, and reports the errno of the last.
    let direct = fs::File::options().read(true).write(true).open(Path::new("/dev/infiniband").join(node));
    let errno = match direct.map_err(|error| error.raw_os_error()) {
        Ok(_) => return explain(operation, errno),
        Err(cause) => cause.unwrap_or(errno),
    };
    let error = explain(operation, errno);
    match errno {
        libc::EACCES | libc::EPERM => error.because(
            ErrorKind::PermissionDenied,
            format!(
                "no permission for /dev/infiniband/{node}; grant this user or container read and write access"
            ),
        ),
        libc::ENOENT => error.because(ErrorKind::NotInstalled, missing_node(node)),
        _ => error,
    }
}

fn missing_node(node: &str) -> String {
    format!(
        "/dev/infiniband/{node} does not exist; in a container, pass it in with `--device /dev/infiniband`"
    )
}

/// A device that the kernel has, whether or not libibverbs can use it.
pub struct KernelDevice {
    pub name: String,
    pub guid: Option<u64>,
}

impl KernelDevice {
    pub fn all() -> impl Iterator<Item = Self> {
        entries("/sys/class/infiniband").map(|(name, path)| {
            let guid = attribute(&path, "node_guid");
            Self { name, guid: guid.and_then(|text| u64::from_str_radix(&text.replace(':', ""), 16).ok()) }
        })
    }

    /// Why libibverbs does not list it.
    pub fn why_unlisted(&self, operation: &'static str) -> Error {
        let name = &self.name;
        let node = entries("/sys/class/infiniband_verbs")
            .find(|(_, path)| attribute(path, "ibdev").as_ref() == Some(name));
        let cause = match node {
            None => format!("the kernel offers {name} to no program; run `modprobe ib_uverbs`"),
            Some((node, _)) if !Path::new("/dev/infiniband").join(&node).exists() => missing_node(&node),
            Some(_) => format!(
                "libibverbs has no provider for {name}; install ibverbs-providers (Debian, Ubuntu) \
                 or the vendor's package"
            ),
        };
        Error::new(ErrorKind::NotInstalled, operation, cause)
    }
}

fn entries(directory: &str) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

fn attribute(directory: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(name)).ok()?.trim_end().to_owned())
}
