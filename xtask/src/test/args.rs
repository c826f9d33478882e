//! Which tests to run, and where.

use std::num::NonZero;
use std::process::Command;
use std::thread;

use super::runner::Settings;
use crate::cargo;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    pub(super) filters: Vec<String>,
    /// Build and test only this package
    #[arg(short, long)]
    pub(super) package: Vec<String>,
    /// Build and run only this integration test
    #[arg(long, value_name = "NAME")]
    pub(super) test: Vec<String>,
    /// Use the guest even if this machine has an RDMA device
    #[arg(long)]
    pub(super) guest: bool,
    /// Use the guest with this kernel series, such as 6.1
    #[arg(long, value_name = "SERIES")]
    pub(super) kernel: Option<String>,
    /// Also repeat, on the older kernels, the tests that a kernel can affect
    #[arg(long, conflicts_with = "kernel")]
    pub(super) all_kernels: bool,
    /// Run on what this machine is not: all legs, or those named
    #[arg(long, value_name = "LEG", num_args = 0.., require_equals = true, value_delimiter = ',')]
    #[arg(default_missing_value = "backports,rdma-core,arm64,ppc64le")]
    #[arg(conflicts_with_all = ["kernel", "all_kernels"])]
    pub(super) matrix: Vec<Matrix>,
    /// How many guests, and how many deviceless tests, run at once [default: 3 for every 2 CPUs, up to 8]
    #[arg(short, long)]
    pub(super) jobs: Option<NonZero<usize>>,
    /// Also run the slow tests, which are in modules named `long`
    #[arg(long)]
    pub(super) long: bool,
    /// Print the guest kernel's warnings and errors afterwards
    #[arg(long)]
    pub(super) dmesg: bool,
    #[command(flatten)]
    pub(super) settings: Settings,
}

impl Args {
    pub(super) fn jobs(&self) -> usize {
        // A guest sleeps for a third of its time, and takes 2 GiB.
        let by_cpus = thread::available_parallelism().map_or(1, |cpus| (cpus.get() * 3 / 2).min(8));
        self.jobs.map_or(by_cpus, NonZero::get)
    }

    pub(super) fn selects_everything(&self) -> bool {
        self.filters.is_empty() && self.package.is_empty() && self.test.is_empty()
    }

    /// A cargo command for the selected packages.
    pub(super) fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command.arg("--all-features");
        match self.package.as_slice() {
            [] => command.arg("--workspace"),
            packages => command.args(packages.iter().map(|package| format!("--package={package}"))),
        };
        command
    }
}

/// What `--matrix` can run.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Matrix {
    /// The RoCE tests on Debian's newest backports kernel
    Backports,
    /// Tests of the data path and of the C library, on a recent rdma-core
    RdmaCore,
    /// The layouts and a short run of each layer, in an arm64 guest
    Arm64,
    /// `cargo check` for that processor
    Ppc64le,
}
