//! Getting QEMU: the distribution's package, or a private copy if apt cannot simply add that.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::step;
use crate::{packages, paths};

const PACKAGE: &str = "qemu-system-x86";
const PROGRAM: &str = "qemu-system-x86_64";

#[derive(Clone, Debug)]
pub enum Emulator {
    Installed,
    Unpacked { root: PathBuf },
}

impl Emulator {
    pub fn prepare() -> Result<Self> {
        // Asking apt takes seconds.
        let root = paths::cache()?.join("qemu");
        if root.exists() {
            return Ok(Self::Unpacked { root });
        }
        // A `qemu-utils` from backports, for one, excludes the release's own QEMU.
        if !packages::is_obstructed(PACKAGE)? {
            return packages::install(&[PACKAGE]).map(|()| Self::Installed);
        }
        let is_part = |name: &String| name.contains("qemu") || name == "seabios";
        let (mut parts, libraries): (Vec<_>, _) =
            packages::dependencies(PACKAGE)?.into_iter().partition(is_part);
        parts.push(PACKAGE.into());
        packages::install(&libraries.iter().map(String::as_str).collect::<Vec<_>>())?;
        let title = "Unpacking a private QEMU, because its package conflicts with an installed one";
        let root = paths::cached("qemu", |root| step(title, || packages::unpack(&parts, root)))?;
        Ok(Self::Unpacked { root })
    }

    pub fn command(&self) -> Command {
        let Self::Unpacked { root } = self else { return Command::new(PROGRAM) };
        let mut qemu = Command::new(root.join("usr/bin").join(PROGRAM));
        qemu.env("QEMU_MODULE_DIR", root.join("usr/lib/x86_64-linux-gnu/qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        qemu
    }
}
