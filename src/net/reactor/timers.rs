//! The reactor's timers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::park::Notifier;
use crate::process::Epoch;
use crate::sync::Mutex;

#[derive(Debug)]
pub struct Timers {
    queue: Mutex<Queue>,
    /// Wakes the reactor's thread.
    pub notifier: Notifier,
    pub epoch: Epoch,
}

#[derive(Debug, Default)]
struct Queue {
    wakers: BTreeMap<(Instant, u64), Waker>,
    timers_set: u64,
    /// When the thread will next look at this, even if nothing wakes it.
    wakes_at: Option<Instant>,
}

impl Timers {
    pub fn new(notifier: Notifier) -> Arc<Self> {
        Arc::new(Self { queue: Mutex::default(), notifier, epoch: Epoch::current() })
    }

    /// Wakes `waker` on the reactor's thread at that time, unless the timer is dropped first.
    pub fn set(self: &Arc<Self>, when: Instant, waker: Waker) -> Timer {
        let mut queue = self.queue.lock();
        queue.timers_set += 1;
        let key = (when, queue.timers_set);
        queue.wakers.insert(key, waker);
        self.plan(&mut queue, when);
        Timer { timers: Arc::clone(self), key }
    }

    /// Makes the thread look up by that time.
    pub fn wake_by(&self, when: Instant) {
        self.plan(&mut self.queue.lock(), when);
    }

    fn plan(&self, queue: &mut Queue, when: Instant) {
        if queue.wakes_at.is_none_or(|planned| when < planned) {
            queue.wakes_at = Some(when);
            self.notifier.notify();
        }
    }

    /// Collects the wakers that are due. If there are none, it gives the time until which the thread may sleep.
    pub fn take_due(&self, now: Instant, due: &mut Vec<Waker>) -> Option<Instant> {
        let mut queue = self.queue.lock();
        while let Some(timer) = queue.wakers.first_entry().filter(|timer| timer.key().0 <= now) {
            due.push(timer.remove());
        }
        // Keeping the plan of a cancelled timer saves the next one from having to wake the thread.
        let planned = queue.wakes_at.filter(|&when| when > now);
        let first = queue.wakers.first_key_value().map(|((when, _), _)| *when);
        queue.wakes_at = if due.is_empty() { planned.into_iter().chain(first).min() } else { Some(now) };
        queue.wakes_at
    }
}

/// A pending wake-up. Dropping it cancels that.
#[derive(Debug)]
pub struct Timer {
    timers: Arc<Timers>,
    key: (Instant, u64),
}

impl Timer {
    pub fn when(&self) -> Instant {
        self.key.0
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if !self.timers.epoch.is_inherited() {
            let waker = self.timers.queue.lock().wakers.remove(&self.key);
            drop(waker);
        }
    }
}
