//! Handing work to the device, and entering it in the ledger.
//!
//! A queue's page of the ledger stays locked from before the post until the entry is made, so no poll can look
//! for the entry too soon.

use std::ffi::c_int;
use std::sync::MutexGuard;
use std::{array, ptr};

use super::ledger::{Entry, Lease, Page};
use super::local::{Held, Memory};
use super::request::{Request, Rules};
use super::sys::{self, Zeroed};
use super::{Batch, Buffer, Device, Local, Opcode, QueuePair, Work, WorkError, diagnosis};
use crate::cm::QpState;
use crate::{Error, ErrorKind, Result};

const RECEIVE: &str = "receive";

/// The most receives in one call to the provider.
const RECEIVE_CHAIN: usize = 16;

type PostSend =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> c_int;

impl QueuePair {
    /// Starts a send, a write, a read or an atomic operation.
    ///
    /// Fails with [`ErrorKind::QueueFull`] while the send queue has no [space](Self::send_space), and
    /// with [`ErrorKind::Disconnected`] once the queue pair is known to have failed.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn post(&self, work: Work<'_>) -> Result<(), WorkError> {
        let mut request = Request::empty();
        let entry = self.rules.prepare(work, self.send_lease, &mut request)?;
        let (post_send, mut page) = match self.admit_send(entry.opcode, 1) {
            Ok(admitted) => admitted,
            Err(error) => return Err(WorkError::new(error, entry.held.give_back())),
        };
        let signalled = entry.reported || page.needs_signal();
        request.last().send_flags |= if signalled { sys::IBV_SEND_SIGNALED } else { 0 };
        request.set_id(page.next_id());

        let mut refused = ptr::null_mut();
        // SAFETY: the request suits this queue pair. Inline bytes are copied during the call, and `entry` holds
        // all else that it points to.
        let code = unsafe { post_send(self.raw(), &mut request.raw, &mut refused) };
        if let Err(errno) = sys::check(code) {
            return Err(send_failed(page, entry, signalled, errno, Refusal::of(refused, &request.raw)));
        }
        page.record(entry, signalled);
        Ok(())
    }

    /// Starts all the work of `batch`, with one call to the device.
    ///
    /// One completion with `token` follows when all of it has finished, and
    /// [gives the batch back](super::Completion::take_batch). The batch needs as much
    /// [space](Self::send_space) as it has work. If it is refused, none has started, and the
    /// [error has it](WorkError::take_batch).
    pub fn post_batch(&self, token: u64, mut batch: Batch) -> Result<(), WorkError> {
        let admitted = batch.check_for(self).and_then(|(opcode, places)| {
            // An iWARP queue has a place to spare, for the second half of a read.
            let needed = places - usize::from(places > batch.len());
            Ok((opcode, places, self.admit_send(opcode, needed)?))
        });
        let (opcode, places, (post_send, mut page)) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => return Err(WorkError::new(error, Held::Batch(batch).give_back())),
        };
        let first = batch.chain(page.next_id(), self.number());

        let mut refused = ptr::null_mut();
        // SAFETY: the requests suit this queue pair, and the batch holds all that they point to.
        let code = unsafe { post_send(self.raw(), first, &mut refused) };
        let (outcome, refusal) = (sys::check(code), Refusal::of(refused, first));
        if outcome.is_err() && refusal == Refusal::All {
            batch.unchain();
        }
        let (places, held) = (places as u16, Held::Batch(batch));
        let entry = Entry { token, opcode, len: 0, places, reported: true, held, _path: None };
        if let Err(errno) = outcome {
            return Err(send_failed(page, entry, true, errno, refusal));
        }
        page.record(entry, true);
        Ok(())
    }

    /// The provider's function and the locked page, if the send queue takes work that needs `places`.
    #[inline(always)]
    fn admit_send(&self, opcode: Opcode, places: usize) -> Result<(PostSend, MutexGuard<'_, Page>)> {
        let operation = opcode.operation();
        let device = self.device();
        let post_send =
            device.ops(operation)?.post_send.ok_or_else(|| explain(operation, libc::EOPNOTSUPP))?;
        if self.is_before(QpState::ReadyToSend) {
            return Err(Error::new(
                ErrorKind::InvalidState,
                operation,
                "the queue pair is not connected yet",
            ));
        }
        let page = device.ledger().page(self.send_lease);
        admit(&page, operation, places)?;
        Ok((post_send, page))
    }

    /// Offers `memory` for one message from the peer. The completion repeats `token`.
    ///
    /// `()` takes an empty message, or a write with immediate data. Borrowed bytes are refused.
    #[doc(alias = "ibv_post_recv", alias = "rdma_post_recv")]
    #[inline(always)]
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

/// How much of a chain a failed post left out of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusal {
    All,
    Part,
    /// The failure blames no request, and so comes from the doorbell.
    Nothing,
}

impl Refusal {
    #[inline(always)]
    fn of(refused: *const sys::ibv_send_wr, first: *const sys::ibv_send_wr) -> Self {
        match refused {
            _ if refused == first => Self::All,
            _ if refused.is_null() => Self::Nothing,
            _ => Self::Part,
        }
    }
}

#[cold]
fn send_failed(
    mut page: MutexGuard<'_, Page>,
    entry: Entry,
    signalled: bool,
    errno: i32,
    refusal: Refusal,
) -> WorkError {
    let operation = entry.opcode.operation();
    if refusal == Refusal::All {
        drop(page);
        return WorkError::new(explain_refusal(operation, errno), entry.held.give_back());
    }
    // What is in the queue may yet run, so its memory cannot be given back.
    page.record(entry, signalled);
    if refusal == Refusal::Nothing {
        return WorkError::of_queued_work(explain(operation, errno));
    }
    // The signalled end of the chain is missing, so nothing will ever free its places.
    page.failed = true;
    let cause =
        "the device took only part of the work; reset or destroy the queue pair to get its buffers back";
    WorkError::of_queued_work(Error::os(operation, errno).because(ErrorKind::Disconnected, cause))
}

/// A queue pair's own receive queue, or a shared one.
pub(super) trait ReceiveQueue {
    fn device(&self) -> &Device;

    fn rules(&self) -> &Rules;

    fn lease(&self) -> Lease;

    /// Why it takes no receives now.
    fn objection(&self) -> Option<&'static str>;

    /// Calls the provider. Gives `None` if that has no such function.
    ///
    /// # Safety
    /// The chain must suit the queue, and the ledger must come to hold the memory of all that is posted.
    unsafe fn call(
        &self,
        ops: &sys::ibv_context_ops,
        first: *mut sys::ibv_recv_wr,
        refused: &mut *mut sys::ibv_recv_wr,
    ) -> Option<c_int>;

    #[inline(always)]
    fn admit_receive(&self) -> Result<(&sys::ibv_context_ops, MutexGuard<'_, Page>)> {
        let device = self.device();
        let ops = device.ops(RECEIVE)?;
        if let Some(cause) = self.objection() {
            return Err(Error::new(ErrorKind::InvalidState, RECEIVE, cause));
        }
        let page = device.ledger().page(self.lease());
        admit(&page, RECEIVE, 1)?;
        Ok((ops, page))
    }

    #[inline(always)]
    fn post_one_receive(&self, token: u64, memory: Memory<'_>) -> Result<(), WorkError> {
        let (rules, mut element) = (self.rules(), sys::ibv_sge::zeroed());
        let len = memory.extent(true).len;
        let mut held = rules.hold(Opcode::Receive, memory, len, self.lease(), &mut element)?;
        let (ops, mut page) = match self.admit_receive() {
            Ok(admitted) => admitted,
            Err(error) => return Err(WorkError::new(error, held.give_back())),
        };
        let (sg_list, num_sge) = rules.elements(Opcode::Receive, &mut held, &mut element, len as u32);
        let mut request = sys::ibv_recv_wr { wr_id: page.next_id(), next: ptr::null_mut(), sg_list, num_sge };

        // SAFETY: the request was checked, and its memory is recorded below.
        let code = unsafe { self.call(ops, &mut request, &mut ptr::null_mut()) };
        if let Err(errno) = sys::check(code.unwrap_or(libc::EOPNOTSUPP)) {
            drop(page);
            return Err(WorkError::new(explain_refusal(RECEIVE, errno), held.give_back()));
        }
        page.record(Entry::receive(token, len as u32, held), true);
        Ok(())
    }

    fn post_receive_chains(&self, token: u64, buffers: &mut Vec<Buffer>) -> Result<()> {
        buffers
            .iter()
            .try_for_each(|buffer| buffer.location().0.check_domain(RECEIVE, self.rules().domain))?;
        // Reversed, so that taking the first and putting it back are both cheap.
        buffers.reverse();
        let mut outcome = Ok(());
        while outcome.is_ok() && !buffers.is_empty() {
            outcome = self.post_receive_chain(token, buffers);
        }
        buffers.reverse();
        outcome
    }

    /// Posts at least one of `buffers`, from the last towards the first.
    #[inline]
    fn post_receive_chain(&self, token: u64, buffers: &mut Vec<Buffer>) -> Result<()> {
        let (ops, mut page) = self.admit_receive()?;
        let count = buffers.len().min(page.space()).min(RECEIVE_CHAIN);
        let mut links: [(sys::ibv_recv_wr, sys::ibv_sge); RECEIVE_CHAIN] =
            array::from_fn(|_| (Zeroed::zeroed(), Zeroed::zeroed()));
        let (mut first, mut previous) = (ptr::null_mut(), None::<&mut sys::ibv_recv_wr>);
        for ((request, element), buffer) in links.iter_mut().zip(buffers.drain(buffers.len() - count..).rev())
        {
            let (registration, start) = buffer.location();
            let (addr, length) = (start.as_ptr().expose_provenance() as u64, buffer.capacity() as u32);
            *element = sys::ibv_sge { addr, length, lkey: registration.local_key };
            (request.wr_id, request.sg_list, request.num_sge) = (page.next_id(), element, 1);
            page.record(Entry::receive(token, length, Held::Buffer(buffer)), true);
            *previous.map_or(&mut first, |previous| &mut previous.next) = request;
            previous = Some(request);
        }

        let mut refused = ptr::null_mut();
        // SAFETY: the buffers are of the queue's domain, and in the ledger.
        let code = unsafe { self.call(ops, first, &mut refused) };
        let Err(errno) = sys::check(code.unwrap_or(libc::EOPNOTSUPP)) else { return Ok(()) };
        let refused = if code.is_some() { refused } else { first };
        let posted = links[..count].iter().take_while(|(request, _)| !ptr::eq(request, refused)).count();
        for (request, _) in links[posted..count].iter().rev() {
            buffers.extend(page.withdraw(request.wr_id).and_then(|held| held.give_back().into_buffer()));
        }
        Err(explain_refusal(RECEIVE, errno))
    }
}

impl ReceiveQueue for QueuePair {
    #[inline(always)]
    fn device(&self) -> &Device {
        self.protection_domain().device()
    }

    #[inline(always)]
    fn rules(&self) -> &Rules {
        &self.rules
    }

    #[inline(always)]
    fn lease(&self) -> Lease {
        self.receive_lease
    }

    #[inline(always)]
    fn objection(&self) -> Option<&'static str> {
        if self.shared_receive_queue().is_some() {
            Some("the queue pair uses a shared receive queue; post there")
        } else if self.is_before(QpState::Init) {
            Some("the queue pair is still in the reset state; move it to Init first")
        } else {
            None
        }
    }

    #[inline(always)]
    unsafe fn call(
        &self,
        ops: &sys::ibv_context_ops,
        first: *mut sys::ibv_recv_wr,
        refused: &mut *mut sys::ibv_recv_wr,
    ) -> Option<c_int> {
        // SAFETY: the queue pair is alive, and the caller answers for the chain.
        Some(unsafe { ops.post_recv?(self.raw(), first, refused) })
    }
}

/// Checks that `page` takes new work that needs `places`.
#[inline(always)]
fn admit(page: &Page, operation: &'static str, places: usize) -> Result<()> {
    #[cold]
    fn refuse(page: &Page, operation: &'static str, places: usize) -> Error {
        if page.failed {
            return Error::new(
                ErrorKind::Disconnected,
                operation,
                "the queue pair was disconnected or has failed",
            );
        }
        let (depth, space) = (page.depth(), page.space());
        let cause = match space {
            0 => format!("the queue is full, at its depth of {depth}; poll for completions first"),
            _ => format!(
                "the batch needs {places} places, and the queue has {space}; poll for completions first"
            ),
        };
        Error::new(ErrorKind::QueueFull, operation, cause)
    }
    if page.failed || !page.has_space(places) { Err(refuse(page, operation, places)) } else { Ok(()) }
}

/// The meaning of an errno with which the provider itself turned a request down.
#[cold]
fn explain_refusal(operation: &'static str, errno: i32) -> Error {
    match errno {
        // From the kernel this would mean that the device is gone, but erdma says it of a failed queue pair.
        libc::EIO => Error::os(operation, errno)
            .because(ErrorKind::Disconnected, "the queue pair has failed, or its device was removed"),
        _ => explain(operation, errno),
    }
}

#[cold]
fn explain(operation: &'static str, errno: i32) -> Error {
    let error = diagnosis::explain(operation, errno);
    match errno {
        libc::ENOMEM => error.because(ErrorKind::QueueFull, "the queue is full; poll for completions first"),
        libc::ENOTCONN => error.because(ErrorKind::Disconnected, "the queue pair is not connected"),
        _ => error,
    }
}
