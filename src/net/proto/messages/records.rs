//! A queue of short messages in one run of bytes, each behind its length. A packed frame has the same form.

use super::frame::violation;
use crate::Result;
use crate::net::proto::unsent::Unsent;

/// The bytes of a length.
pub const HEADER: usize = size_of::<u16>();
pub const LONGEST_RECORD: usize = 8192;
/// In place of a length, it stands for a message that is kept elsewhere.
const ELSEWHERE: u16 = u16::MAX;

/// Enough that short messages seldom find the end of it.
const LEAST_CAPACITY: usize = 1024;

#[derive(Debug, Default)]
pub struct Records {
    bytes: Vec<u8>,
    /// Of the first record.
    start: usize,
}

/// How many records a peer's frame has. None may be longer than `longest`.
#[inline]
pub fn count_records(mut frame: &[u8], longest: usize) -> Result<usize> {
    let mut count = 0;
    while !frame.is_empty() {
        let record =
            frame.split_first_chunk().map(|(&header, rest)| (usize::from(u16::from_be_bytes(header)), rest));
        let rest = record.filter(|&(len, _)| len <= longest).and_then(|(len, rest)| rest.get(len..));
        frame =
            rest.ok_or_else(|| violation(format_args!("packed a message that is cut off or too long")))?;
        count += 1;
    }
    Ok(count)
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

    /// Adds a message of at most [`LONGEST_RECORD`] bytes.
    #[inline(always)]
    pub fn push(&mut self, mut message: Unsent<'_>) {
        self.make_room(HEADER + message.len());
        self.bytes.extend_from_slice(&(message.len() as u16).to_be_bytes());
        message.append_to(&mut self.bytes);
    }

    pub fn push_placeholder(&mut self) {
        self.extend(&ELSEWHERE.to_be_bytes());
    }

    /// Adds whole records.
    pub fn extend(&mut self, records: &[u8]) {
        self.make_room(records.len());
        self.bytes.extend_from_slice(records);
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

    /// The first message, which is `None` for a placeholder.
    #[inline]
    pub fn pop(&mut self) -> Option<Option<&[u8]>> {
        let (&header, rest) = self.bytes[self.start..].split_first_chunk()?;
        let len = Some(u16::from_be_bytes(header)).filter(|&len| len != ELSEWHERE).map(usize::from);
        self.start += HEADER + len.unwrap_or(0);
        Some(len.map(|len| &rest[..len]))
    }

    /// As many of the first records as fit `room` bytes.
    pub fn pop_many(&mut self, room: usize) -> &[u8] {
        let (rest, mut len) = (&self.bytes[self.start..], 0);
        if rest.len() <= room {
            len = rest.len();
        }
        while let Some(&header) = rest[len..].first_chunk()
            && let end = len + HEADER + usize::from(u16::from_be_bytes(header))
            && end <= room
        {
            len = end;
        }
        self.start += len;
        &rest[..len]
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
