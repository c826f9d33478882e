//! Posting receives, in chains.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ptr;

use super::memory::{Extra, IS_RECEIVE, Span};
use super::rings::Rings;
use crate::Result;
use crate::verbs::request::explain_refusal;
use crate::verbs::sys;

/// The most receives in one call to the provider.
const LONGEST_CHAIN: usize = 32;

impl Rings {
    #[inline]
    pub fn receive_slots(&self) -> u32 {
        self.receives.slots
    }

    /// How many slots are not posted.
    #[inline]
    pub fn vacant_receives(&self) -> u32 {
        self.receives.slots - (self.receives.posted.0 - self.receives.completed.0) as u32
    }

    /// Posts up to `count` vacant slots. The first `wide` get a [spare](Self::spare_receives) buffer, if there is one.
    ///
    /// After an error the queue pair takes no more receives, and all count as posted.
    #[inline]
    pub fn post_receives(&mut self, count: u32, mut wide: u32) -> Result<()> {
        let mut left = count.min(self.vacant_receives()) as usize;
        let ring = &mut self.receives;
        // On InfiniBand an element of length 0 can mean 2 GiB.
        let num_sge = (ring.len > 0 || self.qp.rules.needs_empty_element).into();
        while left > 0 {
            let mut chain =
                [const { MaybeUninit::<(sys::ibv_recv_wr, sys::ibv_sge)>::uninit() }; LONGEST_CHAIN];
            let mut first = ptr::null_mut();
            let mut end = &mut first;
            for link in &mut chain[..left.min(LONGEST_CHAIN)] {
                let mut span = ring.slot(ring.posted.1);
                if wide > 0
                    && let Some(extra) = ring.spare.pop()
                {
                    wide -= 1;
                    span = Span::of(&extra.registration, 0);
                    ring.wide.push_back((ring.posted.0, extra));
                }
                ring.posted = ring.after(ring.posted);
                let (wr_id, next, sg_list) = (IS_RECEIVE | span.len as u64, ptr::null_mut(), ptr::null_mut());
                let (request, element) = link
                    .write((sys::ibv_recv_wr { wr_id, next, sg_list, num_sge }, span.element(0, span.len)));
                (request.sg_list, *end) = (element, &raw mut *request);
                end = &mut request.next;
            }
            left = left.saturating_sub(LONGEST_CHAIN);
            // SAFETY: the queue has places for the chain, and nothing reads its bytes until it has completed.
            let code = unsafe { (self.qp.rules.ops.post_recv)(self.qp.raw(), first, &mut ptr::null_mut()) };
            sys::check(code).map_err(|errno| explain_refusal("receive", errno))?;
        }
        Ok(())
    }

    /// How many wide buffers are posted.
    #[inline]
    pub fn wide_receives(&self) -> u32 {
        self.receives.wide.len() as u32
    }

    /// How many are not.
    pub fn spare_receives(&self) -> u32 {
        self.receives.spare.len() as u32
    }

    /// Adds a spare wide buffer of `len` bytes. `charge` is dropped with it.
    pub fn add_spare_receive(&mut self, len: usize, charge: impl Any + Send) -> Result<()> {
        self.receives.spare.push(Extra::new(self.qp.protection_domain(), len, charge)?);
        Ok(())
    }

    pub fn free_spare_receives(&mut self) {
        self.receives.spare = Vec::new();
    }
}
