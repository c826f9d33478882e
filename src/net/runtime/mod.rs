//! What lets the logic be written once, as futures, for blocking callers and for tokio.

mod bounded;
mod driver;
mod mailbox;
mod park;
mod task;
mod waiters;
mod workers;

use std::pin::Pin;
use std::task::{Poll, Waker};

pub use bounded::all_bounded;
pub use driver::{Driver, Timer};
pub use mailbox::{Handler, Mailbox};
pub use park::{Sleeper, block_on};
pub use task::spawn_task;
pub use waiters::{Ticket, Waiters};
pub use workers::{Disposal, Lane};

use crate::deadline::Deadline;

/// Who is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    /// A thread, which may block.
    Blocking,
    /// A task, which may not.
    #[cfg(feature = "tokio")]
    Tokio,
}

impl Runtime {
    /// Where kernel calls run that take a while but never wait for a peer.
    pub fn lane(self) -> Lane {
        if self == Self::Blocking { Lane::Inline } else { Lane::Quick }
    }
}

/// The future's output, or `None` at the deadline.
///
/// The caller pins it: an `async fn` would hold room for it twice, and copy it from one to the other.
pub fn within<F: Future + Unpin>(
    driver: &Driver,
    deadline: Deadline,
    mut future: F,
) -> impl Future<Output = Option<F::Output>> {
    let mut timer = None;
    std::future::poll_fn(move |cx| match Pin::new(&mut future).poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if deadline.has_passed() => Poll::Ready(None),
        Poll::Pending => {
            if !timer.as_ref().is_some_and(|timer: &Timer| timer.wakes(cx.waker())) {
                timer = driver.wake_at(deadline, cx.waker().clone());
            }
            Poll::Pending
        }
    })
}

/// A waker is the application's code. If it panics, the event thread and the other waiters must go on.
fn wake(waker: Waker) {
    let _ = std::panic::catch_unwind(|| waker.wake());
}

/// Starts a thread of ours. It blocks all signals, so that they reach the application's threads.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    previous.thread_set_mask()?;
    started.map(drop)
}
