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
    /// How many are posted, and the slot of the oldest of those, or else of the next.
    pub posted: u32,
    pub oldest: u32,
    /// The posted receives that have a large buffer in place of their slot, with that slot.
    pub large: VecDeque<(u32, Extra)>,
    pub spare: Vec<Extra>,
}

impl ReceiveRing {
    pub fn new(layout: Layout, span: Span) -> Self {
        let (slots, len, stride) = (layout.receive_slots, layout.receive_len, layout.stride());
        Self { slots, len, stride, span, posted: 0, oldest: 0, large: VecDeque::new(), spare: Vec::new() }
    }

    #[inline]
    pub fn after(&self, slot: u32) -> u32 {
        if slot + 1 == self.slots { 0 } else { slot + 1 }
    }

    #[inline]
    pub fn slot(&self, slot: u32) -> Span {
        Span { start: self.span.start.wrapping_add(slot as usize * self.stride), len: self.len, ..self.span }
    }

    /// Gives the receive in `slot` a spare large buffer, if there is one, and counts that off `wanted`.
    #[cold]
    pub fn enlarge(&mut self, slot: u32, wanted: &mut u32) -> Span {
        *wanted -= 1;
        let Some(extra) = self.spare.pop() else { return self.slot(slot) };
        let span = Span::of(&extra.registration, 0);
        self.large.push_back((slot, extra));
        span
    }

    /// The large buffer that the receive in `slot` has, which becomes a spare one.
    #[cold]
    fn take_large(&mut self, slot: u32) -> Option<Span> {
        self.large.front().filter(|&&(large, _)| large == slot)?;
        self.spare.extend(self.large.pop_front().map(|(_, extra)| extra));
        self.spare.last().map(|extra| Span::of(&extra.registration, 0))
    }

    #[inline]
    pub fn complete(&mut self, raw: &sys::ibv_wc) -> Option<Received<'_>> {
        let slot = self.oldest;
        (self.posted, self.oldest) = (self.posted.checked_sub(1)?, self.after(slot));
        let span =
            if self.large.is_empty() { None } else { self.take_large(slot) }.unwrap_or(self.slot(slot));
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
