//! Runs each test in a process of its own, under a watchdog. The same code serves host and guest.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::plan::{Plan, Test, Verdict};
use crate::paths::Scratch;
use crate::process::Run;

/// How to run each test.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Settings {
    /// Fail a test that runs for longer; tests in a `long` module get ten times as much
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    pub timeout: u32,
    /// Also print the output of tests that pass
    #[arg(long, alias = "nocapture")]
    pub show_output: bool,
    /// Run the device tests under valgrind's memcheck, with five times the timeout
    #[arg(long)]
    pub valgrind: bool,
}

impl Settings {
    /// How long `test` may run.
    pub fn limit(self, test: &Test) -> Duration {
        let limit = Duration::from_secs(self.timeout.into()) * if test.is_in("long") { 10 } else { 1 };
        limit * if self.valgrind { 5 } else { 1 }
    }

    /// The command that starts `test`'s binary.
    fn launcher(self, test: &Test) -> Command {
        if !self.valgrind {
            return Command::new(&test.binary);
        }
        let mut command = Command::new("valgrind");
        command.args(MEMCHECK.split_whitespace()).arg(&test.binary);
        command
    }
}

/// Fair scheduling, because valgrind runs one thread at a time and one that polls would starve the rest.
const MEMCHECK: &str = "--quiet --error-exitcode=99 --fair-sched=yes --read-inline-info=no --vgdb=no";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder of the plan
    folder: PathBuf,
    /// What to call this guest
    place: String,
    #[command(flatten)]
    settings: Settings,
}

/// The guest's share of a plan.
pub fn run(args: &Args) -> Result<ExitCode> {
    Plan::open(&args.folder)?.work(|test| run_and_report(test, &args.place, args.settings, &[]))?;
    Ok(ExitCode::SUCCESS)
}

pub fn run_and_report(
    test: &Test,
    place: &str,
    settings: Settings,
    variables: &[(String, String)],
) -> Verdict {
    let start = Instant::now();
    let mut output = String::new();
    let outcome = execute(test, settings, variables, &mut output);
    let seconds = start.elapsed().as_secs_f64();

    let word = outcome.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
    let mut report = format!("test {} ... {word} ({seconds:.2}s, {place})\n", test.path());
    if outcome.is_err() || settings.show_output {
        let from_libtest =
            |line: &str| line.is_empty() || line == "running 1 test" || line.starts_with("test result:");
        report.extend(output.lines().filter(|line| !from_libtest(line)).map(|line| format!("    {line}\n")));
    }
    print!("{report}");
    Verdict { passed: outcome.is_ok(), seconds }
}

fn execute(
    test: &Test,
    settings: Settings,
    variables: &[(String, String)],
    output: &mut String,
) -> Result<()> {
    let limit = settings.limit(test);
    let scratch = Scratch::new()?;
    let log_path = scratch.path().join("log");
    let log = File::options().create(true).append(true).open(&log_path)?;
    let mut child = settings
        .launcher(test)
        .args(["--exact", &test.name, "--include-ignored", "--nocapture"])
        .current_dir(&test.package_dir)
        .env("CARGO_MANIFEST_DIR", &test.package_dir)
        .envs(variables.iter().cloned())
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .process_group(0)
        .start()?;
    let status = child.wait_for(limit)?;
    let threads = if status.is_none() { blocked_threads(child.0.id()) } else { String::new() };
    // SAFETY: the call touches no memory. The group is the test's own, with whatever it left running.
    unsafe { libc::killpg(child.0.id().cast_signed(), libc::SIGKILL) };
    drop(child);
    *output = String::from_utf8_lossy(&fs::read(log_path)?).into_owned() + &threads;
    if !status.is_some_and(|status| status.success()) {
        *output += &kernel_oops();
    }
    let Some(status) = status else { bail!("still running after {limit:?}") };
    ensure!(status.success(), "{status}");
    ensure!(output.contains("test result: ok. 1 passed"), "it exited before its end");
    Ok(())
}

/// The kernel's first oops, if it has had one. That explains most hangs that follow it.
fn kernel_oops() -> String {
    let log = Command::new("dmesg").output().map(|output| output.stdout).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let is_start = |line: &&str| ["BUG", "Oops", "protection fault"].iter().any(|word| line.contains(word));
    log.lines().skip_while(|line| !is_start(line)).take(60).flat_map(|line| ["\n", line]).collect()
}

/// Where in the kernel each thread of a process waits.
fn blocked_threads(pid: u32) -> String {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let describe = |thread: fs::DirEntry| {
        let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
        format!("\nthread {} waits in {}\n{}", read("comm").trim(), read("wchan"), read("stack"))
    };
    threads.map(describe).collect()
}
