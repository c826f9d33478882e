//! The work that callers wait for, from its post until they have its outcome.

use crate::verbs::{Buffer, Completion, WorkError};

/// The index of a slot is the token of its work.
#[derive(Default)]
pub struct Operations {
    slots: Vec<Slot>,
    vacant: Vec<usize>,
}

enum Slot {
    Vacant,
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

pub fn address_of(buffer: &Buffer) -> usize {
    buffer.as_ptr().addr()
}

impl Operations {
    /// Calls `post` with a free token, and gives the slot if it succeeds.
    pub fn open(
        &mut self,
        buffer: Option<usize>,
        post: impl FnOnce(u64) -> Result<(), WorkError>,
    ) -> Result<usize, WorkError> {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::Vacant);
            self.slots.len() - 1
        });
        post(index as u64).inspect_err(|_| self.vacant.push(index))?;
        self.slots[index] = Slot::Posted(buffer);
        Ok(index)
    }

    pub fn complete(&mut self, completion: Completion) {
        let index = completion.token() as usize;
        match self.slots.get_mut(index) {
            Some(slot @ Slot::Posted(_)) => *slot = Slot::Done(Outcome::Completed(completion)),
            Some(Slot::Abandoned) => drop(self.vacate(index)),
            _ => {}
        }
    }

    pub fn take(&mut self, index: usize) -> Option<Outcome> {
        if matches!(self.slots[index], Slot::Done(_)) { self.vacate(index) } else { None }
    }

    pub fn abandon(&mut self, index: usize) {
        if self.take(index).is_none() {
            self.slots[index] = Slot::Abandoned;
        }
    }

    /// Ends all that is posted. Gives the buffers that belong to no waiting caller.
    pub fn abort(&mut self, mut posted: Vec<Buffer>) -> Vec<Buffer> {
        for slot in &mut self.slots {
            if let Slot::Posted(address) = *slot {
                let position = posted.iter().position(|buffer| Some(address_of(buffer)) == address);
                *slot = Slot::Done(Outcome::Aborted(position.map(|at| posted.swap_remove(at))));
            }
        }
        posted
    }

    fn vacate(&mut self, index: usize) -> Option<Outcome> {
        self.vacant.push(index);
        match std::mem::replace(&mut self.slots[index], Slot::Vacant) {
            Slot::Done(outcome) => Some(outcome),
            _ => None,
        }
    }
}
