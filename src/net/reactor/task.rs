//! Running a future in the background. It holds no thread while it waits.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use super::workers::Executor;
use crate::sync::Mutex;

type Job = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Polls `future` on `executor` each time that it is woken. Only its wakers keep it alive.
pub fn spawn_task(executor: Executor, future: impl Future<Output = ()> + Send + 'static) {
    Arc::new(Task(Mutex::new(Slot { job: Some(Box::pin(future)), was_woken: false }), executor)).wake();
}

struct Task(Mutex<Slot>, Executor);

struct Slot {
    /// `None` while a worker has it, and once it is done.
    job: Option<Job>,
    was_woken: bool,
}

impl Task {
    fn run(self: Arc<Self>, mut job: Job) {
        let waker = Waker::from(Arc::clone(&self));
        while job.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            let mut slot = self.0.lock();
            if !std::mem::take(&mut slot.was_woken) {
                slot.job = Some(job);
                return;
            }
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut slot = self.0.lock();
        let job = slot.job.take();
        slot.was_woken = job.is_none();
        drop(slot);
        if let Some(job) = job {
            self.1.clone().spawn(move || self.run(job));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::net::reactor::workers::Workers;

    #[test]
    fn more_tasks_than_workers_can_wait_for_workers() {
        let (sender, receiver) = mpsc::channel();
        let executor = Executor::Workers(Workers::new(4));
        for number in 0..200 {
            let (sender, executor) = (sender.clone(), executor.clone());
            spawn_task(
                executor.clone(),
                async move { sender.send(executor.run(move || number).await).unwrap() },
            );
        }
        drop(sender);
        assert_eq!(receiver.iter().sum::<u32>(), (0..200).sum());
    }
}
