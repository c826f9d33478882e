//! Counts of what happened, and the watchdog.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{fmt, fs};

pub const DESTROYS: &str = "raced destroys";
pub const CONNECTIONS: &str = "connections with checked data";
pub const VAGUE_ERRORS: &str = "vague errors";

/// A step that takes this long has hung. The kernel's longest wait that a step can meet is shorter.
const HANG: Duration = Duration::from_secs(180);
const REPORT_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Tally {
    counts: Mutex<BTreeMap<String, u64>>,
    /// When each thread began the step that it is in.
    steps: Mutex<HashMap<ThreadId, Instant>>,
    is_finished: AtomicBool,
}

impl Tally {
    pub fn add(&self, what: impl Into<String>) {
        *self.counts.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    pub fn get(&self, what: &str) -> u64 {
        self.counts.lock().unwrap().get(what).copied().unwrap_or(0)
    }

    pub fn finish(&self) {
        self.is_finished.store(true, Ordering::Relaxed);
    }

    fn is_finished(&self) -> bool {
        self.is_finished.load(Ordering::Relaxed)
    }

    /// Runs one step under the watchdog.
    pub fn step<T>(&self, step: impl FnOnce() -> T) -> T {
        self.steps.lock().unwrap().insert(thread::current().id(), Instant::now());
        let outcome = step();
        self.steps.lock().unwrap().remove(&thread::current().id());
        outcome
    }

    /// Repeats `step` until the run is over. Past its goal it slows down, to leave the CPU to the others.
    pub fn work_towards(&self, what: &str, goal: u64, mut step: impl FnMut()) {
        while !self.is_finished() {
            self.step(&mut step);
            if self.get(what) >= goal {
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    /// Reports progress until the run is over and every step has ended, and fails if one hangs.
    pub fn watch(&self) {
        let mut reported = Instant::now();
        loop {
            let oldest = self.steps.lock().unwrap().values().min().copied();
            if oldest.is_none() && self.is_finished() {
                return;
            }
            assert!(oldest.is_none_or(|start| start.elapsed() < HANG), "a step hangs:\n{self}");
            if reported.elapsed() > REPORT_EVERY {
                println!("{} {DESTROYS}, {} {CONNECTIONS}", self.get(DESTROYS), self.get(CONNECTIONS));
                reported = Instant::now();
            }
            thread::sleep(Duration::from_millis(50));
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.counts.lock().unwrap().iter().try_for_each(|(what, count)| writeln!(f, "{count:>9} {what}"))
    }
}

/// The kernel's stack of each thread on the machine that no signal can wake. It tells a hang in a
/// driver from one in the library.
pub fn stuck_threads() -> String {
    let list =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let describe = |thread: PathBuf| {
        let read = |name| fs::read_to_string(thread.join(name)).unwrap_or_default();
        read("status").contains("State:\tD").then(|| format!("\nstuck: {}{}", read("comm"), read("stack")))
    };
    list("/proc".into()).flat_map(|process| list(process.join("task"))).filter_map(describe).collect()
}
