//! A descriptor that stands for a listener or a connection in the caller's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::park::Notifier;
use super::waiters::{Interest, Waiter};
use crate::sync::Mutex;
use crate::{Error, Result};

/// The kinds of call. Each keeps the descriptor readable until one of its kind is made again.
const KINDS: [Interest; 3] = [Interest::READ, Interest::WRITE, Interest::OPERATIONS];

/// It is readable while a call that would have blocked may now succeed.
///
/// It holds the completion channel, so a completion wakes the caller's loop with no thread in between.
#[derive(Debug)]
pub struct Descriptor {
    epoll: Epoll,
    readiness: Arc<Readiness>,
    waits: [(Mutex<Waiter>, Waker); KINDS.len()],
}

#[derive(Debug)]
struct Readiness {
    notifier: Notifier,
    ready: Mutex<Interest>,
}

/// The waker of one kind of call.
struct MarkReady(Arc<Readiness>, Interest);

impl Wake for MarkReady {
    fn wake(self: Arc<Self>) {
        let mut ready = self.0.ready.lock();
        *ready |= self.1;
        self.0.notifier.notify();
    }
}

impl Descriptor {
    /// The descriptor in `slot`, which is made at the first call. It starts out readable.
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
        notifier.notify();
        let readiness = Arc::new(Readiness { notifier, ready: Mutex::new(Interest::READ) });
        let wait = |kind| (Mutex::default(), Arc::new(MarkReady(Arc::clone(&readiness), kind)).into());
        Ok(Self { epoll, waits: KINDS.map(wait), readiness })
    }

    /// Makes a call. If that would block, it registers the waiter with the waker for the interest.
    pub fn attempt<V>(&self, interest: Interest, call: impl FnOnce(&mut Waiter, Interest, &Waker) -> V) -> V {
        let index = KINDS.iter().position(|kind| kind.intersects(interest)).unwrap_or_default();
        let mut ready = self.readiness.ready.lock();
        if ready.intersects(KINDS[index]) {
            *ready = ready.without(KINDS[index]);
            if ready.is_empty() {
                self.readiness.notifier.reset();
            }
        }
        drop(ready);

        // Taken out, because the call may run other waiters' wakers, which may come back here.
        let (slot, waker) = &self.waits[index];
        let mut waiter = Waiter::default();
        let outcome = call(&mut waiter, KINDS[index], waker);
        if waiter.is_registered() {
            std::mem::swap(&mut *slot.lock(), &mut waiter);
        }
        outcome
    }

    /// Lets go of a channel that another connection may get.
    pub fn remove(&self, channel: BorrowedFd<'_>) {
        let _ = self.epoll.delete(channel);
    }
}
