//! How many bytes a link may have in flight.
//!
//! Too few leave it idle. Too many only queue up, in front of small transfers, heartbeats and cancels, and keep a slow
//! rail at work when the fast ones have finished. Links differ by a factor of a million, so the limit is one of time.

use std::time::Duration;

const LEAST: u64 = 32 << 10;
const MOST: u64 = 8 << 20;

/// The queue that is aimed for, beyond two round trips. It covers a thread that is woken late.
const SLACK: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Window {
    len: u64,
    /// The shortest time that a slice has taken.
    round_trip: Duration,
}

impl Window {
    pub fn new() -> Self {
        Self { len: LEAST, round_trip: Duration::MAX }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// A slice took `latency`, and was the last of `in_flight` bytes when it was posted.
    pub fn observe(&mut self, in_flight: u64, latency: Duration) {
        self.round_trip = self.round_trip.min(latency);
        let goal = self.round_trip * 2 + SLACK;
        let fitting = (in_flight as f64 * goal.div_duration_f64(latency)) as u64;
        if latency <= goal {
            self.len = fitting.clamp(self.len, MOST.min(self.len * 2));
        } else if self.len > LEAST {
            self.len = fitting.clamp(LEAST, self.len);
        } else {
            // No queue of ours explains it, so the path has become longer. Leave room to grow by a quarter.
            self.round_trip = latency * 5 / 8;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after it was kept full on a link with this many bytes a second, and this round trip.
    fn settle(window: &mut Window, rate: f64, round_trip: f64) -> f64 {
        let mut observe = |share: u64| {
            let in_flight = window.len() / share;
            window.observe(in_flight, Duration::from_secs_f64(round_trip.max(in_flight as f64 / rate)));
        };
        observe(4);
        (0..100).for_each(|_| observe(1));
        window.len() as f64
    }

    #[test]
    fn it_fills_a_link_with_a_short_queue() {
        for (rate, round_trip) in [(5e5, 1e-3), (1e7, 1e-4), (1e7, 0.1), (5e10, 1e-5)] {
            let len = settle(&mut Window::new(), rate, round_trip);
            assert!(len >= rate * round_trip && len <= rate * (2.0 * round_trip + 0.1), "{len} at {rate}");
        }
    }

    #[test]
    fn it_follows_a_link_that_gets_slower_or_longer() {
        let mut window = Window::new();
        assert_eq!(settle(&mut window, 1e9, 1e-4), MOST as f64);
        assert!(settle(&mut window, 1e6, 1e-4) < 1e5);
        assert!(settle(&mut window, 1e7, 0.1) >= 1e6);
    }
}
