//! Posting sends and writes. Their bytes are copied into the ring, and few of them ask for a completion.

use std::any::Any;
use std::{mem, ptr, slice};

use super::memory::{ALIGNMENT, Extra, IS_SIGNALLED, IS_WRITE, Span};
use super::rings::Rings;
use crate::Result;
use crate::verbs::request::{explain, explain_refusal};
use crate::verbs::sys::{self, Zeroed};

const SEND: &str = "send";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    Write { address: u64, key: u32, immediate: Option<u32> },
}

/// One piece of work, but for its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    pub verb: Verb,
    pub len: usize,
    /// Whether its completion is needed. Otherwise it may get one all the same.
    pub is_signalled: bool,
    /// What that completion says.
    pub tag: u64,
}

impl Rings {
    pub fn send_slots(&self) -> u32 {
        self.sends.slots
    }

    /// How many posts are not known to have completed.
    #[inline]
    pub fn sends_in_flight(&self) -> u32 {
        (self.sends.posted.posts - self.sends.completed.posts) as u32
    }

    /// The most bytes that the next post may have, if there is a place for one.
    ///
    /// Unless it [awaits a completion](Self::awaits_completion), less than a quarter of the ring is in use, which
    /// leaves at least three eighths on one side of that.
    #[inline]
    pub fn send_room(&self) -> Option<usize> {
        let (ahead, at_start) = self.sends.gaps();
        (self.sends_in_flight() < self.sends.slots).then(|| ahead.max(at_start).max(self.sends.scratch.len()))
    }

    pub fn awaits_completion(&self) -> bool {
        !self.sends.awaited.is_empty()
    }

    /// Whether a post of `len` bytes has room.
    #[inline]
    pub fn can_send(&self, len: usize) -> bool {
        let fits = || {
            let (ahead, at_start) = self.sends.gaps();
            len <= ahead.max(at_start)
        };
        self.sends_in_flight() < self.sends.slots && (len <= self.sends.scratch.len() || fits())
    }

    /// Adds a post that has [room](Self::send_room), whose bytes `fill` writes. It may wait for [`Self::submit`].
    #[inline(always)]
    pub fn stage(&mut self, post: Post, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (has_place, sends, len) = (self.sends_in_flight() < self.sends.slots, &mut self.sends, post.len);
        let is_inline = len <= sends.scratch.len();
        let (span, offset) = match is_inline {
            true => (Span { start: sends.scratch.as_mut_ptr(), len, key: 0 }, Some(0)),
            false => (sends.span, sends.reserve(len)),
        };
        let Some(offset) = offset.filter(|_| has_place) else { return Err(explain(SEND, libc::ENOMEM)) };
        // SAFETY: the bytes are within the span, and all work that read them has completed or has copied them.
        fill(unsafe { slice::from_raw_parts_mut(span.start.add(offset), len) });

        sends.posted.posts += 1;
        let is_signalled = post.is_signalled
            || sends.posted.posts - sends.signalled.posts >= sends.interval.into()
            || (!is_inline && (sends.is_long_silent() || len >= self.qp.rules.always_signalled));
        let (mut request, mut element) = (sys::ibv_send_wr::zeroed(), span.element(offset, len));
        (request.wr_id, request.opcode) = (len as u64, sys::IBV_WR_SEND);
        // On InfiniBand an element of length 0 can mean 2 GiB.
        request.num_sge = (len > 0 || self.qp.rules.needs_empty_element).into();
        request.send_flags = if is_inline && len > 0 { sys::IBV_SEND_INLINE } else { 0 };
        if is_signalled {
            sends.signal(post.tag);
            request.wr_id |= IS_SIGNALLED;
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        if let Verb::Write { address, key, immediate } = post.verb {
            request.wr_id |= IS_WRITE;
            request.opcode = immediate.map_or(sys::IBV_WR_RDMA_WRITE, |_| sys::IBV_WR_RDMA_WRITE_WITH_IMM);
            request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (address, key);
        }
        if is_inline && sends.chain.is_empty() {
            request.sg_list = &mut element;
            return self.call(&mut request);
        }
        sends.chain.push((request, element));
        // The scratch holds only one.
        if is_inline { self.submit() } else { Ok(()) }
    }

    /// Gives the device all that is staged, in one call. After an error the queue pair is of no more use.
    #[inline]
    pub fn submit(&mut self) -> Result<()> {
        if self.sends.chain.is_empty() { Ok(()) } else { self.submit_chain() }
    }

    #[inline(never)]
    fn submit_chain(&mut self) -> Result<()> {
        let mut first = ptr::null_mut();
        for (request, element) in self.sends.chain.iter_mut().rev() {
            (request.next, request.sg_list) = (first, element);
            first = request;
        }
        let outcome = self.call(first);
        self.sends.chain.clear();
        outcome
    }

    #[inline(always)]
    fn call(&self, first: *mut sys::ibv_send_wr) -> Result<()> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue has places for the chain. Its bytes are inline, or stay untouched until it has completed.
        let code = unsafe { (self.qp.rules.ops.post_send)(self.qp.raw(), first, &mut refused) };
        // A failure that blames no request comes from the doorbell.
        sys::check(code).map_err(|errno| {
            if refused.is_null() { explain(SEND, errno) } else { explain_refusal(SEND, errno) }
        })
    }

    /// The bytes that posts are copied to now.
    pub fn send_capacity(&self) -> usize {
        self.sends.span.len
    }

    /// Goes on in `len` new bytes. `charge` is dropped with them.
    pub fn grow_sends(&mut self, len: usize, charge: impl Any + Send) -> Result<()> {
        let extra = Extra::new(self.qp.protection_domain(), len.next_multiple_of(ALIGNMENT), charge)?;
        self.sends.switch(Some(extra));
        Ok(())
    }

    /// Whether it has had good use for what it has grown by, since the last call.
    pub fn needs_grown_sends(&mut self) -> bool {
        mem::take(&mut self.sends.peak) > self.sends.own.len.max(self.sends.span.len / 32)
    }

    /// Goes back to its own bytes if those are free. Tells whether it takes another completion to be rid of all others.
    pub fn shrink_sends(&mut self) -> bool {
        let sends = &mut self.sends;
        if sends.extra.is_some() && sends.retired.iter().all(|(_, extra)| extra.is_some()) {
            sends.switch(None);
        }
        !sends.retired.is_empty()
    }
}
