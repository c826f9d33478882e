//! Programs that no distribution package provides. They come from rustup, conda-forge or crates.io.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, step};
use crate::{cargo, paths};

const MINIMUM_RUST: &str = env!("CARGO_PKG_RUST_VERSION");

/// A cargo command of the minimum Rust version, which builds in [`oldest_target`].
pub fn oldest_cargo(subcommand: &str) -> Result<Command> {
    let bin = oldest_toolchain()?;
    let mut command = Command::new(bin.join("cargo"));
    command.arg(subcommand).current_dir(paths::workspace()).env("CARGO_TARGET_DIR", oldest_target()?);
    command.env("RUSTC", bin.join("rustc")).env("RUSTDOC", bin.join("rustdoc"));
    // Only procedural macros are ever run.
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
    Ok(command)
}

pub fn oldest_target() -> Result<PathBuf> {
    Ok(paths::build()?.with_file_name(format!("rust-{MINIMUM_RUST}")))
}

fn oldest_toolchain() -> Result<PathBuf> {
    if has("micromamba") {
        return from_conda_forge(&format!("rust={MINIMUM_RUST}"));
    }
    let install = ["toolchain", "install", "--profile=minimal", "--no-self-update", MINIMUM_RUST];
    step(&format!("Installing Rust {MINIMUM_RUST}"), || Command::new("rustup").args(install).read())?;
    let cargo = Command::new("rustup").args(["which", "--toolchain", MINIMUM_RUST, "cargo"]).read()?;
    Ok(PathBuf::from(cargo.trim()).parent().context("rustup names no cargo")?.to_owned())
}

pub fn cargo_deny() -> Result<Command> {
    const NAME: &str = "cargo-deny";
    let program = if has(NAME) {
        NAME.into()
    } else if has("micromamba") {
        from_conda_forge(NAME)?.join(NAME)
    } else {
        let install = |root: &_| cargo::command("install").args(["--locked", NAME, "--root"]).arg(root).run();
        paths::cached(NAME, install)?.join("bin").join(NAME)
    };
    let mut command = Command::new(program);
    command.current_dir(paths::workspace());
    Ok(command)
}

fn has(program: &str) -> bool {
    Command::new(program).arg("--version").read().is_ok()
}

/// The folder of the package's programs. An environment cannot be moved, so a marker says that it is whole.
fn from_conda_forge(package: &str) -> Result<PathBuf> {
    let name = format!("conda-{}", package.replace('=', "-"));
    let prefix = paths::cache()?.join(&name);
    paths::cached(&format!("{name}.done"), |marker| {
        let _ = fs::remove_dir_all(&prefix);
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--channel=conda-forge", package, "--prefix"]).arg(&prefix);
        step(&format!("Installing {package} from conda-forge"), || create.read())?;
        Ok(fs::write(marker, "")?)
    })?;
    Ok(prefix.join("bin"))
}
