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
        let is_inline = post.len <= self.max_inline();
        let bytes = if is_inline { &mut self.sends.scratch[..post.len] } else { self.stage_in_ring(post)? };
        fill(bytes);
        let start = bytes.as_mut_ptr();
        if is_inline { self.post_inline(post, start) } else { Ok(()) }
    }

    /// Like [`Self::stage`], for `post.len` bytes that lie together. If they go inline, only the provider copies them.
    #[inline(always)]
    pub fn stage_slice(&mut self, post: Post, bytes: &[u8]) -> Result<()> {
        let bytes = &bytes[..post.len];
        if post.len <= self.max_inline() {
            self.post_inline(post, bytes.as_ptr().cast_mut())
        } else {
            self.stage_in_ring(post).map(|into| into.copy_from_slice(bytes))
        }
    }

    #[inline]
    fn max_inline(&self) -> usize {
        self.sends.scratch.len()
    }

    /// Gives the bytes that it will send.
    #[inline(always)]
    fn stage_in_ring(&mut self, post: Post) -> Result<&mut [u8]> {
        self.check_place()?;
        let (sends, len) = (&mut self.sends, post.len);
        let offset = sends.reserve(len).ok_or_else(|| explain(SEND, libc::ENOMEM))?;
        let (span, frees_bytes) =
            (sends.span, sends.is_long_silent() || len >= self.qp.rules.always_signalled);
        let request = self.describe(Post { is_signalled: post.is_signalled || frees_bytes, ..post }, 0);
        self.sends.chain.push((request, span.element(offset, len)));
        // SAFETY: the bytes are within the span, and all work that read them has completed. The device gets them only
        // through `&mut self`.
        Ok(unsafe { slice::from_raw_parts_mut(span.start.add(offset), len) })
    }

    /// It submits, since the bytes at `start` last no longer than the call.
    #[inline(always)]
    fn post_inline(&mut self, post: Post, start: *mut u8) -> Result<()> {
        self.check_place()?;
        let mut element = Span { start, len: post.len, key: 0 }.element(0, post.len);
        let mut request = self.describe(post, if post.len > 0 { sys::IBV_SEND_INLINE } else { 0 });
        if !self.sends.chain.is_empty() {
            self.sends.chain.push((request, element));
            return self.submit_chain();
        }
        request.sg_list = &mut element;
        self.call(&mut request)
    }

    #[inline]
    fn check_place(&self) -> Result<()> {
        if self.sends_in_flight() < self.sends.slots { Ok(()) } else { Err(explain(SEND, libc::ENOMEM)) }
    }

    /// Takes a place in the queue, and gives the request but for its element.
    #[inline(always)]
    fn describe(&mut self, post: Post, flags: u32) -> sys::ibv_send_wr {
        let (sends, mut request) = (&mut self.sends, sys::ibv_send_wr::zeroed());
        (request.wr_id, request.opcode, request.send_flags) = (post.len as u64, sys::IBV_WR_SEND, flags);
        // On InfiniBand an element of length 0 can mean 2 GiB.
        request.num_sge = (post.len > 0 || self.qp.rules.needs_empty_element).into();
        if let Verb::Write { address, key, immediate } = post.verb {
            request.wr_id |= IS_WRITE;
            request.opcode = immediate.map_or(sys::IBV_WR_RDMA_WRITE, |_| sys::IBV_WR_RDMA_WRITE_WITH_IMM);
            request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (address, key);
        }
        sends.posted.posts += 1;
        if post.is_signalled || sends.posted.posts - sends.signalled.posts >= sends.interval.into() {
            sends.signal(post.tag);
            request.wr_id |= IS_SIGNALLED;
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        request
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
