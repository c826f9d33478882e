//! The cursors of the ring of receives. What arrives is lent until the next call.

use std::collections::VecDeque;
use std::slice;

use super::memory::{Extra, Layout, Span};
use crate::verbs::sys;

/// What one receive has brought.
pub struct Received<'a> {
    /// `None` for a write with immediate data.
    pub bytes: Option<&'a [u8]>,
    pub immediate: Option<u32>,
}

pub(super) struct ReceiveRing {
    pub slots: u32,
    pub len: usize,
    pub stride: usize,
    pub span: Span,
    /// How many receives were ever posted and have ever completed, and the slot of the next of each.
    pub posted: (u64, u32),
    pub completed: (u64, u32),
    /// The posted receives that have a wide buffer in place of their slot, by their numbers.
    pub wide: VecDeque<(u64, Extra)>,
    pub spare: Vec<Extra>,
}

impl ReceiveRing {
    pub fn new(layout: Layout, span: Span) -> Self {
        let (slots, len, stride) = (layout.receive_slots, layout.receive_len, layout.stride());
        Self {
            slots,
            len,
            stride,
            span,
            posted: (0, 0),
            completed: (0, 0),
            wide: VecDeque::new(),
            spare: Vec::new(),
        }
    }

    #[inline]
    pub fn after(&self, (count, slot): (u64, u32)) -> (u64, u32) {
        (count + 1, if slot + 1 == self.slots { 0 } else { slot + 1 })
    }

    #[inline]
    pub fn slot(&self, slot: u32) -> Span {
        Span { start: self.span.start.wrapping_add(slot as usize * self.stride), len: self.len, ..self.span }
    }

    #[inline]
    pub fn complete(&mut self, raw: &sys::ibv_wc) -> Option<Received<'_>> {
        let (number, slot) = Some(self.completed).filter(|&(count, _)| count < self.posted.0)?;
        self.completed = self.after(self.completed);
        let mut span = self.slot(slot);
        if self.wide.front().is_some_and(|&(wide, _)| wide == number) {
            let (_, extra) = self.wide.pop_front()?;
            span = Span::of(&extra.registration, 0);
            self.spare.push(extra);
        }
        // SAFETY: the device has finished with the span, whose length bounds its count. Posting or freeing it takes
        // `&mut self`.
        let bytes = unsafe { slice::from_raw_parts(span.start, span.len.min(raw.byte_len as usize)) };
        // SAFETY: both arms of the union are a `u32`.
        let immediate = u32::from_be(unsafe { raw.__bindgen_anon_1.imm_data });
        Some(Received {
            bytes: (raw.opcode != sys::IBV_WC_RECV_RDMA_WITH_IMM).then_some(bytes),
            immediate: (raw.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(immediate),
        })
    }
}
