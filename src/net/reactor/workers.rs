//! Threads for kernel calls that the caller must not wait in. They end after a second without work.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use futures_channel::oneshot;
use nix::sys::signal::{SigSet, SigmaskHow};

use crate::process::Epoch;
use crate::sync::lock;

const IDLE: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;

/// Where a job runs.
#[derive(Clone, Debug)]
pub enum Executor {
    /// On the caller's thread.
    Inline,
    Workers(Arc<Workers>),
}

impl Executor {
    /// Runs the job even if nobody waits for it.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        match self {
            Self::Inline => job(),
            Self::Workers(workers) => workers.submit(Box::new(job)),
        }
    }

    /// Runs the job and gives its result, or its panic. If the future is dropped, the job is skipped or its
    /// result dropped.
    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let Self::Workers(workers) = self else { return job() };
        let (sender, receiver) = oneshot::channel();
        workers.submit(Box::new(move || {
            if !sender.is_canceled() {
                let _ = sender.send(catch_unwind(AssertUnwindSafe(job)));
            }
        }));
        receiver.await.expect("workers run every job").unwrap_or_else(|panic| resume_unwind(panic))
    }
}

pub struct Workers {
    most_threads: usize,
    queue: Mutex<Queue>,
    has_work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// Threads of an earlier one end, and no longer count.
    generation: u64,
    threads: usize,
    idle: usize,
    /// A thread was woken or started, and has yet to look at the jobs.
    is_waking: bool,
    /// The thread that starts the others, if the submitters' credentials would not do.
    starter: Option<mpsc::Sender<Job>>,
}

impl Workers {
    pub fn new(most_threads: usize) -> Arc<Self> {
        Arc::new(Self { most_threads, queue: Mutex::default(), has_work: Condvar::new() })
    }

    /// Replaces the threads by descendants of the calling one. After a `setuid`, only those share its credentials.
    pub fn adopt(self: &Arc<Self>) -> io::Result<()> {
        let (starter, requests) = mpsc::channel::<Job>();
        spawn_thread("ucma-worker", move || {
            for work in requests {
                let slot = Arc::new(Mutex::new(Some(work)));
                let run = move || lock(&slot).take().into_iter().for_each(|work| work());
                // Doing it here is better than losing it.
                spawn_thread("ucma-worker", run.clone()).unwrap_or_else(|_| run());
            }
        })?;
        let mut queue = lock(&self.queue);
        let (jobs, generation) = (std::mem::take(&mut queue.jobs), queue.generation + 1);
        *queue = Queue { jobs, generation, starter: Some(starter), ..Queue::default() };
        self.has_work.notify_all();
        self.wake_worker(queue);
        Ok(())
    }

    fn submit(self: &Arc<Self>, job: Job) {
        let mut queue = lock(&self.queue);
        queue.jobs.push_back(job);
        let generation = queue.generation;
        if !self.wake_worker(queue) {
            // Blocking the caller is better than losing the job.
            lock(&self.queue).threads += 1;
            self.work(generation, Duration::ZERO);
        }
    }

    /// Gets a thread to look at the jobs, unless one is on its way. `false` if it could not be started.
    ///
    /// Each thread wakes the next before it begins a job. So no job waits behind another while there is room for
    /// a thread, yet short jobs on a busy machine share one wake-up.
    fn wake_worker(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue>) -> bool {
        if queue.jobs.is_empty() || queue.is_waking || (queue.idle == 0 && queue.threads >= self.most_threads)
        {
            return true;
        }
        queue.is_waking = true;
        if queue.idle > 0 {
            drop(queue);
            self.has_work.notify_one();
            return true;
        }
        queue.threads += 1;
        let (workers, generation, starter) = (Arc::clone(self), queue.generation, queue.starter.clone());
        drop(queue);

        let work = move || workers.work(generation, IDLE);
        let has_started = match starter {
            Some(starter) => starter.send(Box::new(work)).is_ok(),
            None => spawn_thread("ucma-worker", work).is_ok(),
        };
        if !has_started && let Some(mut queue) = self.queue_of(generation) {
            queue.threads -= 1;
            queue.is_waking = false;
        }
        has_started
    }

    fn queue_of(&self, generation: u64) -> Option<MutexGuard<'_, Queue>> {
        Some(lock(&self.queue)).filter(|queue| queue.generation == generation)
    }

    fn work(self: &Arc<Self>, generation: u64, patience: Duration) {
        let Some(mut queue) = self.queue_of(generation) else { return };
        queue.is_waking = false;
        let mut has_waited_in_vain = false;
        while queue.generation == generation {
            if let Some(job) = queue.jobs.pop_front() {
                // If no other thread can be had, this one gets to the rest.
                self.wake_worker(queue);
                isolate(job);
                (queue, has_waited_in_vain) = (lock(&self.queue), false);
            } else if has_waited_in_vain {
                queue.threads -= 1;
                return;
            } else {
                queue.idle += 1;
                let (guard, wait) =
                    self.has_work.wait_timeout(queue, patience).unwrap_or_else(PoisonError::into_inner);
                (queue, has_waited_in_vain) = (guard, wait.timed_out());
                if queue.generation == generation {
                    queue.idle -= 1;
                    queue.is_waking = false;
                }
            }
        }
    }
}

impl std::fmt::Debug for Workers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Workers").field("most_threads", &self.most_threads).finish_non_exhaustive()
    }
}

/// Runs work that may reach the application's code, such as a waker or a subscriber. A thread of ours serves the
/// whole process, so a panic there must not end it.
pub fn isolate(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

/// Starts a thread of ours. It blocks all signals, so that they reach the application's threads.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    previous.thread_set_mask()?;
    started.map(drop)
}

/// A value whose destructor may block, and so runs on an executor.
#[derive(Debug)]
pub struct Offload<T: Send + 'static> {
    /// `None` only on the way out.
    value: Option<T>,
    executor: Executor,
    epoch: Epoch,
}

impl<T: Send + 'static> Offload<T> {
    pub fn new(value: T, executor: Executor) -> Self {
        Self { value: Some(value), executor, epoch: Epoch::current() }
    }

    pub fn into_inner(mut self) -> T {
        self.value.take().expect("taken only here and in drop")
    }
}

impl<T: Send + 'static> Deref for Offload<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("present until drop")
    }
}

impl<T: Send + 'static> DerefMut for Offload<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("present until drop")
    }
}

impl<T: Send + 'static> Drop for Offload<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take().filter(|_| !self.epoch.is_inherited()) {
            self.executor.spawn(move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::net::reactor::block_on;

    #[test]
    fn no_job_waits_behind_one_that_blocks() {
        const JOBS: usize = 40;
        let workers = Workers::new(JOBS);
        // The first round starts the threads, the second wakes them, and the third finds them replaced.
        for round in 0..5 {
            if round == 2 {
                workers.adopt().unwrap();
            }
            let (barrier, (sender, receiver)) = (Arc::new(Barrier::new(JOBS)), mpsc::channel());
            for (barrier, sender) in std::iter::repeat_n((barrier, sender), JOBS) {
                workers.submit(Box::new(move || sender.send(barrier.wait().is_leader()).unwrap()));
            }
            let outcomes = (0..JOBS).map(|_| receiver.recv_timeout(testkit::PATIENCE).unwrap());
            assert_eq!(outcomes.filter(|&is_leader| is_leader).count(), 1);
        }
    }

    #[test]
    fn a_panic_reaches_its_caller_and_costs_no_thread() {
        let executor = Executor::Workers(Workers::new(1));
        executor.spawn(|| resume_unwind(Box::new(())));
        let caller = AssertUnwindSafe(|| block_on(executor.run(|| resume_unwind(Box::new(7_u8)))));
        assert_eq!(catch_unwind::<_, ()>(caller).unwrap_err().downcast_ref(), Some(&7_u8));
        assert_eq!(block_on(executor.run(|| 1)), 1);
    }
}
