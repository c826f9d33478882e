//! What a workload reports.

use std::time::Instant;

use crate::Result;

/// As in `c/bench.h`.
pub const ROUNDS: usize = 3;

/// Named numbers, printed only at the end so that their reader does not wake during a measurement.
/// Of those with one name, the median counts.
#[derive(Default)]
pub struct Figures(Vec<(&'static str, f64)>);

impl Figures {
    /// Runs a round of `count` operations to warm up, and then times each of the others.
    pub fn of_rounds(count: usize, mut round: impl FnMut() -> Result) -> Result<Self> {
        round()?;
        let mut figures = Self::default();
        for _ in 0..ROUNDS {
            figures.time(count, &mut round)?;
        }
        Ok(figures)
    }

    /// Times `count` operations, once.
    pub fn of_once<T>(count: usize, work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let mut figures = Self::default();
        figures.time(count, work)?;
        Ok(figures)
    }

    /// Adds the figure `time`: the microseconds that each of `count` operations took.
    pub fn time<T>(&mut self, count: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let output = work()?;
        self.add("time", start.elapsed().as_secs_f64() * 1e6 / count as f64);
        Ok(output)
    }

    pub fn add(&mut self, name: &'static str, value: f64) {
        self.0.push((name, value));
    }

    pub fn print(self) {
        self.0.iter().for_each(|(name, value)| println!("{name} {value}"));
    }
}
