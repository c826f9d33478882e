//! The work that callers wait for, from its post until they have its outcome.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use crate::verbs::{Buffer, Completion, Opcode};

/// What one piece of work, or one batch, puts on the send queue.
#[derive(Clone, Copy)]
pub struct Load {
    pub opcode: Opcode,
    pub places: usize,
    pub len: u64,
}

impl Load {
    /// A receive, or work that is never posted.
    pub const NONE: Self = Self { opcode: Opcode::Read, places: 0, len: 0 };
}

pub fn address_of(buffer: &Buffer) -> usize {
    buffer.as_ptr().addr()
}

/// A piece of work's key is its token.
#[derive(Default)]
pub struct Operations {
    slots: Slab<Slot>,
    /// The position at which each starts that is on the send queue. Soft-iWARP completes a write ahead of a read.
    unfinished: VecDeque<u64>,
    used_places: usize,
    /// Whether a send or a write has failed whose outcome nobody took.
    has_lost_failure: bool,
}

struct Slot {
    positions: Range<u64>,
    load: Load,
    stage: Stage,
}

enum Stage {
    /// With the address of its buffer, by which that is known if the queue pair stops first.
    Posted(Option<usize>),
    /// Still posted, and nobody wants the outcome.
    Abandoned,
    Done(Outcome),
}

pub enum Outcome {
    Completed(Completion),
    /// The queue pair stopped first.
    Aborted(Option<Buffer>),
}

impl Slot {
    fn is_loss(&self) -> bool {
        match &self.stage {
            Stage::Done(Outcome::Completed(completion)) => {
                self.load.opcode != Opcode::Read && !completion.is_success()
            }
            Stage::Done(Outcome::Aborted(_)) => self.load.opcode != Opcode::Read,
            Stage::Posted(_) | Stage::Abandoned => false,
        }
    }
}

impl Operations {
    /// The key that the next [`Self::insert`] gives.
    pub fn next_key(&self) -> usize {
        self.slots.vacant_key()
    }

    pub fn insert(&mut self, positions: Range<u64>, load: Load, buffer_address: Option<usize>) -> usize {
        self.unfinished.extend((load.places > 0).then_some(positions.start));
        self.used_places += load.places;
        self.slots.insert(Slot { positions, load, stage: Stage::Posted(buffer_address) })
    }

    pub fn used_places(&self) -> usize {
        self.used_places
    }

    pub fn unfinished(&self) -> &VecDeque<u64> {
        &self.unfinished
    }

    /// Gives the position after it, if it was on the send queue.
    pub fn complete(&mut self, key: usize, outcome: Outcome) -> Option<u64> {
        let slot = self.slots.get_mut(key)?;
        let (Range { start, end }, places) = (slot.positions.clone(), slot.load.places);
        if matches!(std::mem::replace(&mut slot.stage, Stage::Done(outcome)), Stage::Abandoned) {
            self.abandon(key);
        }
        self.used_places -= places;
        let index = self.unfinished.binary_search(&start).ok().filter(|_| places > 0)?;
        self.unfinished.remove(index).map(|_| end)
    }

    pub fn is_done(&self, key: usize) -> bool {
        matches!(self.slots[key].stage, Stage::Done(_))
    }

    pub fn take(&mut self, key: usize) -> Option<Outcome> {
        match self.is_done(key).then(|| self.slots.remove(key).stage)? {
            Stage::Done(outcome) => Some(outcome),
            Stage::Posted(_) | Stage::Abandoned => None,
        }
    }

    pub fn abandon(&mut self, key: usize) {
        self.has_lost_failure |= self.slots[key].is_loss();
        if self.take(key).is_none() {
            self.slots[key].stage = Stage::Abandoned;
        }
    }

    /// Whether a send or a write has failed, and no caller has seen that. It looks at every slot.
    pub fn has_unseen_loss(&self) -> bool {
        self.has_lost_failure || self.slots.iter().any(|(_, slot)| slot.is_loss())
    }

    /// Ends all that is posted, with these buffers.
    pub fn abort(&mut self, mut posted: Vec<Buffer>) {
        let unfinished: Vec<_> =
            self.slots.iter().map(|(key, _)| key).filter(|&key| !self.is_done(key)).collect();
        posted.sort_unstable_by_key(address_of);
        let addresses: Vec<_> = posted.iter().map(address_of).collect();
        let mut posted: Vec<_> = posted.into_iter().map(Some).collect();
        for key in unfinished {
            let position = match self.slots[key].stage {
                Stage::Posted(Some(address)) => addresses.binary_search(&address).ok(),
                _ => None,
            };
            self.complete(key, Outcome::Aborted(position.and_then(|at| posted[at].take())));
        }
    }
}
