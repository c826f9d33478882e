//! `cargo xtask test`: every test, each where it can run.

mod build;
mod cross;
mod legs;
mod places;
mod plan;
pub mod runner;
mod tally;

use std::io::{BufRead, BufReader};
use std::num::NonZero;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};

use self::build::Suite;
pub use self::build::install_packages;
use self::legs::{Leg, Matrix};
use self::runner::{Settings, Test};
use self::tally::Tally;
use crate::devices::{self, Device};
use crate::guest::{Guest, Kernel};
use crate::process::Run;
use crate::{cargo, dist, parallel, released};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Build and test only this package
    #[arg(short, long)]
    package: Vec<String>,
    /// Build and run only this integration test
    #[arg(long, value_name = "NAME")]
    test: Vec<String>,
    /// Use the guest even if this machine has an RDMA device
    #[arg(long)]
    guest: bool,
    /// Use the guest with this kernel series, such as 6.1
    #[arg(long, value_name = "SERIES")]
    kernel: Option<String>,
    /// Also repeat, on the older kernels, the tests that a kernel can affect
    #[arg(long, conflicts_with = "kernel")]
    all_kernels: bool,
    /// Run on what this machine is not: all legs, or those named
    #[arg(long, value_name = "LEG", num_args = 0.., require_equals = true, value_delimiter = ',')]
    #[arg(default_missing_value = "backports,rdma-core,arm64,ppc64le")]
    #[arg(conflicts_with_all = ["kernel", "all_kernels"])]
    matrix: Vec<Matrix>,
    /// How many guests, and how many deviceless tests, run at once [default: 3 for every 2 CPUs, up to 8]
    #[arg(short, long)]
    jobs: Option<NonZero<usize>>,
    /// Also run the slow tests, which are in modules named `long`
    #[arg(long)]
    long: bool,
    /// Print the guest kernel's warnings and errors afterwards
    #[arg(long)]
    dmesg: bool,
    #[command(flatten)]
    settings: Settings,
}

impl Args {
    fn jobs(&self) -> usize {
        // A guest sleeps for a third of its time, and takes 2 GiB.
        let by_cpus = thread::available_parallelism().map_or(1, |cpus| (cpus.get() * 3 / 2).min(8));
        self.jobs.map_or(by_cpus, NonZero::get)
    }

    fn selects_everything(&self) -> bool {
        self.filters.is_empty() && self.package.is_empty() && self.test.is_empty()
    }

    fn legs(&self) -> Result<Vec<Leg>> {
        if !self.matrix.is_empty() {
            return Ok(self.matrix.iter().filter_map(|part| part.leg()).collect());
        }
        let mut legs = vec![Leg::Main(Kernel::find(self.kernel.as_deref())?)];
        if self.all_kernels {
            legs.extend(Kernel::all()?.into_iter().rev().skip(1).map(Leg::OlderKernel));
        }
        Ok(legs)
    }

    /// A cargo command for the selected packages.
    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command.arg("--all-features");
        match self.package.as_slice() {
            [] => command.arg("--workspace"),
            packages => command.args(packages.iter().map(|package| format!("--package={package}"))),
        };
        command
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    install_packages()?;
    let wants_guest = args.guest || args.all_kernels || args.kernel.is_some() || !args.matrix.is_empty();
    let devices = if wants_guest { Vec::new() } else { devices::usable() };
    if let Some(series) = &args.kernel {
        Kernel::find(Some(series))?;
    }
    let mut tally = Tally::default();
    if args.matrix.contains(&Matrix::Ppc64le) {
        tally.record_check("cargo check for ppc64le", cross::check_ppc64le());
        if args.legs()?.is_empty() {
            return Ok(tally.report());
        }
    }

    let (mut suite, ()) = parallel::both(|| build::build(args), || prepare_ahead(args, devices.is_empty()))?;
    let matched = !suite.deviceless.is_empty() || !suite.on_device.is_empty();
    for tests in [&mut suite.deviceless, &mut suite.on_device] {
        tally.set_aside(tests, "are slow (add --long)", |test| test.is_in("long") && !args.long);
    }
    if !args.matrix.contains(&Matrix::Backports) {
        let reason = "need a recent kernel (add --matrix=backports)";
        tally.set_aside(&mut suite.on_device, reason, |test| test.is_in("backports"));
    }
    let tally = Mutex::new(tally);
    if args.matrix.is_empty() {
        provide_release(&mut suite, &tally)?;
        let with_device = || match devices.as_slice() {
            _ if suite.on_device.is_empty() => Ok(()),
            [] => run_legs(args, &suite, &tally),
            devices => run_on_devices(args, suite.on_device.clone(), devices, &tally),
        };
        parallel::both(|| run_without_device(args, &suite, matched, &tally), with_device)?;
    } else {
        run_legs(args, &suite, &tally)?;
    }

    let tally = tally.into_inner()?;
    ensure!(
        matched || tally.passed + tally.failures.len() > 0,
        "no test matches `{}`",
        args.filters.join(" ")
    );
    Ok(tally.report())
}

fn run_without_device(args: &Args, suite: &Suite, matched: bool, tally: &Mutex<Tally>) -> Result<()> {
    let settings = Settings { valgrind: false, ..args.settings };
    places::run_here("no device", suite.deviceless.clone(), settings, &[], args.jobs(), tally)?;
    // Even to list doctests is to compile them, so a filter reaches them only as a last resort.
    if suite.has_doctests && (args.filters.is_empty() || !matched) {
        run_doctests(args, tally)?;
    }
    Ok(())
}

fn run_legs(args: &Args, suite: &Suite, tally: &Mutex<Tally>) -> Result<()> {
    let runs = parallel::each(args.legs()?, |leg| leg.prepare(args, suite, tally))?;
    places::run_in_guests(args, &runs.into_iter().flatten().collect::<Vec<_>>(), tally)
}

/// Does beside the build what a full run is sure to need after it. Most of that uses one CPU or none.
fn prepare_ahead(args: &Args, uses_guest: bool) -> Result<()> {
    if !args.selects_everything() {
        return Ok(());
    }
    let legs = if uses_guest { args.legs()? } else { Vec::new() };
    let guests = || legs.iter().try_for_each(|leg| Guest::prepare(leg.options()).map(drop));
    // The build's own call of this waits for it.
    parallel::both(dist::build, guests).map(drop)
}

/// Builds the peers of the tests in modules named `released`.
fn provide_release(suite: &mut Suite, tally: &Mutex<Tally>) -> Result<()> {
    let needs_it = |test: &Test| test.is_in("released");
    if !suite.on_device.iter().any(needs_it) {
        return Ok(());
    }
    match released::tree() {
        Ok(tree) => released::build_programs(&tree)?,
        Err(error) => {
            eprintln!("warning: {error:#}");
            tally.lock().unwrap().set_aside(&mut suite.on_device, "need the project's git history", needs_it);
        }
    }
    Ok(())
}

fn run_doctests(args: &Args, tally: &Mutex<Tally>) -> Result<()> {
    let mut command = args.cargo("test");
    command.args(["--doc", "--no-fail-fast", "--"]).args(&args.filters);
    let mut cargo = command.stdout(Stdio::piped()).start()?;
    let mut failures = Vec::new();
    for line in BufReader::new(cargo.0.stdout.take().context("cargo has no output")?).lines() {
        let line = line?;
        println!("{line}");
        match line.strip_prefix("test ").and_then(|rest| rest.rsplit_once(" ... ")) {
            Some((_, "ok")) => tally.lock().unwrap().passed += 1,
            Some((name, "FAILED")) => failures.push(name.into()),
            _ => {}
        }
    }
    if !cargo.0.wait()?.success() && failures.is_empty() {
        failures.push(command.quoted());
    }
    tally.lock().unwrap().failures.extend(failures);
    Ok(())
}

fn run_on_devices(args: &Args, mut tests: Vec<Test>, devices: &[Device], tally: &Mutex<Tally>) -> Result<()> {
    let lacks = |transport: &str| !devices.iter().any(|device| device.transport == transport);
    let mut counts = tally.lock().unwrap();
    counts.set_aside(&mut tests, "run only in the guest (add --guest)", |test| test.is_in("guest"));
    counts.set_aside(&mut tests, "need a transport that this machine lacks (add --guest)", |test| {
        ["roce", "iwarp"]
            .iter()
            .any(|transport| test.name.ends_with(&format!("::{transport}")) && lacks(transport))
    });
    drop(counts);

    let place = devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(" and ");
    let variables: Vec<_> = devices.iter().map(Device::variable).collect();
    places::run_here(&place, tests, args.settings, &variables, 1, tally)
}
