//! Posting receives, to a queue pair's own queue or to a shared one.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::{array, ptr};

use super::held::{Entry, Extra, Held};
use super::ledger::{Lease, Page, Signal};
use super::local::Memory;
use super::request::{Place, Rules, explain_refusal};
use super::sys::{self, Zeroed};
use super::{Buffer, Opcode, WorkError};
use crate::sync::Guard;
use crate::{Error, ErrorKind, Result};

const RECEIVE: &str = "receive";

/// The most receives in one call to the provider.
const LONGEST_CHAIN: usize = 16;

pub(super) trait ReceiveQueue {
    fn rules(&self) -> &Rules;

    fn lease(&self) -> Lease;

    /// Why it takes no receives now.
    fn objection(&self) -> Option<&'static str>;

    /// Calls the provider.
    ///
    /// # Safety
    /// The chain must suit the queue, and the ledger must come to hold the memory of all that is posted.
    unsafe fn call(&self, first: *mut sys::ibv_recv_wr, refused: &mut *mut sys::ibv_recv_wr) -> c_int;

    /// The locked page, if the queue takes a receive.
    #[inline]
    fn admit_receive(&self) -> Result<Guard<'static, Page>> {
        self.rules().ops.check(RECEIVE)?;
        if let Some(cause) = self.objection() {
            return Err(Error::new(ErrorKind::InvalidState, RECEIVE, cause));
        }
        let page = self.lease().page();
        page.admit(RECEIVE, 1)?;
        Ok(page)
    }

    #[inline]
    fn post_one_receive(&self, token: u64, memory: Memory<'_>) -> Result<(), WorkError> {
        // Either way they are taken, and nothing is left to drop. A destructor would keep them out of registers.
        let (mut memory, mut claim) = (ManuallyDrop::new(memory), ManuallyDrop::new(None));
        match self.try_post_receive(token, &mut memory, &mut claim) {
            Ok(()) => Ok(()),
            Err(error) => Err(WorkError::new(error, memory.take(claim.take()))),
        }
    }

    #[inline]
    fn try_post_receive(&self, token: u64, memory: &mut Memory<'_>, claim: &mut Option<Extra>) -> Result<()> {
        let (opcode, len, mut single) = (Opcode::Receive, memory.extent(true).len, Zeroed::zeroed());
        let Place { elements, count, .. } =
            self.rules().locate(opcode, memory, len, self.lease(), &mut single, claim)?;
        let mut page = self.admit_receive()?;
        let mut request = sys::ibv_recv_wr {
            wr_id: page.next_id(),
            next: ptr::null_mut(),
            sg_list: elements,
            num_sge: count,
        };
        // SAFETY: the request was checked, and its memory is recorded below.
        let code = unsafe { self.call(&mut request, &mut ptr::null_mut()) };
        sys::check(code).map_err(|errno| explain_refusal(RECEIVE, errno))?;
        page.record(1, Signal::Reported).fill(Entry {
            token,
            opcode,
            len: len as u32,
            held: memory.take(claim.take()),
        });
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
        let mut page = self.admit_receive()?;
        let count = buffers.len().min(page.space()).min(LONGEST_CHAIN);
        let mut links: [(sys::ibv_recv_wr, sys::ibv_sge); LONGEST_CHAIN] =
            array::from_fn(|_| (Zeroed::zeroed(), Zeroed::zeroed()));
        let (mut first, mut previous) = (ptr::null_mut(), None::<&mut sys::ibv_recv_wr>);
        for ((request, element), buffer) in links.iter_mut().zip(buffers.drain(buffers.len() - count..).rev())
        {
            let (registration, start) = buffer.location();
            let (addr, length) = (start.as_ptr().expose_provenance() as u64, buffer.capacity() as u32);
            *element = sys::ibv_sge { addr, length, lkey: registration.local_key };
            (request.wr_id, request.sg_list, request.num_sge) = (page.next_id(), element, 1);
            let held = Held { buffer: Some(buffer), ..Held::default() };
            page.record(1, Signal::Reported).fill(Entry {
                token,
                opcode: Opcode::Receive,
                len: length,
                held,
            });
            *previous.map_or(&mut first, |previous| &mut previous.next) = request;
            previous = Some(request);
        }

        let mut refused = ptr::null_mut();
        // SAFETY: the buffers are of the queue's domain, and in the ledger.
        let Err(errno) = sys::check(unsafe { self.call(first, &mut refused) }) else { return Ok(()) };
        let posted = links[..count].iter().take_while(|(request, _)| !ptr::eq(request, refused)).count();
        for (request, _) in links[posted..count].iter().rev() {
            buffers.extend(page.take(request.wr_id).and_then(|entry| entry.held.buffer));
        }
        Err(explain_refusal(RECEIVE, errno))
    }
}
