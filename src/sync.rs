//! The locks of the connection manager.

use std::cell::Cell;
use std::sync::{MutexGuard, PoisonError, TryLockError};

/// Runs before a lock is taken. Its argument tells whether that lock is held at present.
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

/// A mutex that ignores poisoning: no user code runs under one, so no panic leaves its data torn.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        if cfg!(debug_assertions)
            && let Some(hook) = LOCK_HOOK.get()
        {
            hook(&|| matches!(self.0.try_lock(), Err(TryLockError::WouldBlock)));
        }
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
