//! Checks of what is installed and permitted.

use std::fs::File;
use std::io;
use std::path::Path;

use nix::libc::{EMFILE, ENFILE};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use ucma::ErrorKind;
use ucma::internal::abi::ABI_VERSION;
use ucma::internal::is_exempt_from_memlock;
use ucma::internal::sysfs::{self, KernelDevice, Node};
use ucma::verbs::Device;

use super::report::Finding;
use crate::failure::{Exit, Failure, Result};
use crate::units;

const PASS_DEVICES: &str = "docker run --device /dev/infiniband ...";

/// Without a few to spare, every check would take its files for missing.
pub fn require_descriptors() -> Result {
    const NEEDED: usize = 16;
    let held: io::Result<Vec<_>> = (0..NEEDED).map(|_| File::open("/")).collect();
    match held.map_err(|error| error.raw_os_error()) {
        Err(Some(EMFILE | ENFILE)) => {
            Err(Failure::new(Exit::Host, "too few file descriptors are left; raise `ulimit -n`"))
        }
        _ => Ok(()),
    }
}

pub fn cm_module() -> Finding {
    module("rdma_ucm", sysfs::CM)
}

pub fn verbs_module() -> Finding {
    module("ib_uverbs", sysfs::VERBS)
}

fn module(name: &str, sign: &str) -> Finding {
    let finding = if Path::new(sign).exists() {
        Finding::good((), "loaded")
    } else if Path::new("/sys/class").exists() {
        Finding::bad("not loaded", format!("sudo modprobe {name}")).in_container("run that on the host")
    } else {
        Finding::bad("not visible, because sysfs is not mounted", "sudo mount -t sysfs sysfs /sys")
            .in_container("docker run --volume /sys:/sys:ro ...")
    };
    finding.about(name)
}

pub fn abi() -> Finding {
    match sysfs::check_abi().unwrap_or_else(|| Err("the kernel does not tell its version".into())) {
        Ok(()) => Finding::good((), format!("version {ABI_VERSION}")),
        Err(cause) => {
            Finding::bad(cause, "uname -r   # and install a release of ucma that knows that kernel")
        }
    }
}

pub fn cm_node() -> Finding {
    node((), &Node::CM)
}

pub fn verbs_node(device: KernelDevice) -> Finding<KernelDevice> {
    let name = device.name.clone();
    match device.node() {
        Some(found) => node(device, &found),
        None => Finding::bad("its driver offers no node to programs", format!("sudo dmesg | grep {name}")),
    }
    .about(name)
}

fn node<T>(value: T, node: &Node) -> Finding<T> {
    let path = &node.path;
    let Err(error) = node.open(0) else {
        return Finding::good(value, format!("{path} can be opened"));
    };
    let make = node.mknod().map_or_else(|| "sudo udevadm trigger".into(), |mknod| format!("sudo {mknod}"));
    match error.kind() {
        io::ErrorKind::NotFound => {
            Finding::bad(format!("{path} is missing"), format!("sudo mkdir -p /dev/infiniband && {make}"))
        }
        io::ErrorKind::PermissionDenied => {
            Finding::bad(format!("no permission to open {path}"), format!("sudo chmod 666 {path}"))
        }
        // A node that outlived its driver has the wrong number.
        _ => Finding::bad(format!("cannot open {path}: {error}"), format!("sudo rm {path} && {make}")),
    }
    .in_container(PASS_DEVICES)
}

pub fn libibverbs() -> Finding {
    match ucma::internal::load_libibverbs() {
        Ok(()) => Finding::good((), "installed"),
        Err(error) => missing_package(&error, "libibverbs1"),
    }
}

pub fn provider(KernelDevice { name }: &KernelDevice) -> Finding<Device> {
    match Device::open_by_name(name) {
        Ok(device) => Finding::good(device, "libibverbs can drive it"),
        Err(error) if error.kind() == ErrorKind::NotInstalled => missing_package(&error, "ibverbs-providers"),
        Err(error) => Finding::bad(error.to_string(), format!("VERBS_LOG_LEVEL=4 ibv_devinfo -d {name}")),
    }
    .about(name)
}

/// Outside Debian's family, one package holds the library and its providers.
fn missing_package<T>(error: &ucma::Error, debian_package: &str) -> Finding<T> {
    let has = |program: &str| Path::new("/usr/bin").join(program).exists();
    let others =
        [("dnf", "install libibverbs"), ("zypper", "install libibverbs"), ("pacman", "-S rdma-core")];
    let command = match others.into_iter().find(|(program, _)| has(program) && !has("apt-get")) {
        Some((program, arguments)) => format!("{program} {arguments}"),
        None => format!("apt-get install {debian_package}"),
    };
    Finding::bad(error.to_string(), format!("sudo {command}")).in_container("install that in the image")
}

pub fn devices(wanted: Option<&str>) -> Finding<Vec<KernelDevice>> {
    let all: Vec<_> = KernelDevice::all().collect();
    let names: Vec<_> = all.iter().map(|device| device.name.as_str()).collect();
    let list = names.join(", ");
    match wanted {
        _ if names.is_empty() => Finding::bad(
            "no RDMA device: load the adapter's driver, or add a software device to an Ethernet interface",
            "sudo rdma link add rxe0 type rxe netdev INTERFACE",
        )
        .in_container(
            "docker run --network host ..., or on the host: sudo rdma dev set DEVICE netns NAMESPACE",
        ),
        None => Finding::good(all, list),
        Some(name) if names.contains(&name) => Finding::good(vec![KernelDevice { name: name.into() }], name),
        Some(name) => Finding::bad(
            format!("no device is named {name:?}; this host has {list}"),
            format!("ucma doctor --device {}", names[0]),
        ),
    }
}

pub fn memlock() -> Finding {
    /// Below this a program gets a dozen connections with the default buffers, and nothing else.
    const NEEDED: u64 = 1 << 20;
    const COMFORTABLE: u64 = 64 << 20;
    let (soft, hard) = match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((RLIM_INFINITY, _)) => return Finding::good((), "locked memory is unlimited"),
        Ok(limits) => limits,
        Err(errno) => return Finding::bad(format!("cannot read the limit: {errno}"), "ulimit -l"),
    };
    let limit = format!("locked memory is limited to {}", units::size(soft));
    if soft >= COMFORTABLE {
        return Finding::good((), limit);
    }
    let fix = match hard {
        COMFORTABLE.. => "ulimit -l \"$(ulimit -H -l)\"",
        _ => "sudo prlimit --memlock=unlimited --pid $$",
    };
    let fix = format!("{fix}   # for a service: LimitMEMLOCK=infinity");
    let low = |why: &str| {
        Finding::bad(format!("{limit}, {why}"), &fix).in_container("docker run --ulimit memlock=-1 ...")
    };
    match soft {
        _ if is_exempt_from_memlock() => low("for programs without this one's CAP_IPC_LOCK").tolerable(()),
        NEEDED.. => low("and every RDMA buffer counts against that").tolerable(()),
        _ => low("which is too little for RDMA's buffers"),
    }
}
