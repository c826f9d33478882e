//! Working through plans: in threads on this machine, or in several guests at once.

use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};

use super::args::Args;
use super::plan::{Plan, Test};
use super::runner::{self, Settings};
use super::tally::Tally;
use crate::guest::{self, Failure, Guest};
use crate::parallel;
use crate::paths::Scratch;

/// A guest starts with cold caches, so another one pays only with this many tests to run.
const TESTS_PER_GUEST: usize = 25;

/// Runs `tests` on this machine, `jobs` at a time, with `variables` set.
pub fn run_here(
    place: &str,
    tests: Vec<Test>,
    settings: Settings,
    variables: &[(String, String)],
    jobs: usize,
    tally: &Mutex<Tally>,
) -> Result<()> {
    let folder = Scratch::new()?;
    let plan = Plan::create(folder.path(), tests)?;
    parallel::each(0..jobs, |_| {
        while plan.unclaimed() > 0 {
            plan.work(|test| runner::run_and_report(test, place, settings, variables))?;
        }
        Ok(())
    })?;
    tally.lock().unwrap().record(&plan, place);
    Ok(())
}

/// Tests, and the kind of guest that they run in.
#[derive(Debug)]
pub struct GuestRun {
    place: String,
    guest: Guest,
    runner: Command,
    plan: Plan,
    _folder: Scratch,
}

impl GuestRun {
    /// `runner` starts this program, as built for that guest.
    pub fn prepare(
        args: &Args,
        options: guest::Options,
        mut runner: Command,
        tests: Vec<Test>,
    ) -> Result<Self> {
        let longest = tests.iter().map(|test| args.settings.limit(test)).max().unwrap_or_default();
        let folder = Scratch::new()?;
        let place = options.title()?;
        let guest = Guest::prepare(guest::Options {
            // The watchdog is in the guest. This only catches a kernel that has frozen.
            limit: longest.as_secs() + 60,
            limit_is_on_silence: true,
            dmesg: args.dmesg,
            out: Some(folder.path().into()),
            ..options
        })?;
        runner.args(["run-tests", guest::OUT, &place, "--timeout", &args.settings.timeout.to_string()]);
        runner.args(args.settings.show_output.then_some("--show-output"));
        runner.args(args.settings.valgrind.then_some("--valgrind"));
        Ok(Self { place, guest, runner, plan: Plan::create(folder.path(), tests)?, _folder: folder })
    }

    /// Runs one guest after another, since a failure may leave the devices in any state.
    fn work(&self, tally: &Mutex<Tally>) -> Result<()> {
        loop {
            let unclaimed = self.plan.unclaimed();
            if unclaimed == 0 {
                return Ok(());
            }
            eprintln!("==> Starting a guest: {}", self.place);
            match self.guest.run(&self.runner) {
                Ok(status) => {
                    ensure!(status == 0, "the test runner in the guest failed with status {status}")
                }
                Err(error) if is_crash(&error) && self.plan.unclaimed() < unclaimed => {
                    eprintln!("error: {error:#}");
                    tally.lock().unwrap().failures.push(format!("a guest crashed or froze ({})", self.place));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn is_crash(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Failure::Stopped { .. } | Failure::TimedOut { .. }))
}

/// Keeps up to `args.jobs` guests busy until all `runs` are done.
pub fn run_in_guests(args: &Args, runs: &[GuestRun], tally: &Mutex<Tally>) -> Result<()> {
    let tests: usize = runs.iter().map(|run| run.plan.tests.len()).sum();
    let guests = args.jobs().min(tests.div_ceil(TESTS_PER_GUEST));
    // Each starts on a run of its own where there are several, and then helps with the others.
    parallel::each(0..guests, |first| {
        runs.iter().cycle().skip(first).take(runs.len()).try_for_each(|run| run.work(tally))
    })?;
    for run in runs {
        tally.lock().unwrap().record(&run.plan, &run.place);
    }
    Ok(())
}
