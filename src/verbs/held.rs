//! What posted work holds, and what of that its poster gets back.
//!
//! These are structs of options, not enums, so that the compiler keeps the usual cases in registers.

use std::any::Any;
use std::fmt::Debug;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use super::region::Claim;
use super::registration::Registration;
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
    /// The part of a region that the work sends or fills.
    Claim(#[expect(dead_code, reason = "only kept alive")] Claim),
    /// A datagram's address handle.
    Path(Arc<dyn Any + Send + Sync>),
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

    /// Claims the parts of regions that it sends, unless it has.
    fn claim_sources(&mut self) {}

    /// Gives up its claims.
    fn release(&mut self);

    /// Its buffers, in the order in which they were given.
    fn into_buffers(self: Box<Self>) -> Vec<Buffer>;
}

/// What the poster gets back.
#[derive(Debug, Default)]
pub(super) struct Returned {
    buffer: ManuallyDrop<Option<Buffer>>,
    compound: ManuallyDrop<Option<Box<dyn Compound>>>,
}

impl Entry {
    /// The claim to what it sends from `address`, if that is in a region.
    pub fn source_claim(&self, address: u64) -> Option<Claim> {
        let region = self.held.region.as_ref().filter(|_| !self.opcode.fills() && self.len > 0)?;
        Some(region.claim_source(address, self.len))
    }

    /// Holds that claim, or those of its batch.
    pub fn claim_sources(&mut self, address: u64) {
        if let Some(compound) = self.held.compound() {
            compound.claim_sources();
        } else if let Some(claim) = self.source_claim(address) {
            self.held.extra = Some(match self.held.extra.take() {
                Some(Extra::Path(path)) => Extra::Path(Arc::new((path, claim))),
                _ => Extra::Claim(claim),
            });
        }
    }
}

impl Held {
    #[inline]
    pub fn compound(&mut self) -> Option<&mut dyn Compound> {
        if let Some(Extra::Compound(compound)) = &mut self.extra { Some(&mut **compound) } else { None }
    }

    /// Records how much the device wrote.
    #[inline]
    pub fn set_filled(&mut self, len: u32) {
        if let Some(buffer) = &mut self.buffer {
            buffer.set_filled(len);
        } else if let Some(compound) = self.compound() {
            compound.set_filled(len);
        }
    }

    /// Gives up its claims.
    pub fn release(&mut self) {
        match self.compound() {
            Some(compound) => compound.release(),
            None => self.extra = None,
        }
    }

    /// Whether dropping it is no more than letting go of a region.
    #[inline]
    pub fn is_region_at_most(&self) -> bool {
        self.buffer.is_none() && self.extra.is_none()
    }

    #[inline]
    pub fn give_back(self) -> Returned {
        let Self { buffer, region, extra } = self;
        drop(region);
        Returned::new(buffer, extra.and_then(Extra::give_back))
    }
}

impl Extra {
    pub fn give_back(self) -> Option<Box<dyn Compound>> {
        let Self::Compound(mut compound) = self else { return None };
        compound.release();
        Some(compound)
    }
}

impl Returned {
    #[inline]
    pub fn new(buffer: Option<Buffer>, compound: Option<Box<dyn Compound>>) -> Self {
        Self { buffer: ManuallyDrop::new(buffer), compound: ManuallyDrop::new(compound) }
    }

    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        self.buffer.as_ref()
    }

    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffer.take()
    }

    pub fn take_buffers(&mut self) -> Vec<Buffer> {
        match self.compound.take() {
            Some(compound) => compound.into_buffers(),
            None => self.buffer.take().into_iter().collect(),
        }
    }

    #[inline]
    pub fn take_compound<T: Compound>(&mut self) -> Option<Box<T>> {
        let compound: Box<dyn Any> = self.compound.take_if(|compound| (&**compound as &dyn Any).is::<T>())?;
        compound.downcast().ok()
    }
}

/// The fields' own destructors would take their addresses, and so keep every completion out of registers.
impl Drop for Returned {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn discard(_: Option<Arc<Registration>>, _: Option<Box<dyn Compound>>) {}

        let (registration, compound) =
            (self.buffer.take().map(Buffer::into_registration), self.compound.take());
        if registration.is_some() || compound.is_some() {
            discard(registration, compound);
        } else {
            mem::forget((registration, compound));
        }
    }
}

/// Assigns to a place that is empty, which the compiler cannot know.
#[inline]
pub fn fill<T>(empty: &mut Option<T>, value: Option<T>) {
    if let Some(value) = value {
        mem::forget(empty.replace(value));
    }
}
