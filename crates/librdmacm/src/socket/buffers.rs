//! The program's buffers, and how far a call has got through them.

use std::ffi::c_void;
use std::io::{IoSlice, IoSliceMut};
use std::slice;

use libc::iovec;
use ucma::internal::stream::Socket;

use super::BAD_POINTER;
use crate::entry::{INVALID, Result};

/// How many buffers one write gathers.
const BATCH: usize = 16;

/// Each way of moving bytes tells whether the call is complete. If not, it would block.
pub struct Buffers<'a> {
    /// The first is not used up.
    rest: &'a [iovec],
    used_of_first: usize,
    done: usize,
}

pub fn vector(base: *const c_void, length: usize) -> iovec {
    iovec { iov_base: base.cast_mut(), iov_len: length }
}

impl<'a> Buffers<'a> {
    /// # Safety
    /// `vectors` is null or leads to `count` entries. Each of those has a null base or describes memory that
    /// can be read, and written if it is to receive. All that lasts for `'a`.
    pub unsafe fn new(vectors: *const iovec, count: impl TryInto<usize>) -> Result<Self> {
        let rest = match count.try_into().ok().filter(|&count| count <= libc::UIO_MAXIOV as usize) {
            None => return Err(INVALID),
            Some(0) => &[],
            Some(_) if vectors.is_null() => return Err(BAD_POINTER),
            // SAFETY: the caller's promise.
            Some(count) => unsafe { slice::from_raw_parts(vectors, count) },
        };
        rest.iter()
            .try_fold(0isize, |sum, vector| sum.checked_add_unsigned(vector.iov_len))
            .ok_or(INVALID)?;
        if rest.iter().any(|vector| vector.iov_base.is_null() && vector.iov_len > 0) {
            return Err(BAD_POINTER);
        }
        let mut buffers = Self { rest, used_of_first: 0, done: 0 };
        buffers.advance(0);
        Ok(buffers)
    }

    /// How many bytes have been moved.
    pub fn done(&self) -> usize {
        self.done
    }

    fn advance(&mut self, length: usize) {
        self.done += length;
        self.used_of_first += length;
        while let [first, rest @ ..] = self.rest
            && first.iov_len <= self.used_of_first
        {
            (self.rest, self.used_of_first) = (rest, self.used_of_first - first.iov_len);
        }
    }

    /// The start and length of each piece that is left. None is empty.
    fn pieces(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        let used = std::iter::once(self.used_of_first).chain(std::iter::repeat(0));
        let piece = |(vector, used): (&iovec, usize)| {
            (vector.iov_base.cast::<u8>().wrapping_add(used), vector.iov_len - used)
        };
        self.rest.iter().zip(used).map(piece).filter(|&(_, length)| length > 0)
    }

    fn sources(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the promise to `new`.
        self.pieces().map(|(start, length)| unsafe { slice::from_raw_parts(start, length) })
    }

    /// One at a time, because a program's buffers may overlap.
    fn next_target(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the promise to `new`.
        self.pieces().next().map(|(start, length)| unsafe { slice::from_raw_parts_mut(start, length) })
    }

    pub fn read(&mut self, stream: &Socket, wants_all: bool) -> Result<bool> {
        while let Some(target) = self.next_target() {
            let room = target.len();
            match or_end(stream, stream.try_read(&mut [IoSliceMut::new(target)]))? {
                None => return Ok(self.done > 0 && !wants_all),
                Some(length) => {
                    self.advance(length);
                    if length == 0 || (length < room && !wants_all) {
                        break;
                    }
                }
            }
        }
        Ok(true)
    }

    pub fn peek(&mut self, stream: &Socket) -> Result<bool> {
        let room: usize = self.pieces().map(|(_, length)| length).sum();
        // Bytes can arrive at any moment, so they are counted only once some are there, or none will come.
        if room > 0 && !stream.readiness()?.readable {
            return Ok(false);
        }
        let mut bytes = vec![0; room.min(stream.available()?.max(1))];
        let Some(length) = or_end(stream, stream.try_peek(&mut bytes))? else { return Ok(false) };
        let mut rest = &bytes[..length];
        while let Some(target) = self.next_target().filter(|_| !rest.is_empty()) {
            let part;
            (part, rest) = rest.split_at(target.len().min(rest.len()));
            target[..part.len()].copy_from_slice(part);
            self.advance(part.len());
        }
        Ok(true)
    }

    pub fn write(&mut self, stream: &Socket) -> Result<bool> {
        loop {
            let mut batch = [IoSlice::new(&[]); BATCH];
            let filled = batch.iter_mut().zip(self.sources());
            let count = filled.map(|(slot, source)| *slot = IoSlice::new(source)).count();
            let Some(length) = stream.try_write(&batch[..count])? else { return Ok(false) };
            self.advance(length);
            if self.rest.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Writes to what the peer has mapped from `offset` on. It fails with `EINVAL` where the mappings end.
    pub fn write_mapped(&mut self, stream: &Socket, offset: u64) -> Result<bool> {
        loop {
            let Some(source) = self.sources().next() else { return Ok(true) };
            let offset = offset.checked_add(self.done as u64).ok_or(INVALID)?;
            let Some(length) = stream.try_write_mapped(source, offset)? else { return Ok(false) };
            self.advance(length);
        }
    }
}

/// A peer that exits without closing ends the stream, as it does with TCP and with rdma-core.
fn or_end(stream: &Socket, read: ucma::Result<Option<usize>>) -> Result<Option<usize>> {
    match read {
        Err(_) if stream.is_disconnected() => Ok(Some(0)),
        read => Ok(read?),
    }
}
