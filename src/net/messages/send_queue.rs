//! What is on the send queue, in the order that it was posted. A piece of work's number is its token.

use std::collections::VecDeque;

use crate::Error;
use crate::cm::Transport;
use crate::verbs::{Batch, Buffer, Opcode, QueuePair, Work, WorkError};

/// The places beyond the caller's depth, for a frame of the protocol's own.
pub const CONTROL_SLOTS: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A copy of the caller's bytes, which nobody waits for.
    Copy,
    /// A frame that the peer can do without once the connection has ended.
    Control,
    /// A shutdown or a close.
    Goodbye,
    Operation(usize),
}

/// What one piece of work, or one batch, puts on the queue.
#[derive(Clone, Copy)]
pub struct Load {
    pub is_read: bool,
    pub slots: usize,
    pub len: u64,
}

impl Load {
    #[inline]
    pub fn of(qp: &QueuePair, is_read: bool, len: u64) -> Self {
        // A short read is split where it crosses a page.
        let slots = 1 + usize::from(is_read && len <= 32 && qp.device().transport() == Transport::Iwarp);
        Self { is_read, slots, len }
    }
}

struct Entry {
    /// `None` once it has completed. Soft-iWARP completes a write ahead of an earlier read.
    purpose: Option<Purpose>,
    slots: usize,
    len: u64,
}

pub struct SendQueue {
    depth: usize,
    entries: VecDeque<Entry>,
    /// The number of the first entry. All work before it has completed.
    first: u64,
    used_slots: usize,
    /// Of copies and operations.
    pub unfinished_data: usize,
    pub unfinished_copies: usize,
    pub in_flight_bytes: u64,
    /// The number after the latest work that the peer must get, and after the latest such of the caller's.
    pub sent: u64,
    pub data_sent: u64,
    /// Why the connection has to end.
    pub fault: Option<Error>,
    /// Where a frame is put together to be sent inline.
    scratch: Box<[u8]>,
}

impl SendQueue {
    pub fn new(depth: usize, max_inline: usize) -> Self {
        Self {
            depth,
            entries: VecDeque::with_capacity(depth.min(16)),
            first: 0,
            used_slots: 0,
            unfinished_data: 0,
            unfinished_copies: 0,
            in_flight_bytes: 0,
            sent: 0,
            data_sent: 0,
            fault: None,
            scratch: vec![0; max_inline].into(),
        }
    }

    /// Whether the caller may post, and a frame in front of that.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.used_slots < self.depth
    }

    /// The most bytes that go inside a request.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.scratch.len()
    }

    /// How many slots the caller may fill.
    pub fn room(&self) -> usize {
        self.depth.saturating_sub(self.used_slots)
    }

    #[inline]
    pub fn has_room_for_control(&self) -> bool {
        self.used_slots < self.depth + CONTROL_SLOTS as usize
    }

    /// The number of the next work.
    #[inline]
    pub fn next(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    /// How much work has completed, with none unfinished before it.
    pub fn completed(&self) -> u64 {
        self.first
    }

    pub fn has_completed(&self, mark: u64) -> bool {
        self.first >= mark
    }

    #[inline(always)]
    pub fn post(&mut self, qp: &QueuePair, work: Work<'_>, purpose: Purpose) -> Result<(), WorkError> {
        let load = Load::of(qp, work.opcode() == Opcode::Read, work.len() as u64);
        self.record(qp.post(work.signalled().token(self.next())), load, purpose)
    }

    pub fn post_batch(
        &mut self,
        qp: &QueuePair,
        batch: Batch,
        load: Load,
        purpose: Purpose,
    ) -> Result<(), WorkError> {
        self.record(qp.post_batch(self.next(), batch), load, purpose)
    }

    /// Work that is queued may complete, so it counts as posted even if the device failed to start it.
    #[inline(always)]
    fn record(
        &mut self,
        outcome: Result<(), WorkError>,
        load: Load,
        purpose: Purpose,
    ) -> Result<(), WorkError> {
        match outcome {
            Err(failure) if failure.is_queued => self.fault = Some(failure.into()),
            outcome => outcome?,
        }
        let (number, Load { is_read, slots, len }) = (self.next(), load);
        self.entries.push_back(Entry { purpose: Some(purpose), slots, len });
        self.used_slots += slots;
        self.in_flight_bytes += len;

        let is_data = matches!(purpose, Purpose::Copy | Purpose::Operation(_));
        self.unfinished_data += usize::from(is_data);
        self.unfinished_copies += usize::from(purpose == Purpose::Copy);
        if purpose != Purpose::Control && !is_read {
            self.sent = number + 1;
            self.data_sent = if is_data { self.sent } else { self.data_sent };
        }
        Ok(())
    }

    /// Sends `payload` and then `trailer` inside the request.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        qp: &QueuePair,
        [payload, trailer]: [&[u8]; 2],
        purpose: Purpose,
    ) -> Result<(), WorkError> {
        let (len, token) = (payload.len() + trailer.len(), self.next());
        let (front, back) = self.scratch[..len].split_at_mut(payload.len());
        front.copy_from_slice(payload);
        back.copy_from_slice(trailer);
        let outcome = qp.post(Work::send(&self.scratch[..len]).token(token));
        self.record(outcome, Load { is_read: false, slots: 1, len: len as u64 }, purpose)
    }

    /// The same, or behind what `buffer` holds.
    pub fn send(
        &mut self,
        qp: &QueuePair,
        buffer: Option<Buffer>,
        [payload, trailer]: [&[u8]; 2],
        purpose: Purpose,
    ) -> Result<(), WorkError> {
        let Some(mut buffer) = buffer else { return self.send_inline(qp, [payload, trailer], purpose) };
        match buffer.extend_from_slice(payload).and_then(|()| buffer.extend_from_slice(trailer)) {
            Ok(()) => self.post(qp, Work::send(buffer), purpose),
            Err(error) => Err(WorkError::from_parts(error, Some(buffer))),
        }
    }

    #[inline(always)]
    pub fn complete(&mut self, number: u64) -> Option<Purpose> {
        let entry = self.entries.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)?;
        let purpose = entry.purpose.take()?;
        self.used_slots -= entry.slots;
        self.in_flight_bytes -= entry.len;
        self.unfinished_data -= usize::from(matches!(purpose, Purpose::Copy | Purpose::Operation(_)));
        self.unfinished_copies -= usize::from(purpose == Purpose::Copy);
        while self.entries.front().is_some_and(|entry| entry.purpose.is_none()) {
            self.entries.pop_front();
            self.first += 1;
        }
        Some(purpose)
    }

    /// The queue pair has stopped.
    pub fn abort(&mut self) {
        (self.first..self.next()).for_each(|number| _ = self.complete(number));
    }
}
