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
#[inline]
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

/// An eventfd, which is readable from a wake-up until a reset.
#[derive(Debug)]
pub struct Notifier(EventFd);

impl Notifier {
    pub fn new() -> nix::Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map(Self)
    }

    // These fail only on a counter that is already as wanted.
    pub fn notify(&self) {
        let _ = self.0.write(1);
    }

    pub fn reset(&self) {
        let _ = self.0.read();
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

/// Lets a thread sleep on descriptors and a waker at once, so that a completion wakes the thread that wants it
/// with no other thread in between.
///
/// Each thread that has waited keeps one eventfd for this.
#[derive(Debug)]
pub struct Parker(Option<Arc<Notifier>>);

impl Parker {
    /// With no descriptor to spare, a thread cannot be woken, and looks this often instead.
    const NAP: Duration = Duration::from_millis(5);

    /// The calling thread's.
    pub fn of_this_thread() -> Self {
        thread_local! {
            static NOTIFIER: RefCell<Option<(Epoch, Arc<Notifier>)>> = const { RefCell::new(None) };
        }
        let notifier = NOTIFIER.try_with(|slot| {
            let mut slot = slot.borrow_mut();
            if slot.as_ref().is_none_or(|(epoch, _)| epoch.is_inherited()) {
                *slot = Notifier::new().ok().map(|notifier| (Epoch::current(), Arc::new(notifier)));
            }
            slot.as_ref().map(|(_, notifier)| Arc::clone(notifier))
        });
        Self(notifier.ok().flatten())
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
        self.0.iter().for_each(|notifier| notifier.reset());
    }

    /// Sleeps until woken, the deadline, or `fd` is readable, and tells whether it is.
    pub(crate) fn park(&self, fd: Option<BorrowedFd<'_>>, deadline: Deadline) -> bool {
        let Some(either) = fd.or(self.fd()) else {
            self.park_on(&mut [], deadline);
            return false;
        };
        let mut fds = [fd, self.fd()].map(|fd| PollFd::new(fd.unwrap_or(either), PollFlags::POLLIN));
        self.park_on(&mut fds, deadline);
        fd.is_some() && fds[0].any() == Some(true)
    }

    /// Sleeps on `fds`, of which the last is its own, if it has one.
    pub(crate) fn park_on(&self, fds: &mut [PollFd<'_>], deadline: Deadline) {
        let timeout = match self.0 {
            Some(_) => deadline.remaining(),
            None => Some(deadline.remaining().map_or(Self::NAP, |left| left.min(Self::NAP))),
        };
        // A failure is a passing lack of memory, and the same as a spurious wake-up.
        let _ = deadline::poll(fds, timeout);
        if fds.last().is_some_and(|fd| fd.any() == Some(true)) {
            self.reset();
        }
    }
}
