//! Waiting for an outcome without guessing how long it takes.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// How long to wait for something that should happen. Generous, since the guest may be emulated on a
/// busy machine.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// Calls `attempt` until it returns a value or `limit` has passed.
pub(crate) fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let expired = start.elapsed() >= limit;
        let outcome = attempt();
        if outcome.is_some() || expired {
            return outcome;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(3), Duration::from_millis(100)));
    }
}

/// Waits until `condition` holds. `what` completes the sentence "gave up waiting until".
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(poll(PATIENCE, || condition().then_some(())).is_some(), "gave up waiting until {what}");
}

/// Waits until `observe` returns `expected`.
#[track_caller]
pub fn eventually_eq<T: Debug + PartialEq>(mut observe: impl FnMut() -> T, expected: T) {
    if poll(PATIENCE, || (observe() == expected).then_some(())).is_none() {
        assert_eq!(observe(), expected, "after {PATIENCE:?}");
    }
}

/// The wait for an acknowledgement that has this exponent on the wire.
pub fn ack_timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent)
}
