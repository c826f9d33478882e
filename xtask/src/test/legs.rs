//! The legs of a run: each a kind of guest, with the tests that it can affect.

use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use super::args::{Args, Matrix};
use super::build::Suite;
use super::cross;
use super::places::GuestRun;
use super::plan::Test;
use super::tally::Tally;
use crate::guest::{self, Kernel, Variant};
use crate::paths;

/// Modules whose tests make the same kernel calls as others do, through another front end or against
/// another peer. They run on the main kernel only.
const TWINS: [&str; 8] =
    ["tasks", "with_tokio", "with_futures", "web", "pairings", "profiles", "adapters", "released"];

/// Parts of the names of the tests that meet rdma-core's headers, libraries and programs most directly.
const ON_RDMA_CORE: &[&str] = &[
    "layout_tests::",
    "conformance::layouts::",
    "conformance::data_path::",
    "conformance::differential::",
    "verbs::operations::",
    "verbs::devices::",
    "net::programs::it_talks_to_the_stock",
    "stream::stock::",
    "c_library::interface::",
    "c_library::parity::",
    "c_library::programs::",
    "c_sockets::parity::",
    "c_sockets::programs::",
];

/// The layouts, each C function with the variadic `rfcntl` among them, and each layer from end to end.
const ON_ARM64: &[&str] = &[
    "layout_tests::",
    "conformance::layouts::",
    "conformance::data_path::",
    "stream::stock::",
    "c_library::interface::layouts",
    "c_library::parity::over_ipv4",
    "c_library::programs::rping_with_stock",
    "c_sockets::parity::over_ipv4",
    "net::programs::it_talks_to_the_stock",
];

impl Matrix {
    pub fn leg(self) -> Option<Leg> {
        match self {
            Self::Backports => Some(Leg::Variant(Variant::Backports)),
            Self::RdmaCore => Some(Leg::Variant(Variant::RdmaCore)),
            Self::Arm64 => Some(Leg::Variant(Variant::Arm64)),
            Self::Ppc64le => None,
        }
    }
}

#[derive(Debug)]
pub enum Leg {
    /// Runs every device test.
    Main(Kernel),
    OlderKernel(Kernel),
    Variant(Variant),
}

impl Leg {
    pub fn selected(args: &Args) -> Result<Vec<Self>> {
        if !args.matrix.is_empty() {
            return Ok(args.matrix.iter().filter_map(|part| part.leg()).collect());
        }
        let mut legs = vec![Self::Main(Kernel::find(args.kernel.as_deref())?)];
        if args.all_kernels {
            legs.extend(Kernel::all()?.into_iter().rev().skip(1).map(Self::OlderKernel));
        }
        Ok(legs)
    }

    pub fn options(&self) -> guest::Options {
        let default = guest::Options::default();
        match self {
            Self::Main(kernel) | Self::OlderKernel(kernel) => {
                guest::Options { kernel: Some(kernel.series()), ..default }
            }
            Self::Variant(variant) => guest::Options { variant: Some(*variant), ..default },
        }
    }

    /// `None` if the leg has none of the selected tests.
    pub fn prepare(&self, args: &Args, suite: &Suite, tally: &Mutex<Tally>) -> Result<Option<GuestRun>> {
        let mut tests = match self {
            Self::Main(_) => suite.on_device.clone(),
            Self::OlderKernel(_) | Self::Variant(Variant::Backports) => {
                let mut tests = suite.on_device.clone();
                tally.lock().unwrap().set_aside(&mut tests, "run on the main kernel only", is_twin);
                tests
            }
            Self::Variant(Variant::RdmaCore) => select(args, suite, ON_RDMA_CORE)?,
            Self::Variant(Variant::Arm64) => select(args, suite, ON_ARM64)?,
        };
        let options = self.options();
        if !options.has_iwarp() {
            let reason = format!("may need Soft-iWARP, which is not in the guest with {}", options.title()?);
            tally.lock().unwrap().set_aside(&mut tests, &reason, may_need_iwarp);
        }
        if tests.is_empty() {
            return Ok(None);
        }
        let runner = match self {
            Self::Variant(Variant::Arm64) => cross::build_for_arm64(&mut tests)?,
            _ => paths::xtask()?,
        };
        GuestRun::prepare(args, options, Command::new(runner), tests).map(Some)
    }
}

fn select(args: &Args, suite: &Suite, parts: &[&str]) -> Result<Vec<Test>> {
    let mut selected = Vec::new();
    for part in parts {
        let before = selected.len();
        let all = suite.deviceless.iter().chain(&suite.on_device);
        selected.extend(all.filter(|test| test.path().contains(part)).cloned());
        ensure!(
            selected.len() > before || !args.selects_everything(),
            "no test matches `{part}` of {}",
            file!()
        );
    }
    Ok(selected)
}

fn is_twin(test: &Test) -> bool {
    TWINS.iter().any(|&twin| test.is_in(twin) || test.target == twin)
}

/// A test of `in_guest!` may use every device.
fn may_need_iwarp(test: &Test) -> bool {
    test.name.ends_with("::iwarp") || test.name.ends_with("::guest")
}
