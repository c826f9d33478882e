//! The seam through which commands reach a kernel.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::time::Duration;

use super::call::{Call, Errno, Exchange};
use super::commands::GetEvent;

/// The most events that one system call fetches.
pub const MAX_FETCH: usize = 64;

/// One open descriptor of the device, or a model of one.
pub trait Kernel: AsFd + Debug + Send + Sync {
    fn execute(&self, call: &mut Call<'_>) -> Result<(), Errno>;

    /// Runs calls in order until one fails, and counts those that succeeded. As with `writev`,
    /// only a failure in first place reports its errno.
    fn execute_batch(&self, calls: &mut [Call<'_>]) -> Result<usize, Errno> {
        one_by_one(self, calls)
    }

    /// Fills slots until no event is left, and counts them. An empty queue gives EAGAIN.
    fn fetch(&self, slots: &mut [Exchange<GetEvent>]) -> Result<usize, Errno> {
        fetch_one_by_one(self, slots)
    }

    /// Returns once an event is queued, after [`wake`](Self::wake), at the timeout, or spuriously.
    fn wait(&self, timeout: Option<Duration>) -> Result<(), Errno>;

    /// Ends every wait, now and in future.
    fn wake(&self);
}

pub(super) fn one_by_one(kernel: &(impl Kernel + ?Sized), calls: &mut [Call<'_>]) -> Result<usize, Errno> {
    let mut previous: &[u8] = &[];
    count_successes(calls.iter_mut().map(|call| {
        if let Some(offset) = call.linked_handle {
            call.field::<u32>(offset).copy_from_slice(previous);
        }
        kernel.execute(call).map(|()| previous = call.reply)
    }))
}

pub(super) fn fetch_one_by_one(
    kernel: &(impl Kernel + ?Sized),
    slots: &mut [Exchange<GetEvent>],
) -> Result<usize, Errno> {
    count_successes(slots.iter_mut().map(|slot| kernel.execute(&mut slot.call())))
}

fn count_successes(mut outcomes: impl Iterator<Item = Result<(), Errno>>) -> Result<usize, Errno> {
    outcomes.next().map_or(Ok(0), |first| first.map(|()| 1 + outcomes.take_while(Result::is_ok).count()))
}
