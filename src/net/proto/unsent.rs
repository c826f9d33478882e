//! A cursor over the slices that a caller sends.

use std::io::IoSlice;

/// The part of a caller's slices that has not been sent yet.
#[derive(Clone, Copy)]
pub struct Unsent<'a> {
    current: &'a [u8],
    later: &'a [IoSlice<'a>],
    len: usize,
}

impl<'a> Unsent<'a> {
    pub fn new(slices: &'a [IoSlice<'a>]) -> Self {
        let len = slices.iter().fold(0_usize, |sum, slice| sum.saturating_add(slice.len()));
        Self { current: &[], later: slices, len }
    }

    #[inline]
    pub fn of(bytes: &'a [u8]) -> Self {
        Self { current: bytes, later: &[], len: bytes.len() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Hands `sink` the next `len` bytes, in pieces.
    #[inline(always)]
    fn take(&mut self, mut len: usize, mut sink: impl FnMut(&[u8])) {
        self.len -= len;
        while len > self.current.len()
            && let [next, later @ ..] = self.later
        {
            sink(self.current);
            len -= self.current.len();
            (self.current, self.later) = (next, later);
        }
        let (last, rest) = self.current.split_at(len);
        self.current = rest;
        sink(last);
    }

    /// Takes the next `len` bytes, if they lie together.
    #[inline]
    pub fn take_slice(&mut self, len: usize) -> Option<&'a [u8]> {
        self.current.split_off(..len).inspect(|_| self.len -= len)
    }

    /// Moves the next bytes to all of `into`.
    #[inline]
    pub fn fill(&mut self, into: &mut [u8]) {
        let mut start = 0;
        self.take(
            into.len(),
            #[inline(always)]
            |piece| {
                into[start..start + piece.len()].copy_from_slice(piece);
                start += piece.len();
            },
        );
    }

    /// Moves all the rest to the end of `into`.
    #[inline]
    pub fn append_to(&mut self, into: &mut Vec<u8>) {
        self.take(self.len, |piece| into.extend_from_slice(piece));
    }
}
