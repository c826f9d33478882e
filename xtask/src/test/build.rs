//! Builds everything that the selected tests need, and lists them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::args::Args;
use super::plan::Test;
use crate::cargo::{self, Artifact};
use crate::process::Run;
use crate::{cc, dist, packages, paths};

/// The stock programs, headers and tools that tests use.
const PACKAGES: &str = "gcc libc6-dev make iproute2 ibverbs-providers ibverbs-utils libibverbs-dev \
    librdmacm-dev rdmacm-utils perftest qperf libfabric-bin strace valgrind cmake clang libclang-dev pkg-config \
    fio e2fsprogs python3 perl netcat-openbsd redis-tools wget";

/// Installs what building and running the tests takes.
pub fn install_packages() -> Result<()> {
    packages::install(&PACKAGES.split_whitespace().collect::<Vec<_>>())
}

/// The selected tests, by what they need.
#[derive(Debug, Default)]
pub struct Suite {
    pub deviceless: Vec<Test>,
    pub on_device: Vec<Test>,
    pub has_doctests: bool,
}

pub fn build(args: &Args) -> Result<Suite> {
    let mut command = args.cargo("build");
    command.args(["--bins", "--examples"]);
    match args.test.as_slice() {
        [] => command.arg("--tests"),
        names => command.args(names.iter().map(|name| format!("--test={name}"))),
    };
    let artifacts = cargo::build(&mut command)?;
    let harnesses: Vec<_> = artifacts.iter().filter(|artifact| artifact.is_test).collect();
    let package_dirs: BTreeSet<_> = harnesses.iter().map(|harness| harness.package_dir.as_path()).collect();
    build_fixtures(&package_dirs)?;
    // The adapter profiles run the C library too.
    if harnesses
        .iter()
        .any(|harness| harness.package_dir.ends_with(dist::CRATE) || harness.name == "adapters")
    {
        dist::build()?;
    }

    let has_doctests = args.test.is_empty()
        && artifacts.iter().any(|built| built.has_doctests && package_dirs.contains(&*built.package_dir));
    let mut suite = Suite { has_doctests, ..Suite::default() };
    for harness in harnesses {
        let ignored = list(harness, &["--ignored"])?;
        for name in list(harness, &[])? {
            let kind = if ignored.contains(&name) { &mut suite.on_device } else { &mut suite.deviceless };
            kind.push(Test {
                binary: harness.path.clone(),
                package_dir: harness.package_dir.clone(),
                target: harness.name.clone(),
                name,
            });
        }
    }
    for tests in [&mut suite.deviceless, &mut suite.on_device] {
        tests.retain(|test| {
            args.filters.is_empty() || args.filters.iter().any(|filter| test.path().contains(filter))
        });
        tests.sort_by(|a, b| a.binary.cmp(&b.binary));
    }
    Ok(suite)
}

/// Builds what cargo cannot, for each package under test. Further build steps belong here.
fn build_fixtures(package_dirs: &BTreeSet<&Path>) -> Result<()> {
    for package_dir in package_dirs {
        cc::build_folder(&package_dir.join("tests/c"), &paths::build()?.join("c"))?;
    }
    Ok(())
}

fn list(harness: &Artifact, options: &[&str]) -> Result<Vec<String>> {
    let listing = Command::new(&harness.path).args(["--list", "--format=terse"]).args(options).read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}
