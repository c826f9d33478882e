//! Room in the send queue, and the posts that carry a message on either transport.

use super::io::{END, Io, Remote, Transport, Verb};
use super::plan::{MESSAGE_SIZE, Plan};
use super::wire::Word;
use crate::Result;
use crate::net::proto::unsent::Unsent;

/// Larger writes are cut, so that the device sends one piece while we copy the next.
const MAX_CHUNK: usize = 64 << 10;
/// With less room in the ring than this, waiting beats posting crumbs.
const LOW_WATER: usize = 1024;
/// Places that data leaves free: enough for two offers, a shutdown and a disconnect.
const CONTROL_RESERVE: u32 = 6;
/// The room that a message takes in the ring, if it cannot go inline.
const MESSAGE_ROOM: usize = 64;
/// Behind this many unfinished posts, a write waits anyway.
const CONGESTION: u32 = 32;

#[derive(Debug)]
pub(super) struct SendQueue {
    plan: Plan,
    /// A valid place at the peer, for writes of no bytes.
    anchor: Remote,
    /// How many posts that end the stream have yet to complete.
    awaited_ends: u8,
}

impl SendQueue {
    pub fn new(plan: Plan, anchor: Remote) -> Self {
        Self { plan, anchor, awaited_ends: 0 }
    }

    pub fn complete(&mut self, tag: u64) {
        self.awaited_ends -= u8::from(tag == END);
    }

    pub fn awaits_end(&self) -> bool {
        self.awaited_ends > 0
    }

    /// The bytes for a write, if there are places for it, for its message, and for `reserve` more.
    #[inline]
    fn room(&self, io: &impl Io, reserve: u32) -> usize {
        let ((in_flight, room), is_sent) = (io.send_queue(), self.plan.transport == Transport::Send);
        let is_staged = is_sent && (self.plan.inline() as usize) < MESSAGE_SIZE;
        let has_places = in_flight + 1 + u32::from(is_sent) + reserve <= self.plan.send_depth();
        if has_places { room.saturating_sub(if is_staged { MESSAGE_ROOM } else { 0 }) } else { 0 }
    }

    pub fn has_room_for_control(&self, io: &impl Io) -> bool {
        self.room(io, 0) >= MESSAGE_ROOM
    }

    /// The most that one write may carry now.
    #[inline]
    pub fn room_for_data(&self, io: &impl Io) -> usize {
        Some(self.room(io, CONTROL_RESERVE).min(MAX_CHUNK)).filter(|&room| room >= LOW_WATER).unwrap_or(0)
    }

    /// Whether a write of `len` bytes has room, and would wait for nothing.
    #[inline(always)]
    pub fn takes_at_once(&self, io: &impl Io, len: usize) -> bool {
        let is_inline = len.max(MESSAGE_SIZE) <= self.plan.inline() as usize;
        let has_places = io.send_queue().0 + 2 + CONTROL_RESERVE <= self.plan.send_depth();
        !self.is_congested(io) && ((is_inline && has_places) || len <= self.room_for_data(io))
    }

    #[inline]
    pub fn is_congested(&self, io: &impl Io) -> bool {
        io.send_queue().0 >= CONGESTION
    }

    /// Posts a message on its own.
    pub fn tell(&mut self, io: &mut impl Io, message: Word) -> Result<()> {
        self.write_and_tell(io, &mut Unsent::of(&[]), 0, self.anchor, message)
    }

    /// Posts a write of the next `len` of `bytes`, and a message that arrives after it.
    #[inline(always)]
    pub fn write_and_tell(
        &mut self,
        io: &mut impl Io,
        bytes: &mut Unsent<'_>,
        len: usize,
        to: Remote,
        message: Word,
    ) -> Result<()> {
        let (word, is_end) = (message.encode(), matches!(message, Word::Shutdown | Word::Disconnect));
        let tag = if is_end { END } else { 0 };
        self.awaited_ends += u8::from(is_end);
        if self.plan.transport == Transport::Immediate {
            io.post(Verb::Write { to, immediate: Some(word) }, bytes, len, tag)?;
        } else {
            self.write_and_send(io, bytes, len, to, word, tag)?;
        }
        io.submit()
    }

    #[inline(always)]
    fn write_and_send(
        &self,
        io: &mut impl Io,
        bytes: &mut Unsent<'_>,
        len: usize,
        to: Remote,
        word: u32,
        tag: u64,
    ) -> Result<()> {
        if len > 0 {
            io.post(Verb::Write { to, immediate: None }, bytes, len, 0)?;
        }
        io.post(Verb::Send, &mut Unsent::of(&self.plan.order.arrange(word.to_be_bytes())), MESSAGE_SIZE, tag)
    }
}
