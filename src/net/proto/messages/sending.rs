//! Deciding what is sent: whole messages, parts, packed frames, grants and the goodbye.
//!
//! A message that can go now goes now. A short one that cannot joins the queue, if the peer has promised to take it,
//! and shares a frame with those around it as soon as there is room.

use std::mem;
use std::ops::Range;

use super::frame::{FIELD, Frame, Grant, LONGEST_TRAILER, TRAILER};
use super::machine::{Ending, LARGE_BUFFER, MOST_QUEUED, Machine, PeerEnd, Turn};
use super::records::HEADER;
use crate::Result;
use crate::net::proto::unsent::Unsent;

/// The most bytes of a long message that one call sends, since its driver holds a lock that others need.
const MOST_COPIED: usize = 4 * LARGE_BUFFER;

/// Every MTU is a multiple of it.
const SMALLEST_MTU: usize = 256;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Data,
    /// The peer can do without it once the connection has ended.
    Control,
    /// A shutdown or a close, whose completion somebody will want.
    Goodbye,
}

/// The send queue. Its *position* grows by the payload of each frame but a control frame, and by at least 1.
pub trait Link {
    /// How many of `wanted` bytes the next frame may have. `None` until a completion that is sure to come.
    fn room(&mut self, wanted: usize) -> Option<usize>;

    /// Sends the next `len` bytes of `payload` and then `trailer`, and gives the position after that.
    fn send(&mut self, payload: &mut Unsent<'_>, len: usize, trailer: &[u8], purpose: Purpose)
    -> Result<u64>;
}

/// How far one caller's message has come.
pub struct Outgoing<'a> {
    pub rest: Unsent<'a>,
    pub len: usize,
    /// If so, its caller must [end the turn](Machine::end_turn).
    pub has_turn: bool,
}

impl<'a> Outgoing<'a> {
    pub fn new(message: Unsent<'a>) -> Self {
        Self { rest: message, len: message.len(), has_turn: false }
    }

    pub fn has_begun(&self) -> bool {
        self.rest.len() < self.len
    }
}

/// The callers' messages. An error ends the connection.
impl Machine {
    /// Whether a message of `len` bytes can go now as one frame, if the link has room.
    #[inline]
    pub fn can_send_whole(&self, len: usize) -> bool {
        self.queue.is_empty() && self.credits > 0 && len <= self.longest_whole && self.takes_messages()
    }

    #[inline]
    pub fn send_whole(&mut self, link: &mut impl Link, mut message: Unsent<'_>) -> Result<()> {
        let len = message.len();
        self.post(link, Frame::Whole, &mut message, len)
    }

    /// Queues a message, and tells whether it could.
    #[inline(always)]
    pub fn enqueue(&mut self, message: Unsent<'_>) -> bool {
        self.takes_messages() && self.push(message)
    }

    #[inline(always)]
    fn push(&mut self, message: Unsent<'_>) -> bool {
        let has_room =
            message.len() <= self.longest_queued && self.queue.len() + HEADER + message.len() <= MOST_QUEUED;
        let may_queue = has_room && self.may_queue;
        if may_queue {
            self.queue.push(message);
        }
        may_queue
    }

    #[inline]
    fn takes_messages(&self) -> bool {
        matches!(self.turn, Turn::Anyone) && !self.is_shut_down() && self.peer_end != PeerEnd::Everything
    }

    /// Sends as much of a message as there is room for, and tells whether that was the last of it.
    pub fn send(&mut self, link: &mut impl Link, message: &mut Outgoing<'_>, may_wait: bool) -> Result<bool> {
        let may_join = if message.has_turn { !message.has_begun() } else { self.takes_messages() };
        if self.can_send_whole(message.len) && link.room(message.len + TRAILER) == Some(message.len + TRAILER)
        {
            return self.send_whole(link, message.rest).map(|()| true);
        } else if may_join && self.push(message.rest) {
            // Behind others it waits for the same room as they do.
            let is_first = self.queue.len() == HEADER + message.len;
            return if is_first { self.send_queue(link).map(|()| true) } else { Ok(true) };
        }
        // Longer ones take the turn, or a flood of these would keep the queue too full for them.
        let is_short = message.len <= self.longest_whole.min(self.longest_queued);
        if (is_short && self.may_queue && !message.has_turn) || !self.is_next(&mut message.has_turn, may_wait)
        {
            return Ok(false);
        }
        let is_done = self.send_parts(link, &mut message.rest, message.len)?;
        if !is_done && message.has_begun() {
            (self.turn, message.has_turn) = (Turn::Caller, true);
        }
        Ok(is_done)
    }

    /// Whether nothing is ahead of a caller that cannot join the queue. One that `may_wait` holds later ones back.
    pub fn is_next(&mut self, has_turn: &mut bool, may_wait: bool) -> bool {
        let is_free = *has_turn || matches!(self.turn, Turn::Anyone);
        if is_free && may_wait && !self.queue.is_empty() {
            (self.turn, *has_turn) = (Turn::Caller, true);
        }
        is_free && self.queue.is_empty()
    }

    /// Lets others send. The peer discards what it has of the caller's message.
    pub fn end_turn(&mut self) {
        self.turn = Turn::Anyone;
    }

    /// Takes over the rest of a message that has begun.
    pub fn leave(&mut self, bytes: Vec<u8>) {
        self.turn = Turn::Left { bytes, sent: 0 };
    }

    fn send_parts(&mut self, link: &mut impl Link, rest: &mut Unsent<'_>, total: usize) -> Result<bool> {
        let pause_at = rest.len().saturating_sub(MOST_COPIED);
        while self.credits > 0
            && let Some(room) = link.room(self.next_buffer_size().min(rest.len() + TRAILER))
        {
            let (frame, len) = match rest.len() == total {
                true if total + TRAILER <= room => (Frame::Whole, total),
                true => (Frame::First { total: total as u32 }, room - TRAILER - FIELD),
                false => (Frame::More, room - TRAILER),
            };
            self.post(link, frame, rest, len)?;
            self.is_mid_send = rest.len() > 0;
            if rest.len() <= pause_at {
                return Ok(!self.is_mid_send);
            }
        }
        Ok(false)
    }

    /// The most bytes that the next frame may have.
    fn next_buffer_size(&self) -> usize {
        let Range { start, end } = self.their_large;
        let is_large = self.sends.wrapping_sub(start) < end.wrapping_sub(start);
        if is_large { LARGE_BUFFER } else { LARGE_BUFFER.min(self.theirs.buffer_size as usize) }
    }

    /// Announces a send of `len` bytes with no trailer, which must come next. Tells whether there was room for both.
    pub fn announce_raw(&mut self, link: &mut impl Link, len: usize) -> Result<bool> {
        // The second is for the void that takes its place if it fails.
        if self.credits < 2 || link.room(LONGEST_TRAILER).is_none() {
            return Ok(false);
        }
        self.post(link, Frame::RawFollows { len: len as u32 }, &mut Unsent::of(&[]), 0).map(|()| true)
    }

    /// Spends a credit on such a send, or on a write with immediate data, which took the link to `position`.
    #[inline]
    pub fn spend_credit(&mut self, position: u64) {
        self.credits -= 1;
        self.is_mid_send = false;
        self.unacknowledged.push_back((self.sends, position));
        self.count_send();
    }

    /// Any frame carries the freed credits, unless they are of large receives, which only a grant can describe.
    #[inline(always)]
    fn post(
        &mut self,
        link: &mut impl Link,
        frame: Frame,
        payload: &mut Unsent<'_>,
        len: usize,
    ) -> Result<()> {
        let credits = if self.is_large_untold { 0 } else { mem::take(&mut self.freed) };
        self.granted += credits;
        let trailer = frame.encode(Grant { credits, may_queue: self.has_spare_room && self.can_pack });
        let purpose = match frame {
            Frame::Shutdown | Frame::Close { .. } => Purpose::Goodbye,
            Frame::Credit { .. } | Frame::RawFollows { .. } => Purpose::Control,
            Frame::Packed { .. } if len == 0 => Purpose::Control,
            _ => Purpose::Data,
        };
        let position = link.send(payload, len, &trailer, purpose)?;
        match frame {
            Frame::Credit { .. } | Frame::Close { .. } => self.count_send(),
            _ => self.spend_credit(position),
        }
        Ok(())
    }

    #[inline]
    fn count_send(&mut self) {
        self.sends = self.sends.wrapping_add(1);
        // Else the range would match again after the numbers have wrapped.
        if self.sends == self.their_large.end {
            self.their_large = 0..0;
        }
    }
}

/// What no caller waits for.
impl Machine {
    /// Whether [`Self::transmit`] has something to send, now or once there is room.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        let has_data =
            !self.queue.is_empty() || (self.is_mid_send && (self.unsent() > 0 || self.owes_void()));
        (has_data || self.owes_grant() || self.owes_end()) && self.peer_end != PeerEnd::Everything
    }

    /// By how much the link's position has yet to grow, for all that callers have left behind.
    pub fn unsent(&self) -> usize {
        let left = if let Turn::Left { bytes, sent } = &self.turn { bytes.len() - sent } else { 0 };
        self.queue.len() + left + usize::from(self.owes_end())
    }

    /// The part of that which is in the queue, and so does not depend on the peer's program.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Sends what is due and has room, in order.
    pub fn transmit(&mut self, link: &mut impl Link) -> Result<()> {
        let nothing = &mut Unsent::of(&[]);
        if self.owes_grant() && link.room(LONGEST_TRAILER).is_some() {
            self.is_large_untold = false;
            let Range { start: large_start, end: large_end } = self.our_large;
            self.post(link, Frame::Credit { large_start, large_end }, nothing, 0)?;
        }

        self.send_queue(link)?;

        if let Turn::Left { bytes, sent } = &mut self.turn {
            let (bytes, sent) = (mem::take(bytes), *sent);
            let mut rest = Unsent::of(&bytes[sent..]);
            let outcome = self.send_parts(link, &mut rest, usize::MAX);
            let sent = bytes.len() - rest.len();
            self.turn = if sent == bytes.len() { Turn::Anyone } else { Turn::Left { bytes, sent } };
            outcome?;
        }

        let (frame, ending) = match self.ending {
            Ending::CloseDue => (Frame::Close { received: self.received }, Ending::CloseSent),
            Ending::ShutdownDue if self.credits > 0 => (Frame::Shutdown, Ending::ShutdownSent),
            _ => return Ok(()),
        };
        if self.unsent() == 1 && link.room(LONGEST_TRAILER).is_some() {
            self.ending = ending;
            self.post(link, frame, nothing, 0)?;
        }
        Ok(())
    }

    fn send_queue(&mut self, link: &mut impl Link) -> Result<()> {
        // A full frame leaves no last packet that is nearly empty.
        let in_packets = |size| if size < SMALLEST_MTU { size } else { size - size % SMALLEST_MTU };
        while (!self.queue.is_empty() || self.owes_void())
            && self.credits > 0
            && let Some(room) =
                link.room(in_packets(self.next_buffer_size()).min(self.queue.len() + TRAILER + FIELD))
        {
            let (mut queue, room) = (mem::take(&mut self.queue), room - TRAILER - FIELD);
            let frame = Frame::Packed { queued: queue.len().saturating_sub(room) as u32 };
            let bytes = queue.pop_bytes(room);
            let posted = self.post(link, frame, &mut Unsent::of(bytes), bytes.len());
            self.queue = queue;
            posted?;
        }
        Ok(())
    }

    #[inline]
    fn owes_grant(&self) -> bool {
        self.freed > self.ours.window / 2
            && self.peer_end == PeerEnd::Nothing
            && self.ending != Ending::CloseSent
    }

    /// An empty frame lets the peer free what it has of a message that was given up.
    fn owes_void(&self) -> bool {
        self.is_mid_send && matches!(self.turn, Turn::Anyone) && self.can_pack && !self.is_shut_down()
    }

    #[inline]
    fn owes_end(&self) -> bool {
        matches!(self.ending, Ending::ShutdownDue | Ending::CloseDue)
    }

    pub fn shut_down(&mut self) {
        if self.ending == Ending::Nothing {
            self.ending = Ending::ShutdownDue;
        }
    }

    /// A peer that has closed needs no goodbye.
    pub fn close(&mut self) {
        if self.ending != Ending::CloseSent && self.peer_end != PeerEnd::Everything {
            self.ending = Ending::CloseDue;
        }
    }

    #[inline]
    pub fn is_shut_down(&self) -> bool {
        self.ending != Ending::Nothing
    }

    pub fn has_sent_close(&self) -> bool {
        self.ending == Ending::CloseSent
    }
}
