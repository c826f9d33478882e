//! The halves of a stream, for threads.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;

use super::Stream;

/// The half of a [`Stream`] that reads.
#[derive(Debug)]
pub struct ReadHalf(pub(super) Stream);

impl ReadHalf {
    /// The whole stream, for its addresses and settings.
    pub fn stream(&self) -> &Stream {
        &self.0
    }
}

impl Read for ReadHalf {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(into)
    }
}

/// The half of a [`Stream`] that writes. Dropping it shuts that direction down.
#[derive(Debug)]
pub struct WriteHalf(pub(super) Stream);

impl WriteHalf {
    /// The whole stream, for its addresses and settings.
    pub fn stream(&self) -> &Stream {
        &self.0
    }
}

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
