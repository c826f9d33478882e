//! A queue of short messages in one run of bytes, each behind its length. Packed frames carry pieces of it.

use super::frame::violation;
use crate::Result;
use crate::net::proto::unsent::Unsent;

/// The bytes of a length.
pub const HEADER: usize = size_of::<u16>();
pub const LONGEST_RECORD: usize = 8192;
/// The most bytes of short messages that wait to be sent, with their lengths.
pub const MOST_QUEUED: usize = 64 << 10;
/// In place of a length, it stands for a message that is kept elsewhere.
const ELSEWHERE: u16 = u16::MAX;

/// Enough that short messages seldom find the end of it.
const LEAST_CAPACITY: usize = 1024;

#[derive(Debug, Default)]
pub struct Records {
    bytes: Vec<u8>,
    /// Of the first byte that has not been taken.
    start: usize,
    /// How many of the last bytes are the start of a record whose rest has yet to arrive.
    unfinished: usize,
}

/// A piece of the peer's queue, which may begin and end anywhere in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed<'a> {
    pub bytes: &'a [u8],
    /// Whether the queue ends with it, and so must a record.
    pub(super) is_last: bool,
    /// No record may be longer.
    pub(super) longest: usize,
}

impl Records {
    /// In bytes, with the lengths.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.bytes.len()
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Adds a message of at most [`LONGEST_RECORD`] bytes.
    #[inline(always)]
    pub fn push(&mut self, mut message: Unsent<'_>) {
        self.make_room(HEADER + message.len());
        self.bytes.extend_from_slice(&(message.len() as u16).to_be_bytes());
        message.append_to(&mut self.bytes);
    }

    pub fn push_placeholder(&mut self) {
        self.make_room(HEADER);
        self.bytes.extend_from_slice(&ELSEWHERE.to_be_bytes());
    }

    /// Gives how many messages this completes, and their bytes. After an error, nothing more may be added.
    pub fn extend(&mut self, Packed { bytes, is_last, longest }: Packed<'_>) -> Result<(usize, usize)> {
        self.make_room(bytes.len());
        self.bytes.extend_from_slice(bytes);
        let unchecked = self.unfinished + bytes.len();
        let (mut rest, mut count) = (&self.bytes[self.bytes.len() - unchecked..], 0);
        while let Some((&header, after)) = rest.split_first_chunk() {
            let len = usize::from(u16::from_be_bytes(header));
            if len > longest {
                return Err(violation(format_args!("packed a message that is too long")));
            }
            let Some(next) = after.get(len..) else { break };
            (rest, count) = (next, count + 1);
        }
        self.unfinished = rest.len();
        if is_last && self.unfinished > 0 {
            return Err(violation(format_args!("packed a message that is cut off")));
        }
        Ok((count, unchecked - self.unfinished - count * HEADER))
    }

    #[inline]
    fn make_room(&mut self, len: usize) {
        if self.bytes.capacity() - self.bytes.len() < len {
            self.compact(len);
        }
    }

    /// Each byte is moved at most once for each that has left.
    #[cold]
    fn compact(&mut self, len: usize) {
        if self.start >= self.len() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        self.bytes.reserve(len.max(LEAST_CAPACITY));
    }

    /// The first message, which must be whole. It is `None` for a placeholder.
    #[inline]
    pub fn pop(&mut self) -> Option<Option<&[u8]>> {
        let (&header, rest) = self.bytes[self.start..].split_first_chunk()?;
        let len = Some(u16::from_be_bytes(header)).filter(|&len| len != ELSEWHERE).map(usize::from);
        self.start += HEADER + len.unwrap_or(0);
        Some(len.map(|len| &rest[..len]))
    }

    /// Up to `room` of the first bytes, wherever that ends.
    pub fn pop_bytes(&mut self, room: usize) -> &[u8] {
        let (start, len) = (self.start, self.len().min(room));
        self.start += len;
        &self.bytes[start..self.start]
    }

    /// Whether it holds memory that only a burst has needed.
    pub fn has_surplus(&self) -> bool {
        self.is_empty() && self.bytes.capacity() > 2 * LONGEST_RECORD
    }

    pub fn trim(&mut self) {
        if self.has_surplus() {
            *self = Self::default();
        }
    }
}
