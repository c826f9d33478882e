//! Handing work to a queue pair, and entering it in the ledger.
//!
//! A queue's page of the ledger stays locked from before the post until the entry is made, so no poll can look
//! for the entry too soon.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;

use super::held::{Entry, Extra, Held};
use super::ledger::{Lease, Page, Signal};
use super::receive::ReceiveQueue;
use super::request::{Prepared, Request, Rules, explain, explain_refusal};
use super::sys::{self, Zeroed};
use super::{Batch, Buffer, Local, Opcode, QueuePair, Work, WorkError};
use crate::cm::QpState;
use crate::sync::Guard;
use crate::{Error, ErrorKind, Result};

impl QueuePair {
    /// Starts a send, a write, a read or an atomic operation.
    ///
    /// Fails with [`ErrorKind::QueueFull`] while the send queue has no [space](Self::send_space), and
    /// with [`ErrorKind::Disconnected`] once the queue pair is known to have failed.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&self, work: Work<'_>) -> Result<(), WorkError> {
        // Either way its memory is taken, and nothing is left to drop. A destructor would keep it out of registers.
        let mut work = ManuallyDrop::new(work);
        match self.try_post(&mut work) {
            Ok(queued) => queued.map_err(WorkError::of_queued_work),
            Err(error) => Err(WorkError::new(error, work.take_held())),
        }
    }

    /// After the outer error `work` still has its memory. After the inner one, the ledger has.
    #[inline(always)]
    fn try_post(&self, work: &mut Work<'_>) -> Result<Result<()>> {
        let opcode = work.action.opcode();
        let mut request = Request::zeroed();
        let Prepared { len, mut second_half } = self.rules.prepare(work, self.send_lease, &mut request)?;
        let mut page = self.admit_send(opcode, 1)?;
        let signal = page.signal(work.signalled);
        request.raw.wr_id = page.next_id();
        let (last, places) = second_half.as_mut().map_or((&mut request.raw, 1), |half| (&mut half.raw, 2));
        last.wr_id = page.next_id();
        last.send_flags |=
            if signal == Signal::None { self.rules.forced_signal(len) } else { sys::IBV_SEND_SIGNALED };

        // SAFETY: the request suits this queue pair. Inline bytes are copied during the call, and all else that it
        // points to is recorded below.
        let outcome = unsafe { self.submit(&mut page, opcode, &mut request.raw) }?;
        let held = work.take_held();
        let slot = match held.region.as_ref().filter(|_| !opcode.fills()) {
            Some(source) => {
                source.add_sender(self.send_lease.number());
                page.record_unclaimed(places, signal, request.elements[0].addr)
            }
            None => page.record(places, signal),
        };
        slot.fill(Entry { token: work.token, opcode, len, held });
        Ok(outcome)
    }

    /// Starts all the work of `batch`, with one call to the device.
    ///
    /// One completion with `token` follows when all of it has finished, and
    /// [gives the batch back](super::Completion::take_batch). The batch needs as much
    /// [space](Self::send_space) as it has work. If it is refused, none has started, and the
    /// [error has it](WorkError::take_batch).
    pub fn post_batch(&self, token: u64, mut batch: Batch) -> Result<(), WorkError> {
        let hold = |batch: Batch| Held { extra: Some(Extra::Compound(batch.0)), ..Held::default() };
        let mut start = || {
            let (opcode, places) = batch.check_for(&self.rules, self.send_lease)?;
            // An iWARP queue has a place to spare, for the second half of a read.
            let mut page = self.admit_send(opcode, places - usize::from(places > batch.len()))?;
            let first = batch.chain(page.next_id(), self.number());
            // SAFETY: the requests suit this queue pair. The batch holds all that they point to, and is recorded below.
            let outcome =
                unsafe { self.submit(&mut page, opcode, first) }.inspect_err(|_| batch.unchain())?;
            Ok((page, opcode, places, outcome))
        };
        match start() {
            Ok((mut page, opcode, places, outcome)) => {
                batch.add_sender(self.send_lease.number());
                page.record_unclaimed(places as u16, Signal::Reported, u64::MAX).fill(Entry {
                    token,
                    opcode,
                    len: 0,
                    held: hold(batch),
                });
                outcome.map_err(WorkError::of_queued_work)
            }
            Err(error) => Err(WorkError::new(error, hold(batch))),
        }
    }

    /// The locked page, if the send queue takes work that needs `places`.
    #[inline(always)]
    fn admit_send(&self, opcode: Opcode, places: usize) -> Result<Guard<'static, Page>> {
        let operation = opcode.operation();
        self.rules.ops.check(operation)?;
        if self.is_before(QpState::ReadyToSend) {
            return Err(Error::new(
                ErrorKind::InvalidState,
                operation,
                "the queue pair is not connected yet",
            ));
        }
        let page = self.send_lease.page();
        page.admit(operation, places)?;
        Ok(page)
    }

    /// Calls the provider. After the inner error, work is in the queue all the same and may yet run.
    ///
    /// # Safety
    /// The chain must suit the queue pair. Unless the outer error is given, `page` must come to hold its memory.
    #[inline]
    unsafe fn submit(
        &self,
        page: &mut Page,
        opcode: Opcode,
        first: *mut sys::ibv_send_wr,
    ) -> Result<Result<()>> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the caller answers for the chain.
        let code = unsafe { (self.rules.ops.post_send)(self.raw(), first, &mut refused) };
        let Err(errno) = sys::check(code) else { return Ok(Ok(())) };
        match refused {
            _ if refused == first => Err(explain_refusal(opcode.operation(), errno)),
            // A failure that blames no request comes from the doorbell.
            _ if refused.is_null() => Ok(Err(explain(opcode.operation(), errno))),
            _ => Ok(Err(chain_was_cut(page, opcode, errno))),
        }
    }

    /// Offers `memory` for one message from the peer. The completion repeats `token`.
    ///
    /// `()` takes an empty message, or a write with immediate data. Borrowed bytes are refused.
    #[doc(alias = "ibv_post_recv", alias = "rdma_post_recv")]
    #[inline]
    pub fn post_receive(&self, token: u64, memory: impl Into<Local<'static>>) -> Result<(), WorkError> {
        self.post_one_receive(token, memory.into().0)
    }

    /// Offers each of `buffers` for one message, in order, with few calls to the device. Their completions
    /// repeat `token`.
    ///
    /// After an error, `buffers` has those that were not posted.
    pub fn post_receives(&self, token: u64, buffers: &mut Vec<Buffer>) -> Result<()> {
        self.post_receive_chains(token, buffers)
    }
}

/// The signalled end of the chain is missing, so nothing will ever free its places.
#[cold]
fn chain_was_cut(page: &mut Page, opcode: Opcode, errno: i32) -> Error {
    page.failed = true;
    let cause =
        "the device took only part of the work; reset or destroy the queue pair to get its buffers back";
    Error::os(opcode.operation(), errno).because(ErrorKind::Disconnected, cause)
}

impl Batch {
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
        Ok(Self::empty(qp.rules, qp.send_lease, capacity))
    }
}

impl ReceiveQueue for QueuePair {
    #[inline]
    fn rules(&self) -> &Rules {
        &self.rules
    }

    #[inline]
    fn lease(&self) -> Lease {
        self.receive_lease
    }

    #[inline]
    fn objection(&self) -> Option<&'static str> {
        if self.shared_receive_queue().is_some() {
            Some("the queue pair uses a shared receive queue; post there")
        } else if self.is_before(QpState::Init) {
            Some("the queue pair is still in the reset state; move it to Init first")
        } else {
            None
        }
    }

    #[inline]
    unsafe fn call(&self, first: *mut sys::ibv_recv_wr, refused: &mut *mut sys::ibv_recv_wr) -> c_int {
        // SAFETY: the queue pair is alive, and the caller answers for the chain.
        unsafe { (self.rules.ops.post_recv)(self.raw(), first, refused) }
    }
}
