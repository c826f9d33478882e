//! `cargo xtask test`: every test, each where it can run.

mod args;
mod build;
mod cross;
mod legs;
mod places;
mod plan;
pub mod runner;
mod tally;

use std::io::{BufRead, BufReader};
use std::process::{ExitCode, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

pub use self::args::Args;
use self::args::Matrix;
use self::build::Suite;
pub use self::build::install_packages;
use self::legs::Leg;
use self::plan::Test;
use self::runner::Settings;
use self::tally::Tally;
use crate::devices::{self, Device};
use crate::guest::{Guest, Kernel};
use crate::process::Run;
use crate::{dist, parallel, released};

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
        if Leg::selected(args)?.is_empty() {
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
    let runs = parallel::each(Leg::selected(args)?, |leg| leg.prepare(args, suite, tally))?;
    places::run_in_guests(args, &runs.into_iter().flatten().collect::<Vec<_>>(), tally)
}

/// Does beside the build what a full run is sure to need after it. Most of that uses one CPU or none.
fn prepare_ahead(args: &Args, uses_guest: bool) -> Result<()> {
    if !args.selects_everything() {
        return Ok(());
    }
    let legs = if uses_guest { Leg::selected(args)? } else { Vec::new() };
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
