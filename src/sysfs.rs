//! What sysfs says of the RDMA modules, the devices and their nodes. Reading it loads no module.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::ucma_abi::ABI_VERSION;

/// Exists while the `rdma_ucm` module is loaded.
pub const CM: &str = "/sys/class/misc/rdma_cm";
/// Exists while the `ib_uverbs` module is loaded.
pub const VERBS: &str = "/sys/class/infiniband_verbs";
const DEVICES: &str = "/sys/class/infiniband";

/// The names in a folder, sorted; none if it is missing.
pub fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// The text of a file, trimmed.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Fails, saying why, if the kernel's ABI is not ours. `None` if sysfs does not tell.
pub fn check_abi() -> Option<Result<(), String>> {
    let version = attribute(Path::new(CM).join("abi_version"))?;
    Some(if version.parse() == Ok(ABI_VERSION) {
        Ok(())
    } else {
        Err(format!("the kernel speaks ABI version {version}, and ucma {ABI_VERSION}"))
    })
}

/// A device that the kernel has, whether or not libibverbs can use it.
#[derive(Clone, Debug)]
pub struct KernelDevice {
    /// Such as `mlx5_0`.
    pub name: String,
}

impl KernelDevice {
    /// Sorted by name.
    pub fn all() -> impl Iterator<Item = Self> {
        entries(DEVICES).into_iter().map(|name| Self { name })
    }

    /// Where its attributes are.
    pub fn folder(&self) -> PathBuf {
        Path::new(DEVICES).join(&self.name)
    }

    /// Its node GUID.
    pub fn guid(&self) -> Option<u64> {
        u64::from_str_radix(&attribute(self.folder().join("node_guid"))?.replace(':', ""), 16).ok()
    }

    /// The node through which libibverbs drives it, if the kernel offers one.
    pub fn node(&self) -> Option<Node> {
        let mut nodes = entries(VERBS).into_iter().map(|name| Node::verbs(&name));
        nodes.find(|node| node.attribute("ibdev").as_ref() == Some(&self.name))
    }
}

/// A file that belongs in `/dev/infiniband`.
#[derive(Debug)]
pub struct Node {
    /// Where programs look for it.
    pub path: Cow<'static, str>,
    folder: Cow<'static, str>,
}

impl Node {
    /// The connection manager's.
    pub const CM: Self = Self { path: Cow::Borrowed("/dev/infiniband/rdma_cm"), folder: Cow::Borrowed(CM) };

    /// A device's, by a name such as `uverbs0`.
    pub fn verbs(name: &str) -> Self {
        Self { path: format!("/dev/infiniband/{name}").into(), folder: format!("{VERBS}/{name}").into() }
    }

    /// Opens it with these extra flags, by its device number if the path leads nowhere.
    pub fn open(&self, flags: i32) -> io::Result<File> {
        let open = |path: &str| File::options().read(true).write(true).custom_flags(flags).open(path);
        open(&self.path).or_else(|error| {
            let number = Self::is_missing(&error).then(|| self.attribute("dev")).flatten();
            number.and_then(|number| open(&format!("/dev/char/{number}")).ok()).ok_or(error)
        })
    }

    /// Whether that is why it could not be opened. One that outlived its driver gives ENODEV or ENXIO.
    pub fn is_missing(error: &io::Error) -> bool {
        matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO))
    }

    /// The shell command that makes it, if its driver is loaded.
    pub fn mknod(&self) -> Option<String> {
        Some(format!("mknod -m 666 {} c {}", self.path, self.attribute("dev")?.replace(':', " ")))
    }

    fn attribute(&self, name: &str) -> Option<String> {
        attribute(Path::new(&*self.folder).join(name))
    }
}
