//! What the peer allows us to send: its credits and its buffers.

use std::sync::atomic::{Ordering, fence};

use super::io::{Io, Region, Remote};
use super::plan::reserved_credits;
use super::violation;
use super::wire::{Buffer, ByteOrder, Hello, TARGETS};
use crate::Result;

#[derive(Debug)]
pub(super) struct Outbound {
    /// The credits that the peer began with, which it can never exceed.
    window: u16,
    reserved: u16,
    sent: u16,
    limit: u16,
    /// Checked copies of the target list, less what we have filled. The peer can change the original.
    buffers: [Buffer; TARGETS],
    current: usize,
    next_offer: usize,
}

impl Outbound {
    pub fn new(peer: &Hello) -> Self {
        Self {
            window: peer.credits,
            reserved: reserved_credits(peer.credits),
            sent: 0,
            limit: peer.credits,
            buffers: [peer.first_buffer, Buffer::default()],
            current: 0,
            next_offer: 1,
        }
    }

    #[inline]
    fn credits(&self) -> u16 {
        self.limit.wrapping_sub(self.sent)
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.credits() > self.reserved
    }

    #[inline]
    pub fn spend_credit(&mut self) {
        self.sent = self.sent.wrapping_add(1);
    }

    pub fn grant(&mut self, limit: u16) -> Result<()> {
        let (before, after, window) = (self.credits(), limit.wrapping_sub(self.sent), self.window);
        if after < before || after > window {
            return Err(violation(format_args!("took our credits from {before} to {after} of {window}")));
        }
        self.limit = limit;
        Ok(())
    }

    /// Takes the next buffer from the target list, if it is there. Every offer is followed by a
    /// credit message, so one look for each of those finds them all.
    pub fn collect_offer(&mut self, io: &impl Io, order: ByteOrder) -> Result<()> {
        let slot = self.next_offer;
        let look = || {
            let mut entry = [0; Buffer::SIZE];
            io.load(Region::Targets, slot * Buffer::SIZE, &mut entry);
            entry
        };
        if self.buffers[slot].len != 0 || look().ends_with(&[0; size_of::<u32>()]) {
            return Ok(());
        }
        // The entry may belong to a later message and be landing just now. Its length lands last,
        // so a copy taken after seeing the length is whole.
        fence(Ordering::Acquire);
        self.buffers[slot] = Buffer::decode(look(), order)?;
        if self.buffers[slot].len == 0 {
            return Err(violation(format_args!("withdrew a buffer that it had offered")));
        }
        self.next_offer = (slot + 1) % TARGETS;
        Ok(())
    }

    /// The most that one write can carry.
    #[inline]
    pub fn room(&self) -> usize {
        self.buffers[self.current % TARGETS].len as usize
    }

    /// Takes `len` bytes of [`Self::room`]. Call it before posting: the write that fills a buffer
    /// lets the peer reuse its entry, which must be blank by then.
    #[inline(always)]
    pub fn claim(&mut self, io: &mut impl Io, len: usize) -> Remote {
        let buffer = &mut self.buffers[self.current % TARGETS];
        let start = buffer.start;
        *buffer = Buffer { start: start.add(len), len: buffer.len - len as u32 };
        if buffer.len == 0 {
            io.store(Region::Targets, self.current * Buffer::SIZE, &[0; Buffer::SIZE]);
            self.current = (self.current + 1) % TARGETS;
        }
        start
    }
}
