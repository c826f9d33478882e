//! The cursors of the ring of sends and writes.

use std::collections::VecDeque;
use std::mem;

use super::memory::{ALIGNMENT, Extra, Span};
use crate::verbs::{QueuePair, sys};

/// More would save next to nothing, and hide for longer that the device has caught up.
const LONGEST_SILENCE: u32 = 16;

/// Running totals of places in the queue, and of bytes in the ring. Both include what was skipped.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub posts: u64,
    pub bytes: u64,
}

pub(super) struct SendRing {
    pub slots: u32,
    /// The most posts from one completion to the next.
    pub interval: u32,
    pub posted: Cursor,
    pub signalled: Cursor,
    pub completed: Cursor,
    /// Each post whose completion is to come, with its tag.
    pub awaited: VecDeque<(Cursor, u64)>,

    /// The bytes in use now: its own, or else `extra`'s. `origin` is `posted.bytes` as of the change.
    pub span: Span,
    pub origin: u64,
    pub offset: usize,
    /// The most of them that were in use at once.
    pub peak: usize,
    pub own: Span,
    pub extra: Option<Extra>,
    /// What it has left, with the `completed.bytes` from which that is free. `None` is its own.
    pub retired: Vec<(u64, Option<Extra>)>,

    /// Where an inline post is put together.
    pub scratch: Box<[u8]>,
    /// Posts that the device has yet to be given.
    pub chain: Vec<(sys::ibv_send_wr, sys::ibv_sge)>,
}

impl SendRing {
    pub fn new(qp: &QueuePair, slots: u32, own: Span) -> Self {
        Self {
            slots,
            interval: (slots / 2).clamp(1, LONGEST_SILENCE),
            posted: Cursor::default(),
            signalled: Cursor::default(),
            completed: Cursor::default(),
            awaited: VecDeque::new(),
            span: own,
            origin: 0,
            offset: 0,
            peak: 0,
            own,
            extra: None,
            retired: Vec::new(),
            scratch: vec![0; qp.max_inline()].into(),
            chain: Vec::new(),
        }
    }

    #[inline]
    pub fn complete(&mut self) -> Option<u64> {
        let tag;
        (self.completed, tag) = self.awaited.pop_front()?;
        if self.completed.bytes == self.posted.bytes {
            self.offset = 0;
        }
        if !self.retired.is_empty() {
            self.retired.retain(|&(end, _)| end > self.completed.bytes);
        }
        Some(tag)
    }

    #[inline]
    pub fn used(&self) -> usize {
        (self.posted.bytes - self.completed.bytes.max(self.origin)) as usize
    }

    /// The free bytes from the offset on, and those at the start.
    #[inline]
    pub fn gaps(&self) -> (usize, usize) {
        let free = self.span.len - self.used();
        let ahead = free.min(self.span.len - self.offset);
        (ahead, free - ahead)
    }

    /// Takes `len` adjacent bytes, and gives their offset.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<usize> {
        let (len, (ahead, at_start)) = (len.next_multiple_of(ALIGNMENT), self.gaps());
        let (start, skipped) =
            if len <= ahead { (self.offset, 0) } else { (len <= at_start).then_some((0, ahead))? };
        self.offset = start + len;
        self.posted.bytes += (skipped + len) as u64;
        self.peak = self.peak.max(self.used());
        Some(start)
    }

    /// Whether a quarter of its bytes were posted since it last asked for a completion.
    #[inline]
    pub fn is_long_silent(&self) -> bool {
        (self.posted.bytes - self.signalled.bytes) as usize >= self.span.len / 4
    }

    /// The latest post asks for a completion.
    #[inline(never)]
    pub fn signal(&mut self, tag: u64) {
        self.signalled = self.posted;
        self.awaited.push_back((self.posted, tag));
    }

    pub fn switch(&mut self, extra: Option<Extra>) {
        self.span = extra.as_ref().map_or(self.own, |extra| Span::of(&extra.registration, 0));
        let (left, was_in_use) = (mem::replace(&mut self.extra, extra), self.used() > 0);
        self.retired.extend(was_in_use.then_some((self.posted.bytes, left)));
        (self.origin, self.offset) = (self.posted.bytes, 0);
    }
}
