//! The checks that keep a release usable: its frozen surface, its minimum Rust, its licences and its installs.

pub mod api;
pub mod installs;
pub mod semver;

use std::process::ExitCode;

use anyhow::Result;

use crate::process::Run;
use crate::tools;

/// `cargo xtask msrv`.
pub fn check_minimum_rust() -> Result<ExitCode> {
    let packages = ["ucma", "ucma-cli", "ucma-librdmacm", "ucma-sideway", "ucma-sim", "ucma-transfer"]
        .map(|name| format!("--package={name}"));
    // A check would miss what the compiler finds only as it generates code.
    tools::oldest_cargo("build")?.args(["--locked", "--all-features"]).args(packages).run()?;
    Ok(ExitCode::SUCCESS)
}

/// `cargo xtask licences`.
pub fn check_licences() -> Result<ExitCode> {
    tools::cargo_deny()?.args(["--all-features", "--workspace", "check", "licenses", "bans"]).run()?;
    Ok(ExitCode::SUCCESS)
}
