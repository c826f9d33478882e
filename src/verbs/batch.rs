//! Work that is posted together, and completes together.

use std::mem::ManuallyDrop;
use std::{fmt, ptr};

use super::held::{Compound, Entry};
use super::ledger::{self, Lease};
use super::local::Memory;
use super::region::Claim;
use super::request::{Prepared, Request, Rules};
use super::sys::{self, Zeroed};
use super::{Buffer, Completion, Opcode, Work, WorkError};
use crate::{Error, ErrorKind, Result};

const POST: &str = "post the batch";

/// Work for one queue pair that takes one call to the device, and gives one completion.
///
/// It moves into [`post_batch`](super::QueuePair::post_batch) with its buffers, and comes back in the completion.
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
pub struct Batch(pub(super) Box<Contents>);

pub(super) struct Contents {
    rules: Rules,
    queue: Lease,
    /// One for each piece of work that it can hold. Each leads to the next, so they never move.
    requests: Box<[Request]>,
    entries: Vec<Entry>,
    /// The second halves of split reads, by the index of their first.
    halves: Vec<(usize, Box<Request>)>,
    /// Copies of borrowed bytes, `max_inline` for each request. Made at first use.
    inline: Box<[u8]>,
    /// How many entries it takes. Less for each split read, and 0 from its post until it is drained.
    limit: usize,
    has_read: bool,
    /// Of the parts of regions that it sends, once somebody has asked.
    source_claims: Vec<Claim>,
    /// Whether its entries hold more than regions.
    holds_more: bool,
    /// `None` until it is posted.
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    qp_number: u32,
    /// This many entries from the start are known to have succeeded, once the last has completed.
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

    pub(super) fn empty(rules: Rules, queue: Lease, capacity: usize) -> Self {
        let mut contents = Box::new(Contents {
            rules,
            queue,
            requests: (0..capacity).map(|_| Request::zeroed()).collect(),
            entries: Vec::with_capacity(capacity),
            halves: Vec::new(),
            inline: Box::default(),
            limit: capacity,
            has_read: false,
            source_claims: Vec::new(),
            holds_more: false,
            outcome: None,
        });
        (0..capacity).for_each(|index| contents.requests[index].raw.next = contents.after(index));
        Self(contents)
    }

    /// Checks `work` as a post would, and adds it. Borrowed bytes are copied.
    ///
    /// Fails with [`ErrorKind::QueueFull`] if the batch [is full](Self::is_full).
    #[inline(always)]
    pub fn push(&mut self, work: Work<'_>) -> Result<(), WorkError> {
        // Either way its memory is taken, and nothing is left to drop. A destructor would keep it out of registers.
        let mut work = ManuallyDrop::new(work.signalled());
        match self.0.push(&mut work) {
            Ok(()) => Ok(()),
            Err(error) => Err(WorkError::new(error, work.take_held())),
        }
    }

    /// How many pieces of work it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.entries.len()
    }

    /// Whether it has no work.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.entries.is_empty()
    }

    /// Whether it takes no more work. On iWARP a read of 32 bytes or fewer can count twice.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= self.0.limit
    }

    /// Empties it, and gives the outcome and the buffers of each piece of work, in order.
    ///
    /// After a failure, the work before it has succeeded and the rest is [flushed](Completion::is_flushed).
    /// Work that was never posted counts as flushed too.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Completion> + '_ {
        let outcome = self.0.restart();
        let entries = self.0.entries.drain(..).enumerate();
        entries.map(move |(index, Entry { token, opcode, len, mut held })| {
            let raw = outcome.of(index);
            if opcode.fills() {
                held.set_filled(Completion::filled_len(&raw, opcode, len));
            }
            Completion::new(&raw, token, opcode, len, held.give_back())
        })
    }

    /// Empties it, and drops any buffers.
    pub fn clear(&mut self) {
        let holds_more = self.0.holds_more;
        self.0.restart();
        if holds_more {
            return self.0.entries.clear();
        }
        let entries = ptr::from_mut(&mut self.0.entries[..]);
        // SAFETY: the entries stay where they are, and nothing else reaches them once the vector is empty. That
        // comes first, so that a destructor which panics leaves no work behind without its memory.
        unsafe {
            self.0.entries.set_len(0);
            (*entries).iter_mut().for_each(|entry| ptr::drop_in_place(&raw mut entry.held.region));
        }
    }

    /// If it can be posted to `queue`, the kind of its last work and the places that it takes.
    pub(super) fn check_for(&self, rules: &Rules, queue: Lease) -> Result<(Opcode, usize)> {
        let contents = &*self.0;
        let cause = match contents.entries.last() {
            _ if contents.outcome.is_some() => return Err(contents.no_room()),
            _ if contents.queue != queue || contents.rules.domain != rules.domain => {
                "it was made for another queue pair, or before a reset"
            }
            None => "it is empty",
            Some(last) => return Ok((last.opcode, self.len() + contents.halves.len())),
        };
        Err(Error::new(ErrorKind::InvalidInput, POST, cause))
    }

    /// Ends the chain at its last work, which is signalled and has `id`, and gives the first request.
    pub(super) fn chain(&mut self, mut id: u64, qp_number: u32) -> *mut sys::ibv_send_wr {
        let contents = &mut *self.0;
        let len = contents.entries.len();
        for request in contents.requests[..len].iter_mut().rev() {
            request.raw.wr_id = id;
            id = ledger::previous_id(id);
        }
        for (index, half) in &mut contents.halves {
            half.raw.wr_id = contents.requests[*index].raw.wr_id;
        }
        // Soft-iWARP would complete a write ahead of an earlier read.
        let must_wait =
            contents.has_read && contents.rules.is_iwarp && !contents.entries[len - 1].opcode.fills();
        let last = contents.last_request();
        last.send_flags |= sys::IBV_SEND_SIGNALED | if must_wait { sys::IBV_SEND_FENCE } else { 0 };
        last.next = ptr::null_mut();
        (contents.limit, contents.outcome) = (0, Some(Outcome { qp_number, succeeded: len, cause: None }));
        &raw mut contents.requests[0].raw
    }

    /// Tells the regions that it sends from of its queue.
    pub(super) fn add_sender(&self, queue: u32) {
        let regions = self.0.entries.iter().filter_map(|entry| entry.held.region.as_ref());
        regions.for_each(|region| region.add_sender(queue));
    }

    /// Undoes [`chain`](Self::chain), for a batch that the device refused.
    pub(super) fn unchain(&mut self) {
        let contents = &mut *self.0;
        contents.reopen();
        (contents.limit, contents.outcome) = (contents.requests.len() - contents.halves.len(), None);
    }
}

impl Contents {
    /// After an error, `work` still has its memory.
    #[inline(always)]
    fn push(&mut self, work: &mut Work<'_>) -> Result<()> {
        let index = self.entries.len();
        if index >= self.limit {
            return Err(self.no_room());
        }
        // SAFETY: the limit is never above the number of requests, which is the capacity of the entries.
        let request = unsafe { self.requests.get_unchecked_mut(index) };
        let Prepared { len, second_half } = self.rules.prepare(work, self.queue, request)?;
        request.raw.send_flags |= self.rules.forced_signal(len);
        if let Memory::Inline(bytes) = work.local {
            self.copy_inline(index, bytes);
        }
        if let Some(half) = second_half {
            self.halves.push((index, half));
            self.limit -= 1;
        }
        let opcode = work.action.opcode();
        self.has_read |= opcode.fills();
        let entry = Entry { token: work.token, opcode, len, held: work.take_held() };
        self.holds_more |= !entry.held.is_region_at_most();
        // SAFETY: as above.
        unsafe {
            self.entries.as_mut_ptr().add(index).write(entry);
            self.entries.set_len(index + 1);
        }
        Ok(())
    }

    #[cold]
    fn no_room(&self) -> Error {
        if self.outcome.is_some() {
            return Error::new(ErrorKind::InvalidState, "reuse the batch", "it has finished; drain it first");
        }
        let cause = format!("it is full, at its capacity of {}", self.requests.len());
        Error::new(ErrorKind::QueueFull, "add to the batch", cause)
    }

    fn copy_inline(&mut self, index: usize, bytes: &[u8]) {
        let stride = self.rules.max_inline as usize;
        if self.inline.is_empty() {
            self.inline = vec![0; self.requests.len() * stride].into();
        }
        let copy = &mut self.inline[index * stride..][..bytes.len()];
        copy.copy_from_slice(bytes);
        self.requests[index].elements[0].addr = copy.as_ptr().expose_provenance() as u64;
    }

    /// The request that follows that of entry `index`.
    fn after(&mut self, index: usize) -> *mut sys::ibv_send_wr {
        self.requests.get_mut(index + 1).map_or(ptr::null_mut(), |request| &raw mut request.raw)
    }

    /// The end of the chain of a batch that is not empty.
    fn last_request(&mut self) -> &mut sys::ibv_send_wr {
        let last = self.entries.len() - 1;
        match self.halves.last_mut() {
            Some((index, half)) if *index == last => &mut half.raw,
            _ => &mut self.requests[last].raw,
        }
    }

    /// Lets the chain of a posted batch go on past its last work.
    fn reopen(&mut self) {
        let next = self.after(self.entries.len() - 1);
        let last = self.last_request();
        (last.next, last.send_flags) = (next, last.send_flags & !sys::IBV_SEND_SIGNALED);
    }

    /// Makes it ready for new work, once the entries are removed.
    fn restart(&mut self) -> Outcome {
        if self.outcome.is_some() {
            self.reopen();
        }
        while let Some((index, _)) = self.halves.pop() {
            self.requests[index].raw.next = self.after(index);
        }
        (self.limit, self.has_read, self.holds_more) = (self.requests.len(), false, false);
        self.outcome.take().unwrap_or_default()
    }
}

impl Compound for Contents {
    fn note_failure(&mut self, before_last: usize, raw: &sys::ibv_wc) -> bool {
        let index = self.entries.len().checked_sub(before_last + 1);
        let (Some(index), Some(outcome)) = (index, &mut self.outcome) else { return false };
        if outcome.cause.is_none() && raw.status != sys::IBV_WC_WR_FLUSH_ERR {
            outcome.cause = Some(Failure { index, status: raw.status, vendor_code: raw.vendor_err });
        }
        // A flush alone proves nothing of the unsignalled work before it.
        outcome.succeeded = if outcome.cause.is_some() { outcome.succeeded.min(index) } else { 0 };
        true
    }

    fn summary(&self) -> Option<(sys::ibv_wc, Opcode, u32)> {
        let outcome = self.outcome?;
        let index = outcome.cause.map_or(self.entries.len().checked_sub(1)?, |failure| failure.index);
        let entry = self.entries.get(index)?;
        Some((outcome.of(index), entry.opcode, outcome.cause.map_or(0, |_| entry.len)))
    }

    fn claim_sources(&mut self) {
        let sources = self.entries.iter().zip(&self.requests);
        self.source_claims
            .extend(sources.filter_map(|(entry, request)| entry.source_claim(request.elements[0].addr)));
    }

    fn release(&mut self) {
        self.source_claims.clear();
        // One that was refused keeps its claims, to be posted again.
        if self.holds_more && self.outcome.is_some() {
            self.entries.iter_mut().for_each(|entry| entry.held.release());
        }
    }

    fn into_buffers(self: Box<Self>) -> Vec<Buffer> {
        Batch(self).drain().flat_map(|mut done| done.take_buffers()).collect()
    }
}

impl Completion {
    /// Takes the batch, if this is the completion of one.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.returned.take_compound().map(Batch)
    }
}

impl WorkError {
    /// Takes the batch that was refused, which can be posted again.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.returned.take_compound().map(Batch)
    }
}

impl Outcome {
    /// What the device would have reported of one entry.
    #[inline]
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
        self.0.fmt(f)
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("len", &self.entries.len())
            .field("capacity", &self.requests.len())
            .finish()
    }
}
