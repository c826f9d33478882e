//! Posting receives, in chains.

use std::any::Any;
use std::mem::MaybeUninit;
use std::ptr;

use super::memory::{Extra, IS_RECEIVE};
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

    /// Posts up to `count` vacant slots. The first `large` get a [spare](Self::spare_receives) buffer, if there is one.
    ///
    /// After an error the queue pair takes no more receives, and they count as posted.
    pub fn post_receives(&mut self, count: u32, mut large: u32) -> Result<()> {
        let ring = &mut self.receives;
        let mut left = count.min(ring.slots - ring.posted) as usize;
        // On InfiniBand an element of length 0 can mean 2 GiB.
        let num_sge = (ring.len > 0 || self.qp.rules.needs_empty_element).into();
        while left > 0 {
            let (len, mut slot) = (left.min(LONGEST_CHAIN), (ring.oldest + ring.posted) % ring.slots);
            (ring.posted, left) = (ring.posted + len as u32, left - len);
            let mut chain = MaybeUninit::<[(sys::ibv_recv_wr, sys::ibv_sge); LONGEST_CHAIN + 1]>::uninit();
            let first = chain.as_mut_ptr().cast::<(sys::ibv_recv_wr, sys::ibv_sge)>();
            for index in 0..len {
                let span = if large == 0 { ring.slot(slot) } else { ring.enlarge(slot, &mut large) };
                slot = ring.after(slot);
                // SAFETY: the chain has room for this link and the next. No reference to a link is made.
                unsafe {
                    let (link, wr_id) = (first.add(index), IS_RECEIVE | span.len as u64);
                    let next = &raw mut (*link.add(1)).0;
                    let request = sys::ibv_recv_wr { wr_id, next, sg_list: &raw mut (*link).1, num_sge };
                    link.write((request, span.element(0, span.len)));
                }
            }
            // SAFETY: all links are written. The queue has places for them, and nothing reads their bytes until they
            // have completed.
            let code = unsafe {
                (*first.add(len - 1)).0.next = ptr::null_mut();
                (self.qp.rules.ops.post_recv)(self.qp.raw(), &raw mut (*first).0, &mut ptr::null_mut())
            };
            sys::check(code).map_err(|errno| explain_refusal("receive", errno))?;
        }
        Ok(())
    }

    /// How many large buffers are posted.
    #[inline]
    pub fn large_receives(&self) -> u32 {
        self.receives.large.len() as u32
    }

    /// How many are not.
    pub fn spare_receives(&self) -> u32 {
        self.receives.spare.len() as u32
    }

    /// Adds a spare large buffer of `len` bytes. `charge` is dropped with it.
    pub fn add_spare_receive(&mut self, len: usize, charge: impl Any + Send) -> Result<()> {
        self.receives.spare.push(Extra::new(self.qp.protection_domain(), len, charge)?);
        Ok(())
    }

    pub fn free_spare_receives(&mut self) {
        self.receives.spare = Vec::new();
    }
}
