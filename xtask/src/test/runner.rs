//! Runs each test in a process of its own, under a watchdog. The same code serves host and guest.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Result, bail, ensure};

use crate::paths::Scratch;
use crate::process::Run;

/// One test function.
#[derive(Clone, Debug)]
pub struct Test {
    pub binary: PathBuf,
    pub package_dir: PathBuf,
    pub name: String,
}

impl Test {
    /// Whether `part` is one of the modules in the test's path, or its own name.
    pub fn is_in(&self, part: &str) -> bool {
        self.name.split("::").any(|found| found == part)
    }

    fn shares_binary(&self, other: &Self) -> bool {
        self.binary == other.binary
    }
}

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
    /// The folder that holds the plan and takes the verdicts
    folder: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

/// Leaves a list of tests in `folder` for [`run`].
pub fn write_plan(folder: &Path, tests: &[Test]) -> Result<()> {
    let rows: Vec<_> = tests.iter().map(|test| (&test.binary, &test.package_dir, &test.name)).collect();
    File::create(folder.join("verdicts"))?;
    Ok(fs::write(folder.join("plan"), serde_json::to_string(&rows)?)?)
}

/// Whether each test of the plan in `folder` passed, for as far as [`run`] got.
pub fn read_verdicts(folder: &Path) -> Vec<bool> {
    fs::read(folder.join("verdicts")).unwrap_or_default().into_iter().map(|byte| byte == 1).collect()
}

/// Runs the plan up to its first failure, which may have left the guest's devices in any state.
pub fn run(args: &Args) -> Result<ExitCode> {
    let rows: Vec<(PathBuf, PathBuf, String)> = serde_json::from_slice(&fs::read(args.folder.join("plan"))?)?;
    let tests: Vec<_> =
        rows.into_iter().map(|(binary, package_dir, name)| Test { binary, package_dir, name }).collect();
    let mut verdicts = File::create(args.folder.join("verdicts"))?;
    for group in tests.chunk_by(Test::shares_binary) {
        let mut summary = Summary::start(group);
        for test in group {
            let passed = run_and_report(test, args.settings, &[]);
            summary.count(passed);
            // Recorded one by one, so that the host can name a test that takes the kernel down.
            verdicts.write_all(&[u8::from(passed)])?;
            if !passed {
                return Ok(ExitCode::SUCCESS);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `tests`, `jobs` at a time, with `variables` set.
pub fn run_all(
    tests: &[Test],
    settings: Settings,
    variables: &[(String, String)],
    jobs: usize,
    mut record: impl FnMut(&Test, bool),
) {
    for group in tests.chunk_by(Test::shares_binary) {
        let mut summary = Summary::start(group);
        let next = &AtomicUsize::new(0);
        let (sender, verdicts) = mpsc::channel();
        thread::scope(|scope| {
            for sender in iter::repeat_n(sender, jobs) {
                scope.spawn(move || {
                    while let Some(test) = group.get(next.fetch_add(1, Ordering::Relaxed)) {
                        let _ = sender.send((test, run_and_report(test, settings, variables)));
                    }
                });
            }
            for (test, passed) in verdicts {
                summary.count(passed);
                record(test, passed);
            }
        });
    }
}

/// Frames the tests of one binary with the lines that libtest would print. The last comes on drop.
struct Summary {
    start: Instant,
    passed: usize,
    failed: usize,
}

impl Summary {
    fn start(group: &[Test]) -> Self {
        println!(
            "\nrunning {} tests of {}",
            group.len(),
            group[0].binary.file_name().unwrap_or_default().display()
        );
        Self { start: Instant::now(), passed: 0, failed: 0 }
    }

    fn count(&mut self, passed: bool) {
        *if passed { &mut self.passed } else { &mut self.failed } += 1;
    }
}

impl Drop for Summary {
    fn drop(&mut self) {
        let Self { start, passed, failed } = *self;
        let verdict = if failed == 0 { "ok" } else { "FAILED" };
        println!(
            "test result: {verdict}. {passed} passed; {failed} failed; 0 ignored; 0 measured; 0 filtered out; \
             finished in {:.2}s",
            start.elapsed().as_secs_f64()
        );
    }
}

fn run_and_report(test: &Test, settings: Settings, variables: &[(String, String)]) -> bool {
    let start = Instant::now();
    let mut output = String::new();
    let outcome = execute(test, settings, variables, &mut output);
    let verdict = outcome.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
    let mut report = format!("test {} ... {verdict} ({:.2}s)\n", test.name, start.elapsed().as_secs_f64());
    if outcome.is_err() || settings.show_output {
        let from_libtest =
            |line: &str| line.is_empty() || line == "running 1 test" || line.starts_with("test result:");
        report.extend(output.lines().filter(|line| !from_libtest(line)).map(|line| format!("    {line}\n")));
    }
    print!("{report}");
    outcome.is_ok()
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
    let Some(status) = status else { bail!("still running after {limit:?}") };
    ensure!(status.success(), "{status}");
    ensure!(output.contains("test result: ok. 1 passed"), "it exited before its end");
    Ok(())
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
