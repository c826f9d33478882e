//! The error that hands a buffer back.

use std::{fmt, io};

use super::Buffer;
use super::work::Memory;
use crate::{Error, ErrorKind};

/// Work that was refused or has failed, with its [`Buffer`]. `?` converts it to an [`Error`].
pub struct WorkError {
    error: Error,
    buffer: Option<Buffer>,
    /// The work is in the queue all the same, and may yet complete.
    pub(crate) is_queued: bool,
}

impl WorkError {
    #[cold]
    pub(super) fn new(error: Error, memory: Memory<'_>) -> Self {
        Self::from_parts(error, memory.into_buffer())
    }

    pub(super) fn of_queued_work(error: Error) -> Self {
        Self { error, buffer: None, is_queued: true }
    }

    pub(crate) fn from_parts(error: Error, buffer: Option<Buffer>) -> Self {
        Self { error, buffer, is_queued: false }
    }

    /// Why the work failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The error, and the buffer if the work had one.
    ///
    /// There is one exception: a soft device that is gone or not connected may queue work and then
    /// fail to start it. That buffer stays with the queue pair, like any that is posted.
    pub fn into_parts(self) -> (Error, Option<Buffer>) {
        (self.error, self.buffer)
    }
}

impl fmt::Display for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl fmt::Debug for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl std::error::Error for WorkError {}

impl From<WorkError> for Error {
    fn from(failed: WorkError) -> Self {
        failed.error
    }
}

impl From<WorkError> for io::Error {
    fn from(failed: WorkError) -> Self {
        failed.error.into()
    }
}
