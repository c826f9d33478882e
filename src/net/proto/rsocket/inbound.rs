//! What we allow the peer to send: the receive queue, its credits and the receive ring.

use super::io::{Io, Region, Transport};
use super::plan::Plan;
use super::send_queue::SendQueue;
use super::violation;
use super::wire::{Buffer, Hello, Word};
use crate::Result;
use crate::net::proto::unsent::Unsent;

#[derive(Debug)]
pub(super) struct Inbound {
    plan: Plan,
    peer: Hello,
    /// How many receives have completed and not been reposted.
    spent: u32,
    /// Messages that cost a credit: now, and when we last granted some.
    received: u16,
    received_at_grant: u16,
    /// Positions in the stream: `consumed <= arrived <= offered <= consumed + ring`.
    consumed: u64,
    arrived: u64,
    offered: u64,
    /// Where in the ring `consumed` is.
    start: usize,
}

impl Inbound {
    pub fn new(plan: Plan, peer: Hello) -> Self {
        Self {
            plan,
            peer,
            spent: 0,
            received: 0,
            received_at_grant: 0,
            consumed: 0,
            arrived: 0,
            offered: plan.half_len().into(),
            start: 0,
        }
    }

    /// Takes the message out of a completed receive.
    #[inline]
    pub fn message(&mut self, immediate: Option<u32>, bytes: &[u8]) -> Result<Word> {
        self.spent += 1;
        Word::decode(immediate.map_or_else(|| self.sent_word(bytes), Ok)?)
    }

    #[inline]
    fn sent_word(&self, bytes: &[u8]) -> Result<u32> {
        let wrong = |_| violation(format_args!("sent {} bytes in place of a message", bytes.len()));
        bytes.try_into().map(|word| u32::from_be_bytes(self.peer.order.arrange(word))).map_err(wrong)
    }

    /// Whether [`Self::repost`] or [`Self::replenish`] has anything to post.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.owes_receives() || (self.owes_offer() || self.owes_credits()) && self.may_replenish()
    }

    /// rdma-core closes as soon as its work has completed, which on iWARP only means that its TCP has the bytes.
    /// A message to the closed socket resets it, and destroys those still unsent. So it hears only when blocked.
    fn may_replenish(&self) -> bool {
        self.peer.is_ucma || self.plan.transport != Transport::Send || self.is_peer_blocked()
    }

    fn is_peer_blocked(&self) -> bool {
        self.arrived == self.offered || self.credits_used() == self.plan.credits()
    }

    #[inline]
    fn owes_receives(&self) -> bool {
        self.spent >= self.plan.repost_batch()
    }

    /// Waiting for the first byte spares an idle stream the post, and an iWARP listener speaking first.
    #[inline]
    fn owes_offer(&self) -> bool {
        self.offered - self.consumed <= self.plan.half_len().into() && self.arrived > 0
    }

    #[inline]
    fn owes_credits(&self) -> bool {
        self.credits_used() >= self.plan.credits() / 2
    }

    pub fn repost(&mut self, io: &mut impl Io) -> Result<()> {
        if self.owes_receives() {
            io.post_receives(std::mem::take(&mut self.spent))?;
        }
        Ok(())
    }

    #[inline]
    fn credits_used(&self) -> u16 {
        self.received.wrapping_sub(self.received_at_grant)
    }

    #[inline]
    pub fn charge_credit(&mut self) -> Result<()> {
        if self.credits_used() == self.plan.credits() {
            return Err(violation(format_args!("sent a message without a credit")));
        }
        self.received = self.received.wrapping_add(1);
        Ok(())
    }

    #[inline]
    pub fn arrive(&mut self, len: u32) -> Result<()> {
        // A write stays within one half.
        let (half, open) = (u64::from(self.plan.half_len()), self.offered - self.arrived);
        let room = if open > half { open - half } else { open };
        if len == 0 || u64::from(len) > room {
            return Err(violation(format_args!("claims to have put {len} bytes where {room} fit")));
        }
        self.arrived += u64::from(len);
        Ok(())
    }

    #[inline]
    pub fn available(&self) -> usize {
        (self.arrived - self.consumed) as usize
    }

    #[inline]
    pub fn peek(&self, io: &impl Io, into: &mut [u8]) -> usize {
        let (ring, start) = (self.plan.settings.receive_buffer as usize, self.start);
        let len = into.len().min(self.available());
        let (before_wrap, after_wrap) = into[..len].split_at_mut(len.min(ring - start));
        io.load(Region::Receive, start, before_wrap);
        if !after_wrap.is_empty() {
            io.load(Region::Receive, 0, after_wrap);
        }
        len
    }

    #[inline]
    pub fn read(&mut self, io: &impl Io, into: &mut [u8]) -> usize {
        let len = self.peek(io, into);
        self.consumed += len as u64;
        self.start = (self.start + len) % self.plan.settings.receive_buffer as usize;
        len
    }

    /// Fills `into` with bytes that have arrived, unless an offer would be owed after that.
    #[inline]
    pub fn read_within_half(&mut self, io: &impl Io, into: &mut [u8]) -> Option<usize> {
        let consumed = self.consumed + into.len() as u64;
        (self.offered - consumed > self.plan.half_len().into()).then_some(())?;
        io.load(Region::Receive, self.start, into);
        (self.consumed, self.start) = (consumed, self.start + into.len());
        Some(into.len())
    }

    /// Offers each half of the ring that is free, and renews the credits when half are used.
    ///
    /// Credits stand for receives alone, so they do not wait for the reader; the ring holds the peer back.
    pub fn replenish(&mut self, io: &mut impl Io, queue: &mut SendQueue) -> Result<()> {
        let half = u64::from(self.plan.half_len());
        while self.owes_offer() && self.may_replenish() && queue.has_room_for_control(io) {
            self.offer(io, queue, self.offered / half)?;
            self.offered += half;
        }
        if self.owes_credits() && self.may_replenish() && queue.has_room_for_control(io) {
            queue.tell(io, self.grant())?;
        }
        Ok(())
    }

    fn grant(&mut self) -> Word {
        self.received_at_grant = self.received;
        Word::Credit(self.received.wrapping_add(self.plan.credits()))
    }

    /// Offers the connection's buffer number `number`. The private data carried number 0.
    fn offer(&mut self, io: &mut impl Io, queue: &mut SendQueue, number: u64) -> Result<()> {
        let half = (number % 2) as usize;
        let entry = self.plan.half(io, half).encode(self.peer.order);
        let index = (number % u64::from(self.peer.targets.len)) as usize;
        let to = self.peer.targets.start.add(index * Buffer::SIZE);
        queue.write_and_tell(io, &mut Unsent::of(&entry), entry.len(), to, self.grant())
    }
}
