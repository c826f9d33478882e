//! Installing the distribution's packages.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::archive::Archive;
use crate::process::Run;
use crate::{apt, paths};

/// What the library's data path loads at run time.
pub const VERBS: &[&str] = &["libibverbs1", "ibverbs-providers"];

const INSTALL: [&str; 4] = ["install", "--yes", "--no-install-recommends", "--no-remove"];

/// Whether this is Debian, Ubuntu or one of their kin.
pub fn have_apt() -> bool {
    Path::new("/etc/debian_version").exists()
}

/// Installs those of `packages` that are missing. Without apt it can only name them.
pub fn install(packages: &[&str]) -> Result<()> {
    if !have_apt() {
        eprintln!("note: this needs your distribution's equivalents of Debian's {}", packages.join(" "));
        return Ok(());
    }
    if missing(packages)?.is_empty() {
        return Ok(());
    }
    let _lock = paths::lock("packages")?;
    let missing = missing(packages)?;
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("==> Installing missing packages with apt-get: {}", missing.join(" "));
    apt::update();
    apt::get_as_root()
        .args(INSTALL)
        .args(&missing)
        .run()
        .with_context(|| format!("install these packages as root, then try again: {}", missing.join(" ")))
}

/// Whether apt cannot add `package` while it keeps every installed one.
pub fn is_obstructed(package: &str) -> Result<bool> {
    if !have_apt() || missing(&[package])?.is_empty() {
        return Ok(false);
    }
    let is_known = || Archive::System.search(&format!("^{package}$")).map(|found| !found.is_empty());
    // A fresh machine has no lists.
    let is_known = is_known()? || {
        let _lock = paths::lock("packages")?;
        apt::update();
        is_known()?
    };
    Ok(is_known && Command::new("apt-get").arg("--simulate").args(INSTALL).arg(package).read().is_err())
}

fn missing<'a>(packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let format = "--showformat=${db:Status-Status} ${Package}\n";
    let known = Command::new("dpkg-query").args(["--show", format]).read()?;
    let installed: Vec<_> = known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    Ok(packages.iter().copied().filter(|package| !installed.contains(package)).collect())
}
