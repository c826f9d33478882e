//! Installing the distribution's packages.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result};

use crate::archive::Archive;
use crate::paths;
use crate::process::Run;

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
    update();
    apt_get_as_root()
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
        update();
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

/// Refreshes apt's lists, once in a run.
pub fn update() {
    static UPDATED: Once = Once::new();
    UPDATED.call_once(|| {
        eprintln!("==> Updating the package lists with apt-get");
        // One unreachable source fails the command, though the others may have all that we need.
        if let Err(error) = apt_get_as_root().arg("update").run() {
            eprintln!("warning: {error:#}");
        }
    });
}

fn apt_get_as_root() -> Command {
    // SAFETY: the call has no arguments and cannot fail.
    let root = unsafe { libc::geteuid() } == 0;
    let mut command = Command::new(if root { "env" } else { "sudo" });
    if !root {
        command.arg("env");
    }
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-o", "DPkg::Lock::Timeout=300"]);
    command.args(["-o", "Dpkg::Use-Pty=0"]);
    command.env("PATH", paths::search_path()).stdout(std::io::stderr());
    command
}
