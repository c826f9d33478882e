//! Getting QEMU: the distribution's package, or a private copy if installing that would remove another.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::step;
use crate::{packages, paths};

const PACKAGE: &str = "qemu-system-x86";
const PROGRAM: &str = "qemu-system-x86_64";
const CACHE_ENTRY: &str = "qemu";

pub fn install() -> Result<()> {
    if private_copy().is_some() {
        return Ok(());
    }
    // A `qemu-utils` from backports, for one, excludes the release's own QEMU.
    let displaced = packages::displaced_by(PACKAGE)?;
    if displaced.is_empty() {
        return packages::install(&[PACKAGE]);
    }
    let (mut parts, libraries): (Vec<_>, Vec<_>) = packages::dependencies(PACKAGE)?
        .into_iter()
        .partition(|name| name.contains("qemu") || name == "seabios");
    parts.push(PACKAGE.into());
    packages::install(&libraries.iter().map(String::as_str).collect::<Vec<_>>())?;
    let title = format!("Unpacking a private QEMU, since installing it would remove {}", displaced.join(" "));
    paths::cached(CACHE_ENTRY, |root| step(&title, || packages::unpack(&parts, root))).map(drop)
}

pub fn command() -> Command {
    Command::new(private_copy().unwrap_or_else(|| PROGRAM.into()))
}

/// QEMU finds its modules and firmware relative to itself.
fn private_copy() -> Option<PathBuf> {
    let program = paths::cache().ok()?.join(CACHE_ENTRY).join("usr/bin").join(PROGRAM);
    program.exists().then_some(program)
}
