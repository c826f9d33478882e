//! Running the system's apt-get as root.

use std::process::Command;
use std::sync::Once;

use crate::paths;
use crate::process::Run;

/// Refreshes apt's lists, once in a run.
pub fn update() {
    static UPDATED: Once = Once::new();
    UPDATED.call_once(|| {
        eprintln!("==> Updating the package lists with apt-get");
        // One unreachable source fails the command, though the others may have all that we need.
        if let Err(error) = get_as_root().arg("update").run() {
            eprintln!("warning: {error:#}");
        }
    });
}

pub fn get_as_root() -> Command {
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
