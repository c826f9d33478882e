//! A lock with no poisoning.
//!
//! A post and its poll take three locks, and a connection's set-up a hundred. The standard library's checks for
//! poisoning double the cost of each. `parking_lot` has none, but a fork can leave its global table locked.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, hint, ptr};

const FREE: u32 = 0;
const HELD: u32 = 1;
/// Held, and a thread may be asleep on it.
const CONTENDED: u32 = 2;
const SPINS: usize = 100;

/// A mutex on a futex.
#[derive(Default)]
pub struct FastLock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the one guard reaches the value.
unsafe impl<T: Send> Sync for FastLock<T> {}

// Data under it must be whole wherever its holder can panic. On the data path, the only code of a caller's that
// runs under it is the destructor of registered memory, whose panic at worst leaves work in the ledger.
impl<T> UnwindSafe for FastLock<T> {}
impl<T> RefUnwindSafe for FastLock<T> {}

/// Unlocks when it is dropped.
#[must_use]
pub struct Guard<'a, T> {
    lock: &'a FastLock<T>,
    lends: PhantomData<&'a mut T>,
}

impl<T> FastLock<T> {
    /// A lock that is free.
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    /// Waits until it is free, and takes it.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if !try_take(&self.state) {
            wait_and_take(&self.state);
        }
        Guard { lock: self, lends: PhantomData }
    }

    pub(super) fn is_held(&self) -> bool {
        self.state.load(Ordering::Relaxed) != FREE
    }
}

#[inline]
fn try_take(state: &AtomicU32) -> bool {
    state.compare_exchange(FREE, HELD, Ordering::Acquire, Ordering::Relaxed).is_ok()
}

#[cold]
fn wait_and_take(state: &AtomicU32) {
    for _ in 0..SPINS {
        if state.load(Ordering::Relaxed) == FREE && try_take(state) {
            return;
        }
        hint::spin_loop();
    }
    while state.swap(CONTENDED, Ordering::Acquire) != FREE {
        futex(state, libc::FUTEX_WAIT, CONTENDED);
    }
}

#[cold]
fn futex(state: &AtomicU32, operation: i32, value: u32) {
    let (operation, no_timeout) = (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<libc::timespec>());
    // SAFETY: the word is alive. A wait that ends early, for whatever reason, is repeated by its caller.
    unsafe { libc::syscall(libc::SYS_futex, state.as_ptr(), operation, value, no_timeout) };
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.lock.state.swap(FREE, Ordering::Release) == CONTENDED {
            futex(&self.lock.state, libc::FUTEX_WAKE, 1);
        }
    }
}

impl<T> fmt::Debug for Guard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for FastLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FastLock").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_update_is_lost_and_every_sleeper_wakes() {
        let counter = FastLock::new(0);
        let count = || {
            for round in 0..2000 {
                let mut guard = counter.lock();
                let seen = *guard;
                if round % 16 == 0 {
                    thread::yield_now();
                }
                *guard = seen + 1;
            }
        };
        thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(count))));
        assert_eq!(*counter.lock(), 8000);
    }
}
