//! The send ring as a `Connection` uses it: its positions, and its growth within the budget.

use crate::net::locked_memory::Budget;
use crate::net::proto::messages::{Link, Purpose};
use crate::net::proto::unsent::Unsent;
use crate::verbs::ring::{Post, Rings, Verb};
use crate::{Error, Result};

const PAGE: usize = 4096;
/// A ring grows to hold a whole window of its frames, or a few of any length.
const WINDOW: usize = 15;
const LARGEST_FOR_FRAMES: usize = 1 << 20;

/// The positions of [`Progress`](crate::net::conn::Progress), for what goes through the ring.
#[derive(Default)]
pub struct Positions {
    /// The end of all that was posted, the caller's own work included.
    pub posted: u64,
    /// The part of that which is the caller's own work. It may pass messages that have yet to be posted.
    work: u64,
    /// The end of the latest post of the ring that has completed, and of the latest whose completion is needed.
    pub completed: u64,
    pub awaited: u64,
    /// As far as completions and probes have shown.
    pub delivered: u64,
    /// The end of the latest message, and of the latest work that the caller has seen succeed.
    pub last_message: u64,
    pub last_work: u64,
    /// Why the connection has to end.
    pub fault: Option<Error>,
}

impl Positions {
    /// How far the frames alone have moved `posted`.
    pub fn framed(&self) -> u64 {
        self.posted - self.work
    }

    /// Call it before the caller's own work moves `posted` on by `weight`.
    pub fn make_way(&mut self, weight: u64) {
        self.work += weight;
        if self.last_message > self.posted {
            self.last_message += weight;
        }
    }
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.fault.insert(error).clone()
    }
}

pub struct Wire<'a> {
    pub rings: &'a mut Rings,
    pub positions: &'a mut Positions,
    pub budget: &'a mut Budget,
}

impl Wire<'_> {
    /// Like [`Link::room`], but it is at least `least`, whatever the budget says.
    #[inline]
    pub fn room_for(&mut self, wanted: usize, least: usize) -> Result<Option<usize>> {
        match self.rings.send_room() {
            Some(room) if room < wanted => self.find_room(wanted, least),
            room => Ok(room.map(|_| wanted)),
        }
    }

    #[inline(never)]
    fn find_room(&mut self, wanted: usize, least: usize) -> Result<Option<usize>> {
        let capacity = self.rings.send_capacity();
        let best = (wanted * WINDOW).next_power_of_two().clamp(PAGE, LARGEST_FOR_FRAMES.max(wanted * 2));
        if best > capacity {
            let affordable = self.budget.allowance().checked_ilog2().map_or(0, |bits| best.min(1 << bits));
            if affordable <= capacity.max(PAGE - 1) || self.grow(affordable).is_err() {
                self.budget.refuse();
            }
        }
        if self.rings.send_room() < Some(least) && !self.rings.awaits_completion() {
            self.rings.shrink_sends();
            self.grow(least)?;
        }
        let room = self.rings.send_room().map(|room| room.min(wanted));
        Ok(room.filter(|&room| room == wanted || !self.rings.awaits_completion()))
    }

    fn grow(&mut self, len: usize) -> Result<()> {
        let len = len.next_multiple_of(PAGE);
        self.rings.grow_sends(len, self.budget.charge(len))
    }

    /// Stages a post that has room, moves the position on by `weight`, and gives that.
    #[inline(always)]
    pub fn stage(
        &mut self,
        verb: Verb,
        len: usize,
        weight: usize,
        is_awaited: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64> {
        let positions = &mut *self.positions;
        positions.posted += weight as u64;
        if is_awaited {
            positions.awaited = positions.posted;
        }
        let post = Post { verb, len, is_signalled: is_awaited, tag: positions.posted };
        self.rings.stage(post, fill).map(|()| post.tag).map_err(|error| positions.fail(error))
    }

    /// It must follow staging, before the lock is released or other work is posted.
    #[inline(always)]
    pub fn submit(&mut self) -> Result<()> {
        self.rings.submit().map_err(|error| self.positions.fail(error))
    }
}

impl Link for Wire<'_> {
    #[inline]
    fn room(&mut self, wanted: usize) -> Option<usize> {
        self.room_for(wanted, 0).ok().flatten()
    }

    #[inline(always)]
    fn send(
        &mut self,
        payload: &mut Unsent<'_>,
        len: usize,
        trailer: &[u8],
        purpose: Purpose,
    ) -> Result<u64> {
        let weight = if purpose == Purpose::Control { 0 } else { len.max(1) };
        self.stage(
            Verb::Send,
            len + trailer.len(),
            weight,
            purpose == Purpose::Goodbye,
            #[inline(always)]
            |bytes| {
                let (front, back) = bytes.split_at_mut(len);
                payload.fill(front);
                back.copy_from_slice(trailer);
            },
        )
    }
}
