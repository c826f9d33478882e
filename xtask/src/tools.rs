//! Programs that no distribution package provides. They come from rustup, conda-forge or crates.io.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, step};
use crate::{cargo, paths};

const MINIMUM_RUST: &str = env!("CARGO_PKG_RUST_VERSION");

/// A cargo command of the minimum Rust version, which builds in [`oldest_target`].
pub fn oldest_cargo(subcommand: &str) -> Result<Command> {
    cargo_of(&oldest_toolchain(None)?, subcommand)
}

/// The same, for the target `triple`.
pub fn cross_cargo(subcommand: &str, triple: &str) -> Result<Command> {
    let mut command = cargo_of(&oldest_toolchain(Some(triple))?, subcommand)?;
    command.args(["--locked", "--target", triple]);
    Ok(command)
}

fn cargo_of(bin: &Path, subcommand: &str) -> Result<Command> {
    let mut command = Command::new(bin.join("cargo"));
    command.arg(subcommand).current_dir(paths::workspace()).env("CARGO_TARGET_DIR", oldest_target()?);
    command.env("RUSTC", bin.join("rustc")).env("RUSTDOC", bin.join("rustdoc"));
    // For rustdoc's JSON. It is always set, since a change of it rebuilds the procedural macros.
    command.env("RUSTC_BOOTSTRAP", "ucma,ucma_sideway,ucma_sim,ucma_transfer");
    // Little of what it builds is ever run.
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_INCREMENTAL", "0");
    Ok(command)
}

pub fn oldest_target() -> Result<PathBuf> {
    Ok(paths::build()?.with_file_name(format!("rust-{MINIMUM_RUST}")))
}

fn oldest_toolchain(target: Option<&str>) -> Result<PathBuf> {
    if has("micromamba") {
        let mut packages = vec![format!("rust={MINIMUM_RUST}")];
        packages.extend(target.map(|triple| format!("rust-std-{triple}={MINIMUM_RUST}")));
        return Ok(from_conda_forge(&packages)?.join("bin"));
    }
    let mut install = Command::new("rustup");
    install.args(["toolchain", "install", "--profile=minimal", "--no-self-update", MINIMUM_RUST]);
    install.args(target.map(|triple| format!("--target={triple}")));
    step(&format!("Installing Rust {MINIMUM_RUST}"), || install.read())?;
    let cargo = Command::new("rustup").args(["which", "--toolchain", MINIMUM_RUST, "cargo"]).read()?;
    Ok(PathBuf::from(cargo.trim()).parent().context("rustup names no cargo")?.to_owned())
}

pub fn cargo_deny() -> Result<Command> {
    const NAME: &str = "cargo-deny";
    let program = if has(NAME) {
        NAME.into()
    } else if has("micromamba") {
        from_conda_forge(&[NAME.into()])?.join("bin").join(NAME)
    } else {
        let install = |root: &_| cargo::command("install").args(["--locked", NAME, "--root"]).arg(root).run();
        paths::cached(NAME, install)?.join("bin").join(NAME)
    };
    let mut command = Command::new(program);
    command.current_dir(paths::workspace());
    Ok(command)
}

/// No distribution has it. This version reads the rustdoc JSON of the minimum Rust version.
pub fn cargo_semver_checks() -> Result<PathBuf> {
    const CRATE: &str = "cargo-semver-checks@0.44.0";
    let root = paths::cached(CRATE, |root| {
        let mut install = cargo::command("install");
        // Optimising it would take many minutes, to save seconds.
        install.args(["--quiet", "--locked", "--debug", CRATE, "--root"]).arg(root);
        install.args(["--config", r#"profile.dev.package."*".opt-level=0"#]);
        install.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        step("Building cargo-semver-checks", || install.run())
    })?;
    Ok(root.join("bin/cargo-semver-checks"))
}

fn has(program: &str) -> bool {
    Command::new(program).arg("--version").read().is_ok()
}

/// The root of an environment with `packages`. It cannot be moved, so a marker says that it is whole.
pub fn from_conda_forge(packages: &[String]) -> Result<PathBuf> {
    let name = format!("conda-{}", packages.join("-").replace('=', "-"));
    let prefix = paths::cache()?.join(&name);
    paths::cached(&format!("{name}.done"), |marker| {
        let _ = fs::remove_dir_all(&prefix);
        let _lock = paths::lock("micromamba")?;
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--channel=conda-forge"]).args(packages).arg("--prefix").arg(&prefix);
        step(&format!("Installing {} from conda-forge", packages.join(" and ")), || create.read())?;
        Ok(fs::write(marker, "")?)
    })?;
    Ok(prefix)
}
