//! The work that callers wait for, from its post until they have its outcome.

use slab::Slab;

use crate::net::queues::address_of;
use crate::verbs::{Buffer, Completion};

#[derive(Default)]
pub struct Operations {
    slots: Slab<Slot>,
    /// Whether a send or a write has failed whose outcome nobody took.
    has_lost_failure: bool,
}

struct Slot {
    /// Whether it changes something at the peer.
    is_outgoing: bool,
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
            Stage::Done(Outcome::Completed(completion)) => self.is_outgoing && !completion.is_success(),
            Stage::Done(Outcome::Aborted(_)) => self.is_outgoing,
            Stage::Posted(_) | Stage::Abandoned => false,
        }
    }
}

impl Operations {
    /// The key that the next [`Self::insert`] gives.
    pub fn next_key(&self) -> usize {
        self.slots.vacant_key()
    }

    pub fn insert(&mut self, buffer_address: Option<usize>, is_outgoing: bool) -> usize {
        self.slots.insert(Slot { is_outgoing, stage: Stage::Posted(buffer_address) })
    }

    pub fn complete(&mut self, key: usize, outcome: Outcome) {
        let Some(slot) = self.slots.get_mut(key) else { return };
        if matches!(std::mem::replace(&mut slot.stage, Stage::Done(outcome)), Stage::Abandoned) {
            self.abandon(key);
        }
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

    /// Ends all that is posted. Gives the buffers that belong to no waiting caller.
    pub fn abort(&mut self, mut posted: Vec<Buffer>) -> Vec<Buffer> {
        let unfinished: Vec<_> =
            self.slots.iter().map(|(key, _)| key).filter(|&key| !self.is_done(key)).collect();
        if unfinished.is_empty() {
            return posted;
        }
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
        posted.into_iter().flatten().collect()
    }
}
