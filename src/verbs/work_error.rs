//! The error that hands a buffer back.

use std::{fmt, io};

use super::local::Returned;
use super::{Batch, Buffer};
use crate::{Error, ErrorKind};

/// Work that was refused or has failed, with its [`Buffer`]. `?` converts it to an [`Error`].
pub struct WorkError {
    error: Error,
    returned: Returned,
    /// The work is in the queue all the same, and may yet complete.
    pub(crate) is_queued: bool,
}

impl WorkError {
    #[cold]
    pub(super) fn new(error: Error, returned: Returned) -> Self {
        Self { error, returned, is_queued: false }
    }

    pub(super) fn of_queued_work(error: Error) -> Self {
        Self { error, returned: Returned::Nothing, is_queued: true }
    }

    pub(crate) fn from_parts(error: Error, buffer: Option<Buffer>) -> Self {
        Self::new(error, buffer.map_or(Returned::Nothing, Returned::Buffer))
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
        (self.error, self.returned.into_buffer())
    }

    /// Takes all the buffers of the work, in order, as of a [list](super::Local::list).
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        std::mem::take(&mut self.returned).into_buffers()
    }

    /// Takes the batch that was refused, which can be posted again.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.returned.take_batch()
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
