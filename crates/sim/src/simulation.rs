//! Running a test, and judging how it has ended.

use std::ops::Range;
use std::panic::{Location, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::adapter::Adapter;
use crate::fabric::Fabric;
use crate::machine::Machine;
use crate::threads::{self, Core, Scheduler, Verdict};
use crate::tokio_counters;
use crate::world::{Stage, TEST, World};

const SEED_VARIABLE: &str = "UCMA_SIM_SEED";
/// The seconds that processes get at the end, to finish the closes that they have left to the background.
const LAST_WAITS: [u64; 7] = [2, 2, 4, 8, 16, 32, 64];

/// Runs `test` once on a new fabric, with the defaults of [`Simulation`].
#[track_caller]
pub fn run(test: impl Fn(&Fabric) + Send + Sync + 'static) {
    Simulation::new().run(test);
}

/// How to run a test.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    seeds: Range<u64>,
    adapter: Adapter,
    time_limit: Duration,
}

impl Simulation {
    /// One run with seed 0, on RoCE, of at most an hour.
    pub fn new() -> Self {
        Self { seeds: 0..1, adapter: Adapter::ROCE, time_limit: Duration::from_secs(60 * 60) }
    }

    /// Runs the test once for each seed. The variable `UCMA_SIM_SEED`, such as `7` or `0..500`, overrides this.
    pub fn seeds(self, seeds: Range<u64>) -> Self {
        Self { seeds, ..self }
    }

    /// The kind of device that hosts get.
    pub fn adapter(self, adapter: Adapter) -> Self {
        Self { adapter, ..self }
    }

    /// Fails a run that is still going after this much simulated time.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Runs `test` as a process on the host `"test"`. Processes that are still running when it returns are killed.
    ///
    /// In a program that contains tokio, the runs of different threads take turns, so that each seed repeats.
    ///
    /// # Panics
    /// With the seed, if any thread or task panics [unexpectedly](Fabric::expect_panic), if all threads wait for
    /// good, at the time limit, or if a process that has returned leaves an id, a queue or a registration
    /// behind.
    #[track_caller]
    pub fn run(&self, test: impl Fn(&Fabric) + Send + Sync + 'static) {
        assert!(threads::current(|_| ()).is_none(), "a simulation cannot run inside another");
        let seeds = match std::env::var(SEED_VARIABLE) {
            Ok(text) if !text.trim().is_empty() => parse_seeds(&text)
                .unwrap_or_else(|| panic!("{SEED_VARIABLE} is {text:?}, and should be like 7 or 0..500")),
            _ => self.seeds.clone(),
        };
        assert!(!seeds.is_empty(), "no seed lies in {seeds:?}");
        // All simulated processes share this one's descriptors.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        threads::watch_for_panics();

        let test: Arc<dyn Fn(&Fabric) + Send + Sync> = Arc::new(test);
        for seed in seeds {
            self.run_seed(seed, Arc::clone(&test));
        }
    }

    #[track_caller]
    fn run_seed(&self, seed: u64, test: Arc<dyn Fn(&Fabric) + Send + Sync>) {
        let reservation = tokio_counters::reserve();
        let mut rng = Rng::with_seed(seed);
        let scheduler = match Scheduler::new(rng.fork(), self.time_limit) {
            Ok(scheduler) => scheduler,
            Err(errno) => panic!("the simulation cannot start: {errno}"),
        };
        let core = Core::new(World::new(rng), scheduler, &Machine);
        let fabric = Fabric { core: Arc::clone(&core), seed, adapter: self.adapter };
        let _test = fabric.host("test").start(Location::caller(), move || {
            test(&fabric);
            fabric.core.end(wind_down(&fabric.core));
        });

        let verdict = core.supervise();
        let now = core.with_world(|world| {
            world.shut_down();
            world.network.now
        });
        core.mark.close_descriptors();
        drop(reservation);
        let repeat = format!("on {}; to repeat this run, set {SEED_VARIABLE}={seed}", self.adapter.name());
        match verdict {
            Verdict::Finished => {}
            Verdict::Panicked(panic) => {
                eprintln!("the simulation failed after {now:?} {repeat}");
                resume_unwind(panic);
            }
            Verdict::Failed(cause) | Verdict::Stuck(cause) => panic!("{cause}\n{repeat}"),
        }
    }
}

impl Default for Simulation {
    fn default() -> Self {
        Self::new()
    }
}

fn parse_seeds(text: &str) -> Option<Range<u64>> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    match text.split_once("..") {
        Some((first, end)) => Some(number(first)?..number(end)?),
        None => Some(number(text)?..number(text)?.checked_add(1)?),
    }
}

/// Lets the background threads of finished processes end, and then looks for leaks.
fn wind_down(core: &Core) -> Verdict {
    core.with(|world, scheduler| {
        world.processes[TEST].stage = Stage::Returned;
        scheduler.time_limit = Duration::MAX;
        let returned =
            world.processes.iter().enumerate().filter(|(_, process)| process.stage == Stage::Returned);
        returned.for_each(|(process, _)| scheduler.thaw(process));
    });
    let mut leaks = Vec::new();
    for seconds in LAST_WAITS {
        std::thread::sleep(Duration::from_secs(seconds));
        leaks = core.with_world(|world| world.leaks());
        if leaks.is_empty() {
            return Verdict::Finished;
        }
    }
    Verdict::Failed(format!("resources were leaked:\n  {}", leaks.join("\n  ")))
}
