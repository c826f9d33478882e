//! The queue pair that owns the rings, and what its completions are of.

use std::fmt;

use super::memory::{IS_RECEIVE, IS_SIGNALLED, IS_WRITE, RingMemory, Span};
use super::receive_ring::{ReceiveRing, Received};
use super::send_ring::SendRing;
use crate::Error;
use crate::verbs::completion_queue::{RawCompletion, note_if_failed};
use crate::verbs::held::Returned;
use crate::verbs::{Buffer, Completion, Opcode, QueuePair, ledger, sys};

/// A queue pair with its rings. Nothing else may post receives to it, unless the layout has none.
pub struct Rings {
    /// First, so that it stops before the memory goes.
    pub(super) qp: QueuePair,
    pub(super) sends: SendRing,
    pub(super) receives: ReceiveRing,
    memory: RingMemory,
}

// SAFETY: every pointer in it is to memory that it owns, or is set anew before each use.
unsafe impl Send for Rings {}

/// What a completion was of, if not of a receive that has succeeded.
pub enum Outcome {
    /// The send or write with this tag has completed, and so have all before it.
    Sent(u64),
    /// A ring's work has failed or was flushed.
    Failed {
        opcode: Opcode,
        error: Error,
        is_flushed: bool,
    },
    /// Work that went through the ledger.
    Work(Completion),
    Nothing,
}

impl Rings {
    /// The queue pair must be in the memory's domain, and have no work yet.
    pub fn new(qp: QueuePair, memory: RingMemory) -> Self {
        let layout = memory.layout;
        let sends = SendRing::new(&qp, layout.send_slots, memory.span(layout.send_start()));
        Self { qp, sends, receives: ReceiveRing::new(layout, memory.span(0)), memory }
    }

    /// For all other work. That must leave the ring's places in the send queue free.
    #[inline]
    pub fn qp(&self) -> &QueuePair {
        &self.qp
    }

    /// Takes the next completion of its queue pair, if that is of a receive that has succeeded.
    #[inline]
    pub fn receive(&mut self, RawCompletion(raw): &RawCompletion) -> Option<Received<'_>> {
        (raw.wr_id >> u32::BITS == IS_RECEIVE >> u32::BITS && raw.status == sys::IBV_WC_SUCCESS)
            .then_some(())?;
        self.receives.complete(raw)
    }

    /// Takes any other.
    #[inline]
    pub fn complete(&mut self, completion: &mut RawCompletion) -> Outcome {
        note_if_failed(completion);
        let RawCompletion(raw) = completion;
        match raw.wr_id {
            id if ledger::knows(id) => ledger::settle(raw).map_or(Outcome::Nothing, Outcome::Work),
            _ if raw.status != sys::IBV_WC_SUCCESS => failure(raw),
            id if id & IS_SIGNALLED != 0 => self.sends.complete().map_or(Outcome::Nothing, Outcome::Sent),
            _ => Outcome::Nothing,
        }
    }

    /// Stops the device's work. Gives the queue pair if it was to be and could be `reset`, the memory if it is
    /// `reused`, and the buffers that the ledger still had.
    pub fn stop(self, reset: bool, reused: bool) -> (Option<QueuePair>, Option<RingMemory>, Vec<Buffer>) {
        let Self { mut qp, memory, .. } = self;
        let (qp, posted) = match reset.then(|| qp.reset()) {
            Some(Ok(posted)) => (Some(qp), posted),
            _ => (None, qp.into_buffers()),
        };
        let Span { start, len, .. } = memory.span(0);
        // SAFETY: the bytes are ours, nothing borrows them, and the device has stopped.
        let wipe = || unsafe { start.write_bytes(0, len) };
        (qp, reused.then(wipe).map(|()| memory), posted)
    }
}

#[cold]
fn failure(raw: &sys::ibv_wc) -> Outcome {
    let opcode = match raw.wr_id {
        id if id & IS_RECEIVE != 0 => Opcode::Receive,
        id if id & IS_WRITE != 0 => Opcode::Write,
        _ => Opcode::Send,
    };
    let completion = Completion::new(raw, 0, opcode, raw.wr_id as u32, Returned::default());
    let is_flushed = completion.is_flushed();
    completion
        .result()
        .map_or_else(|error| Outcome::Failed { opcode, error, is_flushed }, |()| Outcome::Nothing)
}

impl fmt::Debug for Rings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rings").field("qp", &self.qp).field("layout", &self.memory.layout).finish()
    }
}
