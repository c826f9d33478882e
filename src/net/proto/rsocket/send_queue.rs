//! Room in the send queue and the send ring, and the posts that use it.
//!
//! A token is a snapshot of both running totals. Sends complete in order, so one completion frees
//! everything up to it, and most posts need none.

use std::io::IoSlice;
use std::ops::Range;

use super::io::{Io, Region, Remote, Source, Transport, Verb, Work};
use super::plan::Plan;
use super::wire::Word;
use crate::Result;

/// Larger writes are cut, so that the device sends one piece while we copy the next.
const MAX_CHUNK: usize = 64 << 10;
/// With less room in the ring than this, waiting beats posting crumbs.
const LOW_WATER: usize = 2048;
/// Work requests that data leaves free: enough for two offers, a shutdown and a disconnect.
const CONTROL_RESERVE: u16 = 6;

/// Running totals, which wrap.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    requests: u16,
    ring_bytes: u32,
}

impl Totals {
    fn token(self) -> u64 {
        u64::from(self.requests) << 32 | u64::from(self.ring_bytes)
    }

    fn of_token(token: u64) -> Self {
        Self { requests: (token >> 32) as u16, ring_bytes: token as u32 }
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.wrapping_sub(earlier.requests),
            ring_bytes: self.ring_bytes.wrapping_sub(earlier.ring_bytes),
        }
    }
}

/// The part of a caller's slices that has not been sent yet.
pub(super) struct Unsent<'a> {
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

    /// The next bytes that lie together.
    #[inline]
    fn front(&mut self) -> &'a [u8] {
        while let ([], [next, later @ ..]) = (self.current, self.later) {
            (self.current, self.later) = (next, later);
        }
        self.current
    }

    #[inline]
    fn take(&mut self, most: usize) -> &'a [u8] {
        let front = self.front();
        let (taken, rest) = front.split_at(most.min(front.len()));
        self.current = rest;
        self.len -= taken.len();
        taken
    }
}

#[derive(Debug)]
pub(super) struct SendQueue {
    plan: Plan,
    /// A valid place at the peer, for writes of no bytes.
    anchor: Remote,
    posted: Totals,
    signaled: Totals,
    completed: Totals,
    ring_head: usize,
    /// There is a slot for each place in the queue, so a message has left before its slot comes round again.
    next_staging_slot: u32,
    /// The number of the request that ends the stream, until it completes.
    awaited: Option<u16>,
}

impl SendQueue {
    pub fn new(plan: Plan, anchor: Remote) -> Self {
        let zero = Totals::default();
        Self {
            plan,
            anchor,
            posted: zero,
            signaled: zero,
            completed: zero,
            ring_head: 0,
            next_staging_slot: 0,
            awaited: None,
        }
    }

    #[inline]
    pub fn complete(&mut self, token: u64) {
        self.completed = Totals::of_token(token);
        self.awaited.take_if(|awaited| *awaited == self.completed.requests);
    }

    pub fn awaits_end(&self) -> bool {
        self.awaited.is_some()
    }

    #[inline]
    fn has_room(&self, reserve: u16) -> bool {
        let needed = if self.plan.transport == Transport::Send { 2 } else { 1 };
        u32::from(self.posted.since(self.completed).requests) + needed + u32::from(reserve)
            <= self.plan.send_depth()
    }

    pub fn has_room_for_control(&self) -> bool {
        self.has_room(0)
    }

    #[inline]
    pub fn has_room_for_data(&self) -> bool {
        self.has_room(CONTROL_RESERVE) && self.ring_free() >= LOW_WATER
    }

    fn ring_len(&self) -> usize {
        self.plan.settings.send_buffer as usize
    }

    #[inline]
    fn ring_free(&self) -> usize {
        self.ring_len().saturating_sub(self.posted.since(self.completed).ring_bytes as usize)
    }

    /// The least that [`Self::stage`] takes of a long write.
    #[cfg(any(test, fuzzing))]
    pub fn sure_chunk(&self) -> usize {
        (self.ring_free() / 2).min(MAX_CHUNK)
    }

    /// Takes `wanted` adjacent bytes of the ring, or as many as it can: at least half of what is free.
    fn reserve(&mut self, wanted: usize) -> Range<usize> {
        let free = self.ring_free();
        let at_head = free.min(self.ring_len() - self.ring_head);
        let at_front = free - at_head;
        let gap = gap_before(self.ring_head, wanted).min(at_head);
        // Skipping the end of the ring saves the second post that wrapping around it would cost.
        let (start, len, skipped) = if at_head < gap + wanted && at_head < at_front {
            (0, wanted.min(at_front), at_head)
        } else {
            (self.ring_head + gap, wanted.min(at_head - gap), gap)
        };
        self.ring_head = start + len;
        self.posted.ring_bytes = self.posted.ring_bytes.wrapping_add((skipped + len) as u32);
        start..start + len
    }

    /// Readies up to `most` bytes for one write, and says how many. There must be room for data.
    #[inline(always)]
    pub fn stage<'a>(
        &mut self,
        io: &mut impl Io,
        bytes: &mut Unsent<'a>,
        most: usize,
    ) -> (Source<'a>, usize) {
        let wanted = bytes.len().min(most).min(MAX_CHUNK);
        if wanted <= self.plan.inline() as usize && wanted <= bytes.front().len() {
            return (Source::Inline(bytes.take(wanted)), wanted);
        }
        let range = self.copy_to_ring(io, bytes, wanted);
        (Source::Staged(range.clone()), range.len())
    }

    #[inline]
    fn copy_to_ring(&mut self, io: &mut impl Io, bytes: &mut Unsent<'_>, wanted: usize) -> Range<usize> {
        let range = self.reserve(wanted);
        let mut offset = range.start;
        while offset < range.end {
            let piece = bytes.take(range.end - offset);
            io.store(Region::Send, offset, piece);
            offset += piece.len();
        }
        range
    }

    /// Posts a write that the peer's software does not notice.
    pub fn write(&mut self, io: &mut impl Io, source: Source<'_>, to: Remote) -> Result<()> {
        io.post(&[self.work(Verb::Write { source, to, immediate: None })])
    }

    /// Posts a message on its own.
    pub fn tell(&mut self, io: &mut impl Io, message: Word) -> Result<()> {
        self.write_and_tell(io, Source::Empty, self.anchor, message)
    }

    /// Posts a shutdown or a disconnect. [`Self::awaits_end`] holds until it has completed.
    pub fn tell_end(&mut self, io: &mut impl Io, message: Word) -> Result<()> {
        self.awaited = Some(self.posted.requests.wrapping_add(1));
        self.tell(io, message)
    }

    /// Posts a write, and a message that arrives after it.
    #[inline(always)]
    pub fn write_and_tell(
        &mut self,
        io: &mut impl Io,
        source: Source<'_>,
        to: Remote,
        message: Word,
    ) -> Result<()> {
        let word = message.encode();
        if self.plan.transport == Transport::Immediate {
            return io.post(&[self.work(Verb::Write { source, to, immediate: Some(word) })]);
        }
        self.write_and_send(io, source, to, word)
    }

    fn write_and_send(&mut self, io: &mut impl Io, source: Source<'_>, to: Remote, word: u32) -> Result<()> {
        let bytes = self.plan.order.arrange(word.to_be_bytes());
        let send = Verb::Send(self.stage_message(io, &bytes));
        if source == Source::Empty {
            return io.post(&[self.work(send)]);
        }
        let write = self.work(Verb::Write { source, to, immediate: None });
        io.post(&[write, self.work(send)])
    }

    fn stage_message<'a>(&mut self, io: &mut impl Io, bytes: &'a [u8]) -> Source<'a> {
        if !self.plan.stages_messages() {
            return Source::Inline(bytes);
        }
        let slot = self.plan.staging_slot(self.next_staging_slot);
        self.next_staging_slot = (self.next_staging_slot + 1) % self.plan.send_depth();
        io.store(Region::Send, slot.start, bytes);
        Source::Staged(slot)
    }

    /// Asks for a completion every quarter of the queue or ring, so one is due whenever either is full.
    #[inline]
    fn work<'a>(&mut self, operation: Verb<'a>) -> Work<'a> {
        self.posted.requests = self.posted.requests.wrapping_add(1);
        let silent = self.posted.since(self.signaled);
        let signaled = self.awaited == Some(self.posted.requests)
            || u32::from(silent.requests) >= self.plan.send_depth() / 4
            || silent.ring_bytes as usize >= self.ring_len() / 4;
        if signaled {
            self.signaled = self.posted;
        }
        Work { token: self.posted.token(), signaled, operation }
    }
}

/// The bytes to skip at `offset` so that a short write lies within one page. Before Linux commit
/// aac27aa8c5cf, Soft-iWARP garbles one that does not.
fn gap_before(offset: usize, len: usize) -> usize {
    const LONGEST_GARBLED: usize = 32;
    const SMALLEST_PAGE: usize = 4096;
    let to_boundary = offset.next_multiple_of(SMALLEST_PAGE) - offset;
    if len <= LONGEST_GARBLED && to_boundary < len { to_boundary } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::super::plan::Settings;
    use super::*;

    #[test]
    fn a_short_write_is_whole_and_within_a_page() {
        for send_buffer in [8192, 8192 + 5, 8192 + 40] {
            let plan =
                Plan::new(Settings { send_buffer, ..Settings::default() }, Transport::Send, 1024).unwrap();
            let mut queue = SendQueue::new(plan, Remote { address: 0, key: 0 });
            for len in (1..=32).cycle().take(100_000) {
                if !queue.has_room_for_data() {
                    queue.complete(queue.posted.token());
                }
                let range = queue.reserve(len);
                assert_eq!((range.len(), range.start / 4096), (len, (range.end - 1) / 4096));
                assert!(range.end <= queue.ring_len());
            }
        }
    }
}
