//! The error that hands a buffer back.

use std::{fmt, io};

use super::Buffer;
use super::held::{Held, Returned};
use crate::{Error, ErrorKind};

/// Work that was refused or has failed, with its [`Buffer`]. `?` converts it to an [`Error`].
pub struct WorkError {
    error: Error,
    pub(super) returned: Returned,
    /// The work is in the queue all the same, and may yet complete.
    pub(crate) is_queued: bool,
}

impl WorkError {
    #[cold]
    pub(super) fn new(error: Error, held: Held) -> Self {
        Self { error, returned: held.give_back(), is_queued: false }
    }

    pub(super) fn of_queued_work(error: Error) -> Self {
        Self { error, returned: Returned::default(), is_queued: true }
    }

    pub(crate) fn from_parts(error: Error, buffer: Option<Buffer>) -> Self {
        Self::new(error, Held { buffer, ..Held::default() })
    }

    pub(crate) fn with_error(self, error: Error) -> Self {
        Self { error, ..self }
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
    /// There is one exception: a device that is gone or not connected may queue work, or part of a batch, and
    /// then fail. That buffer stays with the queue pair, like any that is posted.
    pub fn into_parts(mut self) -> (Error, Option<Buffer>) {
        (self.error, self.returned.take_buffer())
    }

    /// Takes all the buffers of the work, in order, as of a [list](super::Local::list).
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        self.returned.take_buffers()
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
