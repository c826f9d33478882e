//! A descriptor that stands for a listener or a connection in the caller's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::park::Notifier;
use super::waiters::{Interest, Waiter};
use crate::sync::Mutex;
use crate::{Error, Result};

/// A call that does not wait, as far as it takes to know its repetition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// Of a message, bytes or a client.
    Read,
    /// With a message's length, since a short one may have room while a long one waits on.
    Write(usize),
    Start {
        len: usize,
        takes_receive: bool,
    },
    /// With the operation's key.
    Finish(usize),
}

impl Call {
    pub fn interest(self) -> Interest {
        match self {
            Self::Read => Interest::READ,
            Self::Write(_) | Self::Start { .. } => Interest::WRITE,
            Self::Finish(key) => Interest::operation(key),
        }
    }

    fn slot(self) -> usize {
        match self {
            Self::Read => 0,
            Self::Write(_) => 1,
            Self::Start { .. } => 2,
            Self::Finish(key) => 3 + key,
        }
    }
}

/// It is readable while a call that would have blocked may now succeed, until that call is repeated.
///
/// It holds the completion channel, so a completion wakes the caller's loop with no thread in between.
#[derive(Debug)]
pub struct Descriptor {
    epoll: Epoll,
    readiness: Arc<Readiness>,
    retries: Mutex<Vec<Option<Retry>>>,
}

#[derive(Debug)]
struct Readiness {
    notifier: Notifier,
    raised_flags: Mutex<usize>,
}

/// A call that is to be repeated.
#[derive(Debug)]
struct Retry {
    call: Call,
    waiter: Waiter,
    flag: Arc<Flag>,
}

/// From its wake-up until its retry is dropped, it keeps the descriptor readable.
#[derive(Debug)]
struct Flag {
    readiness: Arc<Readiness>,
    /// These change under the lock of the count. A waker can outlive the retry.
    is_raised: AtomicBool,
    is_withdrawn: AtomicBool,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        let mut count = self.readiness.raised_flags.lock();
        if !self.is_withdrawn.load(Relaxed) {
            *count += usize::from(!self.is_raised.swap(true, Relaxed));
            self.readiness.notifier.notify();
        }
    }
}

impl Retry {
    fn new(call: Call, readiness: &Arc<Readiness>) -> Self {
        let (is_raised, is_withdrawn) = Default::default();
        let flag = Arc::new(Flag { readiness: Arc::clone(readiness), is_raised, is_withdrawn });
        Self { call, waiter: Waiter::default(), flag }
    }

    fn is_due(&self) -> bool {
        self.flag.is_raised.load(Relaxed)
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        let mut count = self.flag.readiness.raised_flags.lock();
        self.flag.is_withdrawn.store(true, Relaxed);
        *count -= usize::from(self.is_due());
        if self.is_due() && *count == 0 {
            self.flag.readiness.notifier.reset();
        }
    }
}

impl Descriptor {
    /// The descriptor in `slot`, which is made at the first call. It starts out readable, for a [`Call::Read`].
    pub fn get_or_create<'a>(
        slot: &'a OnceLock<Self>,
        channel: Option<BorrowedFd<'_>>,
    ) -> Result<BorrowedFd<'a>> {
        if let Some(descriptor) = slot.get() {
            return Ok(descriptor.epoll.0.as_fd());
        }
        let new = Self::new(channel).map_err(|errno| Error::os("make a descriptor to poll", errno as i32))?;
        Ok(slot.get_or_init(|| new).epoll.0.as_fd())
    }

    fn new(channel: Option<BorrowedFd<'_>>) -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let notifier = Notifier::new()?;
        for fd in channel.into_iter().chain([notifier.as_fd()]) {
            epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        let readiness = Arc::new(Readiness { notifier, raised_flags: Mutex::new(0) });
        let first = Retry::new(Call::Read, &readiness);
        first.flag.wake_by_ref();
        Ok(Self { epoll, readiness, retries: Mutex::new(vec![Some(first)]) })
    }

    /// Makes a call. If that gives nothing, it has registered the waiter with the waker.
    pub fn attempt<V>(&self, call: Call, run: impl FnOnce(&mut Waiter, &Waker) -> Option<V>) -> Option<V> {
        // Taken out, because the call may run other waiters' wakers, which may come back here.
        let earlier = self.take(call).filter(|retry| !retry.is_due());
        let mut retry = earlier.unwrap_or_else(|| Retry::new(call, &self.readiness));
        let outcome = run(&mut retry.waiter, &Arc::clone(&retry.flag).into());
        if outcome.is_none() {
            let mut retries = self.retries.lock();
            let len = retries.len().max(call.slot() + 1);
            retries.resize_with(len, || None);
            let _replaced = retries[call.slot()].replace(retry);
            drop(retries);
        }
        outcome
    }

    /// The call is repeated in another way, or never will be.
    pub fn withdraw(&self, call: Call) {
        drop(self.take(call));
    }

    /// One that is due makes way for any other of its kind, since a program may give up on its message, or add to it.
    fn take(&self, call: Call) -> Option<Retry> {
        self.retries.lock().get_mut(call.slot())?.take_if(|retry| retry.call == call || retry.is_due())
    }

    /// Lets go of a channel that another connection may get.
    pub fn remove(&self, channel: BorrowedFd<'_>) {
        let _ = self.epoll.delete(channel);
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::epoll::EpollTimeout;

    use super::*;

    /// The thread that wakes it may be held up while the program goes round its loop.
    #[test]
    fn a_waker_that_outlives_its_call_leaves_it_quiet() {
        let (descriptor, mut kept) = (Descriptor::new(None).unwrap(), None);
        let is_readable = || descriptor.epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO) == Ok(1);
        descriptor.attempt(Call::Read, |_, waker| kept.replace(waker.clone()));
        let kept = kept.unwrap();
        assert!(!is_readable());
        kept.wake_by_ref();
        assert!(is_readable());
        descriptor.attempt(Call::Read, |_, _| Some(()));
        assert!(!is_readable());
        kept.wake_by_ref();
        assert!(!is_readable());
    }
}
