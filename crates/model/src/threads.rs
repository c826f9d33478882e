//! How the model meets whatever schedules its callers.

use std::fmt::Debug;
use std::time::Duration;

/// The points at which one caller of the model gives way to another.
pub trait Threads: Debug + Send + Sync {
    /// A system call is about to begin.
    fn switch(&self);

    /// Sleeps until [`wake`](Self::wake) names `file`, or until the timeout.
    fn sleep(&self, file: usize, timeout: Option<Duration>);

    /// Ends the sleeps on `file`.
    fn wake(&self, file: usize);
}

/// A single caller. The model raises events at once, so nothing can come while that caller sleeps.
#[derive(Debug)]
pub struct OneThread;

impl Threads for OneThread {
    fn switch(&self) {}

    fn sleep(&self, _: usize, timeout: Option<Duration>) {
        assert!(timeout.is_some_and(|timeout| timeout < Duration::from_secs(1)), "no event will ever come");
    }

    fn wake(&self, _: usize) {}
}
