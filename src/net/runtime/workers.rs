//! Threads for kernel calls that the caller must not wait in. They end after a second without work.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::process::{Epoch, ProcessLocal};
use crate::sync::lock;

const IDLE: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;

/// Where a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// On the caller's thread.
    Inline,
    /// On one of a few threads. For jobs that wait for the kernel or the device.
    Quick,
    /// On one of many. For jobs that wait for a peer, and so must not hold up others.
    Slow,
}

#[derive(Default)]
struct Workers {
    queue: Mutex<Queue>,
    has_work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    /// A thread was woken or started, and has yet to look at the jobs.
    has_summoned: bool,
}

impl Lane {
    /// Runs the job even if nobody waits for it.
    pub fn spawn(self, job: impl FnOnce() + Send + 'static) {
        static QUICK: ProcessLocal<Workers> = ProcessLocal::new();
        static SLOW: ProcessLocal<Workers> = ProcessLocal::new();
        match self {
            Self::Inline => job(),
            Self::Quick => QUICK.get().submit(Box::new(job), 32),
            Self::Slow => SLOW.get().submit(Box::new(job), 1024),
        }
    }

    /// Runs the job and gives its result. If the future is dropped, the job is skipped or its result dropped.
    pub async fn run<T: Send + 'static>(self, job: impl FnOnce() -> T + Send + 'static) -> T {
        if self == Self::Inline {
            return job();
        }
        let slot = Arc::new(Mutex::new((None::<T>, None::<Waker>)));
        let for_worker = Arc::downgrade(&slot);
        self.spawn(move || {
            let result = (for_worker.strong_count() > 0).then(job);
            let Some(slot) = for_worker.upgrade() else { return };
            let (_, waker) = std::mem::replace(&mut *lock(&slot), (result, None));
            if let Some(waker) = waker {
                super::wake(waker);
            }
        });
        std::future::poll_fn(|cx| {
            let (result, waker) = &mut *lock(&slot);
            if result.is_none() {
                *waker = Some(cx.waker().clone());
            }
            result.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Workers {
    fn submit(&'static self, job: Job, most_threads: usize) {
        let mut queue = lock(&self.queue);
        queue.jobs.push_back(job);
        if !self.summon(queue, most_threads) {
            // Blocking the caller is better than losing the job.
            lock(&self.queue).threads += 1;
            self.work(Duration::ZERO, most_threads);
        }
    }

    /// Gets a thread to look at the jobs, unless one is on its way. `false` if it could not be started.
    ///
    /// Each thread summons the next before it begins a job. So no job waits behind another while the lane has
    /// room, yet short jobs on a busy machine share one wake-up.
    fn summon(&'static self, mut queue: MutexGuard<'_, Queue>, most_threads: usize) -> bool {
        if queue.jobs.is_empty() || queue.has_summoned || (queue.idle == 0 && queue.threads >= most_threads) {
            return true;
        }
        queue.has_summoned = true;
        if queue.idle > 0 {
            drop(queue);
            self.has_work.notify_one();
            return true;
        }
        queue.threads += 1;
        drop(queue);
        let has_started = super::spawn("ucma-worker", move || self.work(IDLE, most_threads)).is_ok();
        if !has_started {
            let mut queue = lock(&self.queue);
            (queue.threads, queue.has_summoned) = (queue.threads - 1, false);
        }
        has_started
    }

    fn work(&'static self, patience: Duration, most_threads: usize) {
        let mut queue = lock(&self.queue);
        queue.has_summoned = false;
        let mut has_waited_in_vain = false;
        loop {
            if let Some(job) = queue.jobs.pop_front() {
                // If no other thread can be had, this one gets to the rest.
                self.summon(queue, most_threads);
                job();
                (queue, has_waited_in_vain) = (lock(&self.queue), false);
            } else if has_waited_in_vain {
                queue.threads -= 1;
                return;
            } else {
                queue.idle += 1;
                let (guard, wait) =
                    self.has_work.wait_timeout(queue, patience).unwrap_or_else(PoisonError::into_inner);
                (queue, has_waited_in_vain) = (guard, wait.timed_out());
                (queue.idle, queue.has_summoned) = (queue.idle - 1, false);
            }
        }
    }
}

/// A value whose destructor may block, and so runs on a lane.
#[derive(Debug)]
pub struct Disposal<T: Send + 'static> {
    /// `None` only on the way out.
    value: Option<T>,
    lane: Lane,
    epoch: Epoch,
}

impl<T: Send + 'static> Disposal<T> {
    pub fn new(value: T, lane: Lane) -> Self {
        Self { value: Some(value), lane, epoch: Epoch::current() }
    }

    pub fn into_inner(mut self) -> T {
        self.value.take().expect("taken only here and in drop")
    }
}

impl<T: Send + 'static> Deref for Disposal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("present until drop")
    }
}

impl<T: Send + 'static> DerefMut for Disposal<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("present until drop")
    }
}

impl<T: Send + 'static> Drop for Disposal<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take().filter(|_| !self.epoch.is_inherited()) {
            self.lane.spawn(move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn no_job_waits_behind_one_that_blocks() {
        const JOBS: usize = 40;
        // The first round starts the threads, and the others wake them.
        for _ in 0..5 {
            let (barrier, (sender, receiver)) = (Arc::new(Barrier::new(JOBS)), mpsc::channel());
            for (barrier, sender) in std::iter::repeat_n((barrier, sender), JOBS) {
                Lane::Slow.spawn(move || sender.send(barrier.wait().is_leader()).unwrap());
            }
            let outcomes = (0..JOBS).map(|_| receiver.recv_timeout(testkit::PATIENCE).unwrap());
            assert_eq!(outcomes.filter(|&is_leader| is_leader).count(), 1);
        }
    }
}
