//! What QEMU boots: a kernel, and an initial file system with its modules and our scripts.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Kernel;
use crate::archive::Archive;
use crate::packages;
use crate::paths::{self, Scratch};
use crate::process::Run;

const SCRIPTS: [(&str, &str); 2] =
    [("init", include_str!("init.sh")), ("network", include_str!("network.sh"))];

/// Modules do not load on demand in the guest, so this includes those that others only ask for.
const MODULES: &str = "virtio_pci 9pnet_virtio 9p overlay veth dummy sch_netem rdma_rxe rdma_ucm iw_cm";
/// Checksums that rxe and siw need, which newer kernels have built in under other names.
const OPTIONAL_MODULES: &str = "crc32_generic crc32c_generic libcrc32c";

#[derive(Debug)]
pub struct Image {
    /// Changes whenever the contents do.
    pub name: String,
    /// The folder that holds `lib/modules`.
    pub root: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
}

impl Image {
    /// `usr` is a mount command for `init.sh`, which gives the guest another `/usr`.
    pub fn prepare(kernel: &Kernel, iwarp: bool, usr: &str) -> Result<Self> {
        let root = kernel.root()?;
        let mut hasher = DefaultHasher::new();
        let files = modules(kernel, &root, iwarp)?;
        (SCRIPTS, &files, usr).hash(&mut hasher);
        let name = format!("{}-{:016x}", kernel.release, hasher.finish());
        let initrd = paths::cached(&format!("initrd-{name}"), |initrd| {
            pack(kernel, &files, usr, initrd).context("cannot make the guest's boot image")
        })?;
        Ok(Self { name, kernel: root.join(format!("boot/vmlinuz-{}", kernel.release)), root, initrd })
    }
}

/// The files of the modules to load, dependencies first.
fn modules(kernel: &Kernel, root: &Path, iwarp: bool) -> Result<Vec<PathBuf>> {
    let resolve = |names: &str| -> Result<Vec<PathBuf>> {
        let mut modprobe = Command::new("modprobe");
        modprobe.env("PATH", paths::search_path()).args(["--config=/dev/null", "--show-depends", "--all"]);
        let plan =
            modprobe.arg("-d").arg(root).args(["-S", &kernel.release]).args(names.split(' ')).read()?;
        Ok(plan.lines().filter_map(|line| Some(line.strip_prefix("insmod ")?.trim_end().into())).collect())
    };
    let mut files: Vec<_> = OPTIONAL_MODULES.split(' ').flat_map(resolve).flatten().collect();
    files.extend(resolve(MODULES)?);
    if iwarp {
        files.extend(resolve("siw").or_else(|_| kernel.build_siw().map(|module| vec![module]))?);
    }
    let mut seen = std::collections::HashSet::new();
    files.retain(|file| seen.insert(file.clone()));
    Ok(files)
}

fn pack(kernel: &Kernel, modules: &[PathBuf], usr: &str, initrd: &Path) -> Result<()> {
    let scratch = Scratch::new()?;
    let tree = scratch.path();
    for folder in ["bin", "host", "modules"] {
        fs::create_dir(tree.join(folder))?;
    }
    let archive = if kernel.archive == Archive::Arm64 { Archive::Arm64 } else { Archive::System };
    fs::copy(busybox(archive)?, tree.join("bin/busybox"))?;
    fs::write(tree.join("mount-usr"), usr)?;
    for (name, text) in SCRIPTS {
        fs::write(tree.join(name), text)?;
        fs::set_permissions(tree.join(name), Permissions::from_mode(0o755))?;
    }
    // Decompressing here is many times quicker than under emulation.
    for (position, module) in modules.iter().enumerate() {
        let reader = match module.extension().and_then(|extension| extension.to_str()) {
            Some("xz") => "xzcat",
            Some("gz") => "zcat",
            Some("zst") => packages::install(&["zstd"]).map(|()| "zstdcat")?,
            _ => "cat",
        };
        let plain = File::create(tree.join(format!("modules/{position:03}.ko")))?;
        Command::new(reader).arg(module).stdout(plain).run()?;
    }
    Command::new("sh")
        .args(["-c", r#"find . | "$0" cpio -o -H newc"#])
        .arg(busybox(Archive::System)?)
        .current_dir(tree)
        .stdout(File::create(initrd)?)
        .read()?;
    Ok(())
}

/// A static busybox. Installing Debian's would displace the dynamic one, so it is only unpacked.
fn busybox(archive: Archive) -> Result<PathBuf> {
    let root = match packages::have_apt() {
        true => paths::cached(&archive.cache_name("busybox"), |root| {
            archive.unpack(&["busybox-static".into()], root)
        })?,
        false => "/".into(),
    };
    let mut places = ["bin", "usr/bin", "sbin", "usr/sbin"].iter().map(|bin| root.join(bin).join("busybox"));
    places.find(|place| place.exists()).context("the guest needs a statically linked busybox")
}
