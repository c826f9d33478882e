//! The threads and tasks that wait on one object, each for what concerns it.

use std::ops::{BitOr, BitOrAssign};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use slab::Slab;

use super::workers::isolate;
use crate::sync::Mutex;

/// A set of things that can be waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest(u64);

impl Interest {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    /// Something to receive, read or accept.
    pub const READ: Self = Self(1);
    /// Room to send.
    pub const WRITE: Self = Self(1 << 1);
    /// Progress in delivering what was sent.
    pub const FLUSH: Self = Self(1 << 2);
    /// Progress in closing.
    pub const CLOSE: Self = Self(1 << 3);
    /// Nothing but the end, which concerns everyone.
    pub const END: Self = Self(1 << 4);
    const NAMED: u32 = 5;

    /// The outcome of one operation. Beyond 59 in flight, some share a wake-up.
    #[inline]
    pub fn operation(index: usize) -> Self {
        Self(1 << Self::NAMED << (index % (u64::BITS - Self::NAMED) as usize))
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// This if `is_so`, and else nothing.
    #[inline]
    pub fn only_if(self, is_so: bool) -> Self {
        if is_so { self } else { Self::NONE }
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl BitOr for Interest {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Interest {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Register under the lock that guards what is waited for, and wake after releasing it.
///
/// A waker is the application's code, which may panic or call us. So none runs under a lock, not even this
/// list's, which rules out `event-listener`.
#[derive(Debug, Default)]
pub struct Waiters {
    entries: Mutex<Slab<Entry>>,
    /// Of all entries together, so that most changes need not take the lock.
    interest: AtomicU64,
}

/// It has no waker and no interest once it is woken.
#[derive(Debug, Default)]
struct Entry {
    interest: Interest,
    waker: Option<Waker>,
}

impl Waiters {
    /// Wakes all who wait now.
    pub fn wake_all(&self) {
        self.wake(Interest::ALL, None, usize::MAX);
    }

    /// What is waited for.
    #[inline]
    pub(crate) fn interest(&self) -> Interest {
        Interest(self.interest.load(Ordering::Relaxed))
    }

    /// Whether anyone would sleep on after `changed`.
    pub(crate) fn would_remain(&self, changed: Interest) -> bool {
        let sleeps_on = |entry: &Entry| entry.waker.is_some() && !entry.interest.intersects(changed);
        !self.interest().is_empty() && self.entries.lock().iter().any(|(_, entry)| sleeps_on(entry))
    }

    /// Wakes up to `most` of those whom `changed` concerns, apart from the waiter with the key `except`.
    pub(crate) fn wake(&self, changed: Interest, except: Option<usize>, most: usize) {
        if !self.interest().intersects(changed) {
            return;
        }
        let mut entries = self.entries.lock();
        let mut left = most;
        for key in (0..entries.capacity()).filter(|&key| Some(key) != except) {
            let Some(entry) = entries.get_mut(key).filter(|entry| entry.interest.intersects(changed)) else {
                continue;
            };
            let waker = std::mem::take(entry).waker;
            self.sum_up(&entries);
            drop(entries);
            waker.into_iter().for_each(wake);
            left -= 1;
            if left == 0 || !self.interest().intersects(changed) {
                return;
            }
            entries = self.entries.lock();
        }
    }

    fn sum_up(&self, entries: &Slab<Entry>) {
        let interest = entries.iter().fold(0, |sum, (_, entry)| sum | entry.interest.0);
        self.interest.store(interest, Ordering::Relaxed);
    }
}

pub fn wake(waker: Waker) {
    isolate(|| waker.wake());
}

/// One wait's place among the [`Waiters`]. Dropping it gives that up, so a cancelled wait leaves nothing.
#[derive(Debug, Default)]
pub struct Waiter(Option<(Arc<Waiters>, usize)>);

impl Waiter {
    /// Gives its key. A waiter serves one list.
    pub fn register(&mut self, waiters: &Arc<Waiters>, interest: Interest, waker: &Waker) -> usize {
        let entry = Entry { interest, waker: Some(waker.clone()) };
        let mut entries = waiters.entries.lock();
        let key = self.0.get_or_insert_with(|| (Arc::clone(waiters), entries.insert(Entry::default()))).1;
        let earlier = std::mem::replace(&mut entries[key], entry);
        waiters.interest.fetch_or(interest.0, Ordering::Relaxed);
        if !earlier.interest.without(interest).is_empty() {
            waiters.sum_up(&entries);
        }
        drop(entries);
        key
    }

    pub fn is_registered(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn withdraw(&mut self) {
        let Some((waiters, key)) = self.0.take() else { return };
        let mut entries = waiters.entries.lock();
        let entry = entries.remove(key);
        waiters.sum_up(&entries);
        drop(entries);
        drop(entry);
    }
}

impl Drop for Waiter {
    #[inline]
    fn drop(&mut self) {
        self.withdraw();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_change_wakes_only_whom_it_concerns_and_only_once() {
        let waiters = Arc::<Waiters>::default();
        let waits = [Interest::READ, Interest::WRITE, Interest::operation(0), Interest::operation(1)].map(
            |interest| {
                let (mut waiter, count) = (Waiter::default(), Arc::<Count>::default());
                waiter.register(&waiters, interest, &Arc::clone(&count).into());
                (waiter, count)
            },
        );
        let counts = || waits.each_ref().map(|(_, count)| count.0.load(Ordering::Relaxed));
        waiters.wake(Interest::WRITE | Interest::operation(1), None, usize::MAX);
        assert_eq!(counts(), [0, 1, 0, 1]);
        assert!(
            waiters.would_remain(Interest::READ)
                && !waiters.would_remain(Interest::READ | Interest::operation(0))
        );
        waiters.wake_all();
        assert_eq!((counts(), waiters.interest()), ([1; 4], Interest::NONE));
    }
}
