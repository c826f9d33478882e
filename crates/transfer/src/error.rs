//! Errors that give something back.

use std::{fmt, io};

use ucma::{Error, ErrorKind};

/// An error, with the blocks or the memory that the failed call had taken. `?` drops those.
pub struct ErrorWith<T> {
    pub(crate) error: Error,
    pub(crate) value: T,
}

impl<T> ErrorWith<T> {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error, and what is yours again.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.value)
    }
}

impl<T> fmt::Display for ErrorWith<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for ErrorWith<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for ErrorWith<T> {}

impl<T> From<ErrorWith<T>> for Error {
    fn from(failure: ErrorWith<T>) -> Self {
        failure.error
    }
}

impl<T> From<ErrorWith<T>> for io::Error {
    fn from(failure: ErrorWith<T>) -> Self {
        failure.error.into()
    }
}

/// For calls that fail only when the process or the host has run out of something.
pub fn exhausted(operation: &'static str, cause: impl Into<io::Error>) -> Error {
    Error::new(ErrorKind::ResourceExhausted, operation, cause.into().to_string())
}
