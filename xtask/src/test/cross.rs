//! Building for other processors, with the minimum Rust version.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::plan::Test;
use crate::process::Run;
use crate::{cargo, cc, dist, guest, packages, tools};

const ARM64: &str = "aarch64-unknown-linux-gnu";
const ARM64_COMPILER: &str = "aarch64-linux-gnu-gcc";
const PPC64LE: &str = "powerpc64le-unknown-linux-gnu";

/// The other features add nothing that depends on the processor.
const FEATURES: &str = "--features=ucma/bytes,ucma/tokio,ucma/tracing";

pub fn check_ppc64le() -> Result<()> {
    let mut check = tools::cross_cargo("check", PPC64LE)?;
    check.args([FEATURES, "--package=ucma", "--package=ucma-cli", "--package=ucma-librdmacm"]).run()
}

/// Points `tests` at their arm64 builds, and returns this program's.
pub fn build_for_arm64(tests: &mut [Test]) -> Result<PathBuf> {
    packages::install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let sysroot = guest::arm64_root()?;
    let compiler = || {
        let mut compiler = cc::with_warnings(ARM64_COMPILER);
        compiler.arg(format!("--sysroot={}", sysroot.display()));
        compiler
    };

    let packages = ["--package=ucma", "--package=ucma-librdmacm", "--package=xtask"];
    // An example brings in the features of the tests' dependencies, so that nothing is built twice.
    let programs = cargo::build(arm64_cargo("build")?.args(packages).args([
        FEATURES,
        "--bin=xtask",
        "--example=echo_client",
    ]))?;
    let runner = cargo::find(&programs, "xtask")?;
    let build_dir = runner.parent().context("xtask has no folder")?;

    let selectors = tests.iter().map(|test| match test.target.as_str() {
        "ucma" => "--lib".into(),
        name => format!("--test={name}"),
    });
    let selectors: BTreeSet<String> = selectors.collect();
    let harnesses =
        cargo::build(arm64_cargo("test")?.args([FEATURES, "--no-run"]).args(packages).args(selectors))?;
    let package_dirs: BTreeSet<_> = tests.iter().map(|test| test.package_dir.clone()).collect();
    for test in tests {
        let harness = harnesses.iter().find(|built| built.is_test && built.name == test.target);
        test.binary.clone_from(&harness.with_context(|| format!("{} is not built", test.target))?.path);
    }

    for package_dir in package_dirs {
        cc::build_folder_with(&compiler, &package_dir.join("tests/c"), &build_dir.join("c"))?;
    }
    dist::build_library(arm64_cargo("rustc")?, compiler(), &build_dir.with_file_name("dist"))?;
    Ok(runner.into())
}

fn arm64_cargo(subcommand: &str) -> Result<Command> {
    let mut cargo = tools::cross_cargo(subcommand, ARM64)?;
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM64_COMPILER);
    Ok(cargo)
}
