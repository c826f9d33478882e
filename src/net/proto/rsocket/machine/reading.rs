//! The calls that read.

use std::io::IoSliceMut;

use super::{Ended, MOST_COPIED, Machine};
use crate::Result;
use crate::net::proto::rsocket::io::Io;

impl Machine {
    /// Reads what has arrived. `Some(0)` is the end of the stream, or an empty buffer.
    ///
    /// A stream that broke before its end gives the bytes that did arrive, and then the error.
    #[inline]
    pub fn read(&mut self, io: &mut impl Io, into: &mut [u8]) -> Result<Option<usize>> {
        if self.available() == 0 {
            return self.nothing_to_read(into.is_empty());
        }
        let most = into.len().min(MOST_COPIED);
        let len = self.inbound.read(io, &mut into[..most]);
        self.advance(io);
        Ok(Some(len))
    }

    /// The usual case of [`Self::read`]: bytes are there, and taking them frees nothing that the peer must be told of.
    #[inline]
    pub fn read_at_once(&mut self, io: &impl Io, into: &mut [u8]) -> Option<usize> {
        let len = into.len().min(self.available());
        (len > 0 && len <= MOST_COPIED).then(|| self.inbound.read_within_half(io, &mut into[..len]))?
    }

    /// Like [`Self::read`], filling one buffer after another.
    pub fn read_vectored(&mut self, io: &mut impl Io, into: &mut [IoSliceMut<'_>]) -> Result<Option<usize>> {
        if self.available() == 0 {
            return self.nothing_to_read(into.iter().all(|slice| slice.is_empty()));
        }
        let mut len = 0;
        for slice in into {
            let most = slice.len().min(MOST_COPIED - len);
            len += self.inbound.read(io, &mut slice[..most]);
        }
        self.advance(io);
        Ok(Some(len))
    }

    /// Like [`Self::read`], leaving the bytes where they are.
    pub fn peek(&self, io: &impl Io, into: &mut [u8]) -> Result<Option<usize>> {
        if self.available() == 0 {
            return self.nothing_to_read(into.is_empty());
        }
        Ok(Some(self.inbound.peek(io, into)))
    }

    #[inline]
    fn nothing_to_read(&self, wants_nothing: bool) -> Result<Option<usize>> {
        let at_end = !self.reading || self.peer_ended != Ended::Nothing;
        match &self.failure {
            Some(error) if !at_end || self.peer_broke_a_rule() => Err(error.clone()),
            _ => Ok((at_end || wants_nothing).then_some(0)),
        }
    }

    /// How many bytes wait to be read.
    #[inline]
    pub fn available(&self) -> usize {
        self.inbound.available()
    }
}
