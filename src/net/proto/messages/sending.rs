//! Deciding what is sent: whole messages, parts, packed frames, grants and the goodbye.
//!
//! A message that can go now goes now. A short one that cannot joins the queue, if the peer has promised to take it,
//! and shares a frame with those around it as soon as there is room.

use std::mem;
use std::ops::Range;

use super::frame::{FIELD, Frame, Grant, LONGEST_TRAILER, TRAILER};
use super::line::Ticket;
use super::machine::{Ending, LARGE_BUFFER, Machine, PeerEnd, Remainder};
use super::records::{HEADER, MOST_QUEUED};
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
    /// If it has one, its caller must [leave the line](Machine::leave_line).
    pub ticket: Option<Ticket>,
}

impl<'a> Outgoing<'a> {
    pub fn new(message: Unsent<'a>) -> Self {
        Self { rest: message, len: message.len(), ticket: None }
    }

    pub fn has_begun(&self) -> bool {
        self.rest.len() < self.len
    }
}

/// The callers' messages. An error ends the connection.
impl Machine {
    /// Whether a new message of `len` bytes can go now as one frame, if the link has room.
    #[inline]
    pub fn can_send_whole(&self, len: usize) -> bool {
        self.is_next(None) && self.has_frame_for(len) && self.takes_messages()
    }

    #[inline]
    fn has_frame_for(&self, len: usize) -> bool {
        self.credits > 0 && len <= self.longest_whole
    }

    #[inline]
    pub fn send_whole(&mut self, link: &mut impl Link, mut message: Unsent<'_>) -> Result<()> {
        let len = message.len();
        self.post(link, Frame::Whole, &mut message, len)
    }

    /// Queues a new message, and tells whether it could.
    #[inline(always)]
    pub fn enqueue(&mut self, message: Unsent<'_>) -> bool {
        self.takes_messages() && self.push(message, None)
    }

    #[inline(always)]
    fn push(&mut self, message: Unsent<'_>, ticket: Option<Ticket>) -> bool {
        let has_room = message.len() <= self.longest_queued
            && self.queue.len() + self.line.ahead_of(ticket) + HEADER + message.len() <= MOST_QUEUED;
        let may_queue = has_room && self.may_queue;
        if may_queue {
            self.queue.push(message);
        }
        may_queue
    }

    #[inline]
    fn takes_messages(&self) -> bool {
        !self.is_shut_down() && self.peer_end != PeerEnd::Everything
    }

    /// Sends as much of a message as there is room for, and tells whether that was the last of it. If not, it has a
    /// place in the line if it has begun or `may_wait`.
    pub fn send(&mut self, link: &mut impl Link, message: &mut Outgoing<'_>, may_wait: bool) -> Result<bool> {
        let (len, is_next, is_first) = (message.len, self.is_next(message.ticket), self.queue.is_empty());
        let can_go_whole =
            is_next && self.has_frame_for(len) && link.room(len + TRAILER) == Some(len + TRAILER);
        if !can_go_whole && !message.has_begun() && self.push(message.rest, message.ticket) {
            // Behind others it waits for the same room as they do.
            return if is_first { self.send_queue(link).map(|()| true) } else { Ok(true) };
        }
        let is_done = is_next && self.send_parts(link, &mut message.rest, len)?;
        if !is_done && (may_wait || message.has_begun()) {
            let can_queue = len <= self.longest_queued && !message.has_begun();
            self.line.join(&mut message.ticket, if can_queue { HEADER + len } else { MOST_QUEUED });
        }
        Ok(is_done)
    }

    /// Whether nothing waits ahead of a caller.
    #[inline]
    pub fn is_next(&self, ticket: Option<Ticket>) -> bool {
        self.queue.is_empty() && self.line.ahead_of(ticket) == 0
    }

    /// For a caller with work of its own, which nobody may pass.
    pub fn join_line(&mut self, ticket: &mut Option<Ticket>) {
        self.line.join(ticket, MOST_QUEUED);
    }

    /// If the caller's message has begun and not ended, the peer discards it.
    pub fn leave_line(&mut self, ticket: Ticket) {
        self.line.leave(ticket);
    }

    /// Takes over the rest of a message that has begun.
    pub fn take_over(&mut self, bytes: Vec<u8>, ticket: Ticket) {
        self.remainder = Some(Remainder { bytes, sent: 0, ticket });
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
            (self.their_large, self.frees_large) = (0..0, false);
        }
    }
}

/// What no caller waits for.
impl Machine {
    /// Whether [`Self::transmit`] has something to send, now or once there is room.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        let has_data = !self.queue.is_empty() || self.remainder.is_some() || self.owes_void();
        (has_data || self.owes_grant() || self.owes_end()) && self.peer_end != PeerEnd::Everything
    }

    /// By how much the link's position has yet to grow, for all that callers have left behind.
    pub fn unsent(&self) -> usize {
        let left = self.remainder.as_ref().map_or(0, |rest| rest.bytes.len() - rest.sent);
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

        if let Some(Remainder { bytes, sent, ticket }) = self.remainder.take() {
            let mut rest = Unsent::of(&bytes[sent..]);
            let outcome = self.send_parts(link, &mut rest, usize::MAX);
            match rest.len() {
                0 => self.line.leave(ticket),
                left => self.remainder = Some(Remainder { sent: bytes.len() - left, bytes, ticket }),
            }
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
    pub(super) fn is_worth_a_grant(&self, credits: u16) -> bool {
        credits > self.ours.window / 2
    }

    #[inline]
    fn owes_grant(&self) -> bool {
        self.is_worth_a_grant(self.freed)
            && self.peer_end == PeerEnd::Nothing
            && self.ending != Ending::CloseSent
    }

    /// An empty frame lets the peer free what it has of a message that was given up, or a large receive.
    #[inline]
    fn owes_void(&self) -> bool {
        (self.is_mid_send || self.frees_large)
            && self.line.ahead_of(None) == 0
            && self.can_pack
            && !self.is_shut_down()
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
