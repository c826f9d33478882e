//! Putting a thread to sleep until a waker fires.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::deadline::{self, Deadline};
use crate::process::Epoch;

/// Runs a future on this thread.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let mut future = pin!(future);
    // The data path sleeps inside its poll, so it ends here, with no allocation.
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return output;
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// An eventfd.
#[derive(Debug)]
pub(super) struct Wakeup(EventFd);

impl Wakeup {
    pub fn new() -> nix::Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map(Self)
    }

    // These fail only on a counter that is already as wanted.
    pub fn ring(&self) {
        let _ = self.0.write(1);
    }

    pub fn reset(&self) {
        let _ = self.0.read();
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// Lets a thread sleep on a descriptor and a waker at once, so that a completion wakes the thread
/// that wants it with no other thread in between.
///
/// Each thread that has waited keeps one eventfd for this.
#[derive(Debug)]
pub struct Sleeper(Option<Arc<Wakeup>>);

impl Sleeper {
    /// With no descriptor to spare, a thread cannot be woken, and looks this often instead.
    const NAP: Duration = Duration::from_millis(5);

    /// The calling thread's.
    pub fn of_this_thread() -> Self {
        thread_local! {
            static WAKEUP: RefCell<Option<(Epoch, Arc<Wakeup>)>> = const { RefCell::new(None) };
        }
        let wakeup = WAKEUP.try_with(|slot| {
            let mut slot = slot.borrow_mut();
            if slot.as_ref().is_none_or(|(epoch, _)| epoch.is_inherited()) {
                *slot = Wakeup::new().ok().map(|wakeup| (Epoch::current(), Arc::new(wakeup)));
            }
            slot.as_ref().map(|(_, wakeup)| Arc::clone(wakeup))
        });
        Self(wakeup.ok().flatten())
    }

    /// Wakes that thread.
    pub fn waker(&self) -> Waker {
        self.0.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// For a caller with a `poll` of its own: readable from a wake-up until [`Self::reset`]. `None` if the
    /// process had no descriptor to spare.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_deref().map(AsFd::as_fd)
    }

    /// Uses up the wake-ups so far.
    pub fn reset(&self) {
        self.0.iter().for_each(|wakeup| wakeup.reset());
    }

    /// Sleeps until woken, the deadline, or `fd` is readable, and tells whether it is.
    pub(crate) fn sleep(&self, fd: Option<BorrowedFd<'_>>, deadline: Deadline) -> bool {
        let wakeup = self.fd();
        let timeout = match wakeup {
            Some(_) => deadline.remaining(),
            None => Some(deadline.remaining().map_or(Self::NAP, |left| left.min(Self::NAP))),
        };
        let Some(either) = fd.or(wakeup) else {
            thread::sleep(timeout.unwrap_or_default());
            return false;
        };
        let mut fds = [fd, wakeup].map(|fd| PollFd::new(fd.unwrap_or(either), PollFlags::POLLIN));
        // A failure is a passing lack of memory, and the same as a spurious wake-up.
        let _ = deadline::poll(&mut fds, timeout);
        let [is_readable, was_rung] = fds.map(|fd| fd.any() == Some(true));
        if was_rung {
            self.reset();
        }
        is_readable && fd.is_some()
    }
}
