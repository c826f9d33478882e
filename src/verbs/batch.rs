//! Work that is posted together, and completes together.

use std::{fmt, ptr};

use super::ledger::{self, Entry, Lease};
use super::local::Memory;
use super::request::{Request, Rules};
use super::sys::{self, Zeroed};
use super::{Completion, Opcode, QueuePair, Work, WorkError};
use crate::{Error, ErrorKind, Result};

const POST: &str = "post the batch";

/// Work for one queue pair that takes one call to the device, and gives one completion.
///
/// It moves into [`post_batch`](QueuePair::post_batch) with its buffers, and comes back in the completion.
/// [`drain`](Self::drain) then says what happened to each piece of work, and leaves it ready for more.
///
/// ```no_run
/// # use ucma::verbs::*;
/// # fn next(_: &CompletionQueue) -> Completion { unimplemented!() }
/// fn write_all(qp: &QueuePair, blocks: Vec<(Buffer, RemoteRegion)>) -> ucma::Result<Vec<Buffer>> {
///     let mut batch = Batch::new(qp, blocks.len())?;
///     for (buffer, target) in blocks {
///         batch.push(Work::write(buffer, target))?;
///     }
///     qp.post_batch(0, batch)?;
///
///     let mut completion = next(qp.send_cq());
///     completion.result()?;
///     let mut batch = completion.take_batch().expect("it was a batch");
///     Ok(batch.drain().filter_map(Completion::into_buffer).collect())
/// }
/// ```
#[doc(alias = "doorbell", alias = "chain")]
pub struct Batch(Box<Contents>);

struct Contents {
    rules: Rules,
    queue: Lease,
    /// Never grows, because the requests point into it.
    items: Vec<Item>,
    /// Copies of borrowed bytes, `max_inline` for each item. Made at first use.
    inline: Box<[u8]>,
    capacity: usize,
    /// How many more places of the queue its work may take. 0 from its post until it is drained.
    room: isize,
    has_read: bool,
    /// `None` until it is posted.
    outcome: Option<Outcome>,
}

struct Item {
    request: Request,
    entry: Entry,
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    qp_number: u32,
    /// This many items from the start are known to have succeeded, once the last has completed.
    succeeded: usize,
    /// The failure for which the rest was flushed.
    cause: Option<Failure>,
}

#[derive(Clone, Copy)]
struct Failure {
    index: usize,
    status: u32,
    vendor_code: u32,
}

// SAFETY: the pointers in the requests lead to what the batch owns, and only a post, which owns the batch, uses
// them.
unsafe impl Send for Contents {}
// SAFETY: as above.
unsafe impl Sync for Contents {}

impl Batch {
    /// The most work in one batch.
    pub const MAX_CAPACITY: usize = ledger::MAX_CHAIN;

    /// An empty batch for `capacity` pieces of work on `qp`, until that is reset.
    ///
    /// The capacity is at most the send depth. Keep it to half of that to have two batches in flight, or if you
    /// also post [unsignalled](Work::unsignalled) work, which can hold the other half.
    pub fn new(qp: &QueuePair, capacity: usize) -> Result<Self> {
        const CREATE: &str = "create a batch";
        let most = Self::MAX_CAPACITY.min(qp.send_depth() as usize);
        if qp.is_datagram() {
            return Err(Error::new(ErrorKind::Unsupported, CREATE, "datagrams are posted one at a time"));
        }
        if !(1..=most).contains(&capacity) {
            let cause = format!("the capacity is {capacity}, and this queue pair allows 1 to {most}");
            return Err(Error::new(ErrorKind::InvalidInput, CREATE, cause));
        }
        Ok(Self(Box::new(Contents {
            rules: qp.rules,
            queue: qp.send_lease,
            items: Vec::with_capacity(capacity),
            inline: Box::default(),
            capacity,
            room: capacity as isize,
            has_read: false,
            outcome: None,
        })))
    }

    /// Checks `work` as a post would, and adds it. Borrowed bytes are copied.
    ///
    /// Fails with [`ErrorKind::QueueFull`] if the batch [is full](Self::is_full).
    #[inline(always)]
    pub fn push(&mut self, work: Work<'_>) -> Result<(), WorkError> {
        let contents = &mut *self.0;
        if contents.room <= 0 {
            return Err(WorkError::new(contents.no_room(), work.local.give_back()));
        }
        let borrowed = if let Memory::Inline(bytes) = work.local { Some(bytes) } else { None };
        let index = contents.items.len();
        // SAFETY: each item takes room, so `index` is within the capacity. The item is counted only when both
        // its fields are written, and until then owns nothing.
        unsafe {
            let item = contents.items.as_mut_ptr().add(index);
            (&raw mut (*item).request).write(Request::empty());
            let request = &mut (*item).request;
            let entry = contents.rules.prepare(work.signalled(), contents.queue, request)?;
            request.last().next =
                item.add(1).wrapping_byte_add(std::mem::offset_of!(Item, request.raw)).cast();
            contents.room -= entry.places as isize;
            contents.has_read |= entry.opcode.fills();
            (&raw mut (*item).entry).write(entry);
            contents.items.set_len(index + 1);
        }
        if let Some(bytes) = borrowed {
            contents.copy_inline(index, bytes);
        }
        Ok(())
    }

    /// How many pieces of work it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.items.len()
    }

    /// Whether it has no work.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.items.is_empty()
    }

    /// Whether it takes no more work. On iWARP a read of 32 bytes or fewer can count twice.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.room <= 0
    }

    /// Empties it, and gives the outcome and the buffers of each piece of work, in order.
    ///
    /// After a failure, the work before it has succeeded and the rest is [flushed](Completion::is_flushed).
    /// Work that was never posted counts as flushed too.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Completion> + '_ {
        let contents = &mut *self.0;
        let outcome = contents.restart();
        let items = contents.items.drain(..).enumerate();
        items.map(move |(index, item)| Completion::of_work(&outcome.of(index), item.entry))
    }

    /// Empties it, and drops any buffers.
    #[inline]
    pub fn clear(&mut self) {
        self.0.restart();
        self.0.items.clear();
    }

    /// If it can be posted to `qp`, the kind of its last work and the places that it takes.
    pub(super) fn check_for(&self, qp: &QueuePair) -> Result<(Opcode, usize)> {
        let contents = &*self.0;
        let (kind, cause) = match contents.items.last() {
            _ if contents.outcome.is_some() => return Err(contents.no_room()),
            _ if contents.queue != qp.send_lease || contents.rules.domain != qp.rules.domain => {
                (ErrorKind::InvalidInput, "it was made for another queue pair, or before a reset")
            }
            None => (ErrorKind::InvalidInput, "it is empty"),
            Some(last) => {
                return Ok((last.entry.opcode, (contents.capacity as isize - contents.room) as usize));
            }
        };
        Err(Error::new(kind, POST, cause))
    }

    /// Makes its requests one chain, whose last is signalled and has `id`, and gives the first.
    pub(super) fn chain(&mut self, id: u64, qp_number: u32) -> *mut sys::ibv_send_wr {
        let contents = &mut *self.0;
        for (before_last, item) in contents.items.iter_mut().rev().enumerate() {
            item.request.set_id(ledger::chain_id(id, before_last));
        }
        // Soft-iWARP would complete a write ahead of an earlier read.
        let must_wait = contents.has_read && contents.rules.is_iwarp;
        if let Some(Item { request, entry }) = contents.items.last_mut() {
            let fence = if must_wait && !entry.opcode.fills() { sys::IBV_SEND_FENCE } else { 0 };
            request.last().send_flags |= sys::IBV_SEND_SIGNALED | fence;
            request.last().next = ptr::null_mut();
        }
        contents.outcome = Some(Outcome { qp_number, succeeded: contents.items.len(), cause: None });
        contents.room = 0;
        contents.items.first_mut().map_or(ptr::null_mut(), |item| &raw mut item.request.raw)
    }

    /// Undoes [`chain`](Self::chain), for a batch that the device refused.
    pub(super) fn unchain(&mut self) {
        let contents = &mut *self.0;
        let end = contents.items.as_mut_ptr_range().end;
        if let Some(item) = contents.items.last_mut() {
            item.request.last().send_flags &= !sys::IBV_SEND_SIGNALED;
            item.request.last().next = end.wrapping_byte_add(std::mem::offset_of!(Item, request.raw)).cast();
        }
        let places: isize = contents.items.iter().map(|item| item.entry.places as isize).sum();
        (contents.room, contents.outcome) = (contents.capacity as isize - places, None);
    }

    /// Records that the work `before_last` places from the end has failed. Failures must come in the device's
    /// order. Gives `false` if there is no such work.
    pub(super) fn note_failure(&mut self, before_last: usize, raw: &sys::ibv_wc) -> bool {
        let index = self.len().checked_sub(before_last + 1);
        let (Some(index), Some(outcome)) = (index, &mut self.0.outcome) else { return false };
        if outcome.cause.is_none() && raw.status != sys::IBV_WC_WR_FLUSH_ERR {
            outcome.cause = Some(Failure { index, status: raw.status, vendor_code: raw.vendor_err });
        }
        // A flush alone proves nothing of the unsignalled work before it.
        outcome.succeeded = if outcome.cause.is_some() { outcome.succeeded.min(index) } else { 0 };
        true
    }

    /// Takes note that its last work has completed. Gives the status, kind and length of the work that speaks
    /// for all: the one that failed, or else the last.
    pub(super) fn finish(&mut self) -> Option<(sys::ibv_wc, Opcode, u32)> {
        let contents = &mut *self.0;
        if contents.has_read {
            contents.items.iter_mut().for_each(|item| item.entry.held.release_claims());
        }
        let outcome = contents.outcome?;
        let index = outcome.cause.map_or(contents.items.len().checked_sub(1)?, |failure| failure.index);
        let entry = &contents.items.get(index)?.entry;
        Some((outcome.of(index), entry.opcode, entry.len))
    }
}

impl Contents {
    /// Makes it ready for new work, once the items are removed.
    #[inline]
    fn restart(&mut self) -> Outcome {
        (self.room, self.has_read) = (self.capacity as isize, false);
        self.outcome.take().unwrap_or_default()
    }

    #[cold]
    fn no_room(&self) -> Error {
        if self.outcome.is_some() {
            return Error::new(ErrorKind::InvalidState, "reuse the batch", "it has finished; drain it first");
        }
        let cause = format!("it is full, at its capacity of {}", self.capacity);
        Error::new(ErrorKind::QueueFull, "add to the batch", cause)
    }

    fn copy_inline(&mut self, index: usize, bytes: &[u8]) {
        let stride = self.rules.max_inline as usize;
        if self.inline.is_empty() {
            self.inline = vec![0; self.capacity * stride].into();
        }
        let copy = &mut self.inline[index * stride..][..bytes.len()];
        copy.copy_from_slice(bytes);
        self.items[index].request.set_inline_source(copy);
    }
}

impl Outcome {
    /// What the device would have reported of one item.
    #[inline(always)]
    fn of(&self, index: usize) -> sys::ibv_wc {
        let (status, vendor_err) = match self.cause {
            _ if index < self.succeeded => (sys::IBV_WC_SUCCESS, 0),
            Some(failure) if failure.index == index => (failure.status, failure.vendor_code),
            _ => (sys::IBV_WC_WR_FLUSH_ERR, 0),
        };
        sys::ibv_wc { status, vendor_err, qp_num: self.qp_number, ..Zeroed::zeroed() }
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).field("capacity", &self.0.capacity).finish()
    }
}
