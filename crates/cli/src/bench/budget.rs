//! When a test stops, and the progress bar that shows how near that is.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::interrupt;
use crate::output::Output;

const BAR_STEPS: u64 = 100;

pub struct Budget {
    count: Option<u64>,
    duration: Duration,
    start: Instant,
    taken: AtomicU64,
    is_cancelled: AtomicBool,
    /// Drawn on standard error, if that is a terminal.
    bar: ProgressBar,
}

impl Budget {
    /// Allows `count` operations, or without one, as many as start within `duration`.
    pub fn start(name: &'static str, count: Option<u64>, duration: Duration, output: Output) -> Self {
        let bar = if output.is_json() { ProgressBar::hidden() } else { ProgressBar::new(BAR_STEPS) };
        let style = ProgressStyle::with_template("{prefix:8} [{bar:40}] {percent:>3}%").expect("it is valid");
        let bar = bar
            .with_style(style.progress_chars("=> "))
            .with_prefix(name)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        Self { count, duration, start: Instant::now(), taken: 0.into(), is_cancelled: false.into(), bar }
    }

    /// Whether another operation may start.
    pub fn take(&self) -> bool {
        let taken = self.taken.fetch_add(1, Relaxed);
        let spent = match self.count {
            Some(count) => taken as f64 / count as f64,
            None => self.start.elapsed().div_duration_f64(self.duration),
        };
        let position = (spent * BAR_STEPS as f64) as u64;
        if position > self.bar.position() {
            self.bar.set_position(position);
        }
        (taken == 0 || spent < 1.0) && !self.is_cancelled.load(Relaxed) && !interrupt::has_come()
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Removes the bar, and gives the time since the start.
    pub fn finish(self) -> Duration {
        self.start.elapsed()
    }
}
