//! Getting QEMU: the distribution's package, or a private copy if apt cannot simply add that.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::archive::Archive;
use crate::process::step;
use crate::{packages, paths};

#[derive(Clone, Debug)]
pub struct Emulator {
    pub is_arm64: bool,
    /// Where a private copy is unpacked.
    root: Option<PathBuf>,
}

impl Emulator {
    pub fn prepare(is_arm64: bool) -> Result<Self> {
        let (package, entry) =
            if is_arm64 { ("qemu-system-arm", "qemu-arm64") } else { ("qemu-system-x86", "qemu") };
        // Asking apt takes seconds.
        let root = paths::cache()?.join(entry);
        if root.exists() {
            return Ok(Self { is_arm64, root: Some(root) });
        }
        // A `qemu-utils` from backports, for one, excludes the release's own QEMU.
        if !packages::is_obstructed(package)? {
            return packages::install(&[package]).map(|()| Self { is_arm64, root: None });
        }
        let is_part = |name: &String| name.contains("qemu") || name == "seabios";
        let (mut parts, libraries): (Vec<_>, _) =
            Archive::System.dependencies(package)?.into_iter().partition(is_part);
        parts.push(package.into());
        packages::install(&libraries.iter().map(String::as_str).collect::<Vec<_>>())?;
        let title = "Unpacking a private QEMU, because its package conflicts with an installed one";
        let root = paths::cached(entry, |root| step(title, || Archive::System.unpack(&parts, root)))?;
        Ok(Self { is_arm64, root: Some(root) })
    }

    pub fn command(&self) -> Command {
        let program = if self.is_arm64 { "qemu-system-aarch64" } else { "qemu-system-x86_64" };
        let Some(root) = &self.root else { return Command::new(program) };
        let mut qemu = Command::new(root.join("usr/bin").join(program));
        qemu.env("QEMU_MODULE_DIR", root.join("usr/lib/x86_64-linux-gnu/qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        qemu
    }
}
