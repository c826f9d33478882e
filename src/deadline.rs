//! Timeouts that never overflow.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollTimeout, ppoll};

/// When a wait ends. A timeout too long for the clock means never.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Deadline(pub Option<Instant>);

impl Deadline {
    #[inline]
    pub fn after(timeout: impl Into<Option<Duration>>) -> Self {
        Self(timeout.into().and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// The time left; `None` if there is no end.
    #[inline]
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    #[inline]
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// `now + delay`, for timers that need a time. A century stands for never.
#[cfg(feature = "verbs")]
pub(crate) fn later(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(100 * 365 * 24 * 60 * 60))
}

/// One `poll`. It may return early, after a signal or a day, so callers loop.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<(), i32> {
    const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);
    let outcome = match timeout {
        Some(timeout) => ppoll(fds, Some(timeout.min(LONGEST).into()), None),
        None => nix::poll::poll(fds, PollTimeout::NONE),
    };
    match outcome {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno as i32),
    }
}
