//! The locks of the connection manager.

use std::sync::{MutexGuard, PoisonError};

/// A mutex that ignores poisoning: no user code runs under one, so no panic leaves its data torn.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
