//! `cargo xtask test`: every test, each where it can run.

mod build;
pub mod runner;
mod tally;

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};

pub use self::build::install_packages;
use self::runner::{Settings, Test};
use self::tally::Tally;
use crate::cargo;
use crate::devices::{self, Device};
use crate::guest::{self, Failure, Guest, Kernel};
use crate::paths::{self, Scratch};
use crate::process::Run;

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
    /// Use the guest with each kernel in turn
    #[arg(long, conflicts_with = "kernel")]
    all_kernels: bool,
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
    let devices =
        if args.guest || args.all_kernels || args.kernel.is_some() { Vec::new() } else { devices::usable() };
    if let Some(series) = &args.kernel {
        Kernel::find(Some(series))?;
    }
    let mut suite = build::build(args)?;
    let matched = !suite.deviceless.is_empty() || !suite.on_device.is_empty();
    let mut tally = Tally::default();
    for tests in [&mut suite.deviceless, &mut suite.on_device] {
        tally.set_aside(tests, "are slow (add --long)", |test| test.is_in("long") && !args.long);
    }

    let jobs = thread::available_parallelism()?.get();
    runner::run_all(
        &suite.deviceless,
        Settings { valgrind: false, ..args.settings },
        &[],
        jobs,
        |test, passed| tally.record(test, "no device", passed),
    );
    // Even to list doctests is to compile them, so a filter reaches them only as a last resort.
    if suite.has_doctests && (args.filters.is_empty() || !matched) {
        run_doctests(args, &mut tally)?;
    }
    ensure!(
        matched || tally.passed + tally.failures.len() > 0,
        "no test matches `{}`",
        args.filters.join(" ")
    );

    if !devices.is_empty() {
        run_on_devices(args, suite.on_device, &devices, &mut tally);
    } else if !suite.on_device.is_empty() {
        let kernels =
            if args.all_kernels { Kernel::all()? } else { vec![Kernel::find(args.kernel.as_deref())?] };
        for kernel in kernels {
            run_in_guest(args, &suite.on_device, &kernel, &mut tally)?;
        }
    }
    Ok(tally.report())
}

fn run_doctests(args: &Args, tally: &mut Tally) -> Result<()> {
    let mut command = args.cargo("test");
    command.args(["--doc", "--no-fail-fast", "--"]).args(&args.filters);
    let mut cargo = command.stdout(Stdio::piped()).start()?;
    let earlier_failures = tally.failures.len();
    for line in BufReader::new(cargo.0.stdout.take().context("cargo has no output")?).lines() {
        let line = line?;
        println!("{line}");
        match line.strip_prefix("test ").and_then(|rest| rest.rsplit_once(" ... ")) {
            Some((_, "ok")) => tally.passed += 1,
            Some((name, "FAILED")) => tally.failures.push(name.into()),
            _ => {}
        }
    }
    if !cargo.0.wait()?.success() && tally.failures.len() == earlier_failures {
        tally.failures.push(command.quoted());
    }
    Ok(())
}

fn run_on_devices(args: &Args, mut tests: Vec<Test>, devices: &[Device], tally: &mut Tally) {
    tally.set_aside(&mut tests, "run only in the guest (add --guest)", |test| test.is_in("guest"));
    let lacks = |transport: &str| !devices.iter().any(|device| device.transport == transport);
    tally.set_aside(&mut tests, "need a transport that this machine lacks (add --guest)", |test| {
        ["roce", "iwarp"]
            .iter()
            .any(|transport| test.name.ends_with(&format!("::{transport}")) && lacks(transport))
    });
    let place = devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(" and ");
    eprintln!("\n==> Testing on {place}");
    let variables: Vec<_> = devices.iter().map(Device::variable).collect();
    runner::run_all(&tests, args.settings, &variables, 1, |test, passed| tally.record(test, &place, passed));
}

/// Runs all of `tests` in one guest, moving on to a fresh one after each failure.
fn run_in_guest(args: &Args, mut tests: &[Test], kernel: &Kernel, tally: &mut Tally) -> Result<()> {
    let place = format!("Linux {}", kernel.series());
    let longest = tests.iter().map(|test| args.settings.limit(test)).max().unwrap_or_default();
    let folder = Scratch::new()?;
    let guest = Guest::prepare(guest::Options {
        kernel: Some(kernel.series()),
        // The watchdog is in the guest. This only catches a kernel that has frozen.
        limit: longest.as_secs() + 60,
        limit_is_on_silence: true,
        dmesg: args.dmesg,
        out: Some(folder.path().into()),
        ..guest::Options::default()
    })?;
    let mut command = Command::new(paths::xtask()?);
    command.args(["run-tests", "/run/out", "--timeout", &args.settings.timeout.to_string()]);
    command.args(args.settings.show_output.then_some("--show-output"));
    command.args(args.settings.valgrind.then_some("--valgrind"));

    while !tests.is_empty() {
        eprintln!("\n==> Testing on Linux {} in the guest", kernel.release);
        runner::write_plan(folder.path(), tests)?;
        let outcome = guest.run(&command);
        let mut verdicts = runner::read_verdicts(folder.path());
        match outcome {
            Ok(status) => ensure!(status == 0, "the test runner in the guest failed with status {status}"),
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(Failure::Stopped { .. } | Failure::TimedOut { .. })
                ) =>
            {
                eprintln!("error: {error:#}");
                // That of the test which was running.
                verdicts.push(false);
            }
            Err(error) => return Err(error),
        }
        for (test, &passed) in tests.iter().zip(&verdicts) {
            tally.record(test, &place, passed);
        }
        tests = tests.get(verdicts.len()..).unwrap_or_default();
    }
    Ok(())
}
