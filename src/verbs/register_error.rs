//! The error that hands memory back.

use std::{fmt, io};

use crate::{Error, ErrorKind};

/// Memory that could not be registered, and why. `?` converts it to an [`Error`].
pub struct RegisterError<M> {
    error: Error,
    memory: M,
}

impl<M> RegisterError<M> {
    pub(super) fn new(error: Error, memory: M) -> Self {
        Self { error, memory }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error, and the memory as it was given.
    pub fn into_parts(self) -> (Error, M) {
        (self.error, self.memory)
    }
}

impl<M> fmt::Display for RegisterError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<M> fmt::Debug for RegisterError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<M> std::error::Error for RegisterError<M> {}

impl<M> From<RegisterError<M>> for Error {
    fn from(failed: RegisterError<M>) -> Self {
        failed.error
    }
}

impl<M> From<RegisterError<M>> for io::Error {
    fn from(failed: RegisterError<M>) -> Self {
        failed.error.into()
    }
}
