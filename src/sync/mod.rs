//! Locks that ignore poisoning.
//!
//! Destructors take these locks, also while a panic unwinds, and a second panic there would abort the
//! process. In return, data under one must be whole wherever its holder can panic.

mod fast_lock;

use std::cell::Cell;
use std::sync::{MutexGuard, PoisonError};

pub use self::fast_lock::{FastLock, Guard};

/// Takes a plain mutex, out of the model checker's sight.
#[inline]
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs before one of the library's locks is taken. Its argument tells whether that lock is held.
pub type LockHook = fn(is_held: &dyn Fn() -> bool);

thread_local! {
    static LOCK_HOOK: Cell<Option<LockHook>> = const { Cell::new(None) };
}

/// Lets a model checker switch tasks at each lock that this thread takes, and so test the very build
/// that the other tests use. Returns `false` without debug assertions, where no hook is ever called.
pub fn set_lock_hook(hook: Option<LockHook>) -> bool {
    LOCK_HOOK.set(hook);
    cfg!(debug_assertions)
}

/// A mutex at which the model checker may switch tasks.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(FastLock<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(FastLock::new(value))
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        if cfg!(debug_assertions)
            && let Some(hook) = LOCK_HOOK.get()
        {
            hook(&|| self.0.is_held());
        }
        self.0.lock()
    }
}
