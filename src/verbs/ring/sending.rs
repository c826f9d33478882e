//! Posting sends and writes. Their bytes are copied into the ring, and few of them ask for a completion.

use std::any::Any;
use std::{mem, ptr, slice};

use super::memory::{ALIGNMENT, Extra, IS_SIGNALLED, IS_WRITE, Span};
use super::rings::Rings;
use crate::verbs::request::{explain, explain_refusal};
use crate::verbs::sys::{self, Zeroed};
use crate::{Error, Result};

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
    /// Unless it [awaits a completion](Self::awaits_completion), that is at least [`Self::least_room`].
    #[inline]
    pub fn send_room(&self) -> Option<usize> {
        let (ahead, at_start) = self.sends.gaps();
        (self.sends_in_flight() < self.sends.slots).then(|| ahead.max(at_start).max(self.sends.scratch.len()))
    }

    /// Less than a quarter of the ring is ever unsignalled, which leaves at least three eighths on one side of it.
    pub fn least_room(&self) -> usize {
        (self.sends.own.len * 3 / 8 / ALIGNMENT * ALIGNMENT).max(self.sends.scratch.len())
    }

    pub fn awaits_completion(&self) -> bool {
        !self.sends.awaited.is_empty()
    }

    /// Adds a post that has [room](Self::send_room), whose bytes `fill` writes. It may wait for [`Self::submit`].
    #[inline(always)]
    pub fn stage(&mut self, post: Post, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let full = || explain(SEND, libc::ENOMEM);
        let (is_full, sends, Post { len, .. }) =
            (self.sends_in_flight() >= self.sends.slots, &mut self.sends, post);
        let is_inline = len <= sends.scratch.len();
        if is_full {
            return Err(full());
        }
        let (bytes, element) = if is_inline {
            let bytes = &mut sends.scratch[..len];
            let element = Span { start: bytes.as_mut_ptr(), len, key: 0 }.element(0, len);
            (bytes, element)
        } else {
            let offset = sends.reserve(len).ok_or_else(full)?;
            // SAFETY: the bytes are within the span, and all work that read them has completed.
            (
                unsafe { slice::from_raw_parts_mut(sends.span.start.add(offset), len) },
                sends.span.element(offset, len),
            )
        };
        fill(bytes);

        sends.posted.posts += 1;
        let is_signalled = post.is_signalled
            || sends.posted.posts - sends.signalled.posts >= sends.interval.into()
            || (sends.posted.bytes - sends.signalled.bytes) as usize > sends.span.len.saturating_sub(1) / 4
            || len >= self.qp.rules.always_signalled;
        let mut request = sys::ibv_send_wr::zeroed();
        (request.wr_id, request.opcode) = (len as u64, sys::IBV_WR_SEND);
        // On InfiniBand an element of length 0 can mean 2 GiB.
        request.num_sge = (len > 0 || self.qp.rules.needs_empty_element).into();
        request.send_flags = if is_inline && len > 0 { sys::IBV_SEND_INLINE } else { 0 };
        if is_signalled {
            sends.signalled = sends.posted;
            sends.awaited.push_back((sends.posted, post.tag));
            request.wr_id |= IS_SIGNALLED;
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        if let Verb::Write { address, key, immediate } = post.verb {
            request.wr_id |= IS_WRITE;
            request.opcode = immediate.map_or(sys::IBV_WR_RDMA_WRITE, |_| sys::IBV_WR_RDMA_WRITE_WITH_IMM);
            request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (address, key);
        }
        sends.chain.push((request, element));
        // The scratch holds only one.
        if is_inline { self.submit() } else { Ok(()) }
    }

    /// Gives the device all that is staged, in one call. After an error the queue pair is of no more use.
    #[inline]
    pub fn submit(&mut self) -> Result<()> {
        let mut first = ptr::null_mut();
        for (request, element) in self.sends.chain.iter_mut().rev() {
            (request.next, request.sg_list) = (first, element);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the queue has places for the chain. Its bytes are inline, or stay untouched until it has completed.
        let code = unsafe { (self.qp.rules.ops.post_send)(self.qp.raw(), first, &mut refused) };
        self.sends.chain.clear();
        // A failure that blames no request comes from the doorbell.
        let explain: fn(_, _) -> Error = if refused.is_null() { explain } else { explain_refusal };
        sys::check(code).map_err(|errno| explain(SEND, errno))
    }

    /// The bytes that posts are copied to now.
    pub fn send_capacity(&self) -> usize {
        self.sends.span.len
    }

    /// Goes on in `len` new bytes. `charge` is dropped with them.
    pub fn widen_sends(&mut self, len: usize, charge: impl Any + Send) -> Result<()> {
        let extra = Extra::new(self.qp.protection_domain(), len.next_multiple_of(ALIGNMENT), charge)?;
        self.sends.switch(Some(extra));
        Ok(())
    }

    /// Whether it has had good use for what it was widened by, since the last call.
    pub fn needs_wide_sends(&mut self) -> bool {
        mem::take(&mut self.sends.peak) > self.sends.own.len.max(self.sends.span.len / 32)
    }

    /// Goes back to its own bytes if those are free. Tells whether it takes another completion to be rid of all others.
    pub fn narrow_sends(&mut self) -> bool {
        let sends = &mut self.sends;
        if sends.extra.is_some() && sends.retired.iter().all(|(_, extra)| extra.is_some()) {
            sends.switch(None);
        }
        !sends.retired.is_empty()
    }
}
