//! What posted work holds, and what of that its poster gets back.
//!
//! These are structs of options, not enums, so that the compiler keeps the usual cases in registers.

use std::any::Any;
use std::fmt::Debug;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::region::Claim;
use super::{Buffer, Opcode, Region, sys};

/// One piece of posted work, or one batch.
#[derive(Debug)]
pub(super) struct Entry {
    pub token: u64,
    pub opcode: Opcode,
    /// The bytes that it moves, or has room for.
    pub len: u32,
    pub held: Held,
}

/// An entry whose work is over.
pub(super) struct Settled {
    pub token: u64,
    pub opcode: Opcode,
    pub len: u32,
    pub returned: Returned,
}

/// What the device uses while work is posted.
#[derive(Debug, Default)]
pub(super) struct Held {
    pub buffer: Option<Buffer>,
    pub region: Option<Region>,
    pub extra: Option<Extra>,
}

/// What most work does without.
#[derive(Debug)]
pub(super) enum Extra {
    /// The part of a region that the work fills.
    Claim(#[expect(dead_code, reason = "only kept alive")] Claim),
    /// A datagram's address handle.
    Path(#[expect(dead_code, reason = "only kept alive")] Arc<dyn Any + Send + Sync>),
    Compound(Box<dyn Compound>),
}

/// A scatter list or a batch.
pub(super) trait Compound: Any + Debug + Send + Sync {
    /// Records that the request `before_last` places from its end has failed. Failures come in the device's order.
    /// Gives `false` if it has no such request.
    fn note_failure(&mut self, before_last: usize, _raw: &sys::ibv_wc) -> bool {
        before_last == 0
    }

    /// The outcome, kind and length to report for it, if those are not simply its last request's.
    fn summary(&self) -> Option<(sys::ibv_wc, Opcode, u32)> {
        None
    }

    /// Records how much the device wrote.
    fn set_filled(&mut self, _len: u32) {}

    /// Lets others write where it has landed.
    fn release(&mut self);

    /// Its buffers, in the order in which they were given.
    fn into_buffers(self: Box<Self>) -> Vec<Buffer>;
}

/// What the poster gets back.
#[derive(Debug, Default)]
pub(super) struct Returned {
    pub buffer: Option<Buffer>,
    pub compound: Option<Boxed>,
}

/// A box whose destructor is kept out of line, so that a completion's is short enough to be inlined.
#[derive(Debug)]
pub(super) struct Boxed(ManuallyDrop<Box<dyn Compound>>);

impl Boxed {
    fn into_inner(self) -> Box<dyn Compound> {
        // SAFETY: the destructor does not run, so the box is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    pub fn summary(&self) -> Option<(sys::ibv_wc, Opcode, u32)> {
        self.0.summary()
    }
}

impl Drop for Boxed {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: this is the last use of the box.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

impl Held {
    #[inline(always)]
    pub fn compound(&mut self) -> Option<&mut dyn Compound> {
        if let Some(Extra::Compound(compound)) = &mut self.extra { Some(&mut **compound) } else { None }
    }

    /// Records how much the device wrote.
    #[inline(always)]
    pub fn set_filled(&mut self, len: u32) {
        if let Some(buffer) = &mut self.buffer {
            buffer.set_filled(len);
        } else if let Some(compound) = self.compound() {
            compound.set_filled(len);
        }
    }

    /// Lets others write where the work has landed.
    pub fn release(&mut self) {
        match self.compound() {
            Some(compound) => compound.release(),
            None => self.extra = None,
        }
    }

    /// Drops what it holds, faster than its destructor does.
    #[inline(always)]
    pub fn clear(&mut self) {
        if self.buffer.is_some() {
            self.buffer = None;
        }
        self.region = None;
        if self.extra.is_some() {
            self.extra = None;
        }
    }

    #[inline(always)]
    pub fn give_back(self) -> Returned {
        let Self { buffer, region, extra } = self;
        drop(region);
        Returned { buffer, compound: extra.and_then(Extra::give_back) }
    }
}

impl Extra {
    pub fn give_back(self) -> Option<Boxed> {
        let Self::Compound(mut compound) = self else { return None };
        compound.release();
        Some(Boxed(ManuallyDrop::new(compound)))
    }
}

impl Returned {
    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        match self.compound.take() {
            Some(compound) => compound.into_inner().into_buffers(),
            None => self.buffer.take().into_iter().collect(),
        }
    }

    pub fn take_compound<T: Compound>(&mut self) -> Option<Box<T>> {
        let compound = self.compound.take_if(|compound| (&**compound.0 as &dyn Any).is::<T>())?;
        let compound: Box<dyn Any> = compound.into_inner();
        compound.downcast().ok()
    }
}

/// Assigns to a place that is empty, which the compiler cannot know.
#[inline(always)]
pub fn fill<T>(empty: &mut Option<T>, value: Option<T>) {
    if let Some(value) = value {
        std::mem::forget(empty.replace(value));
    }
}
