//! The rings' memory, and the ids of their work.

use std::any::Any;

use crate::Result;
use crate::verbs::registration::{Registration, Use};
use crate::verbs::{ProtectionDomain, sys};

/// Sends start on a cache line. So none of 32 bytes or fewer crosses a page, which Soft-iWARP can garble.
pub(super) const ALIGNMENT: usize = 64;
const SMALLEST_PAGE: usize = 4096;

// An id has the work's length in its low half, and these bits. The ledger's page number lies between them.
pub(super) const IS_WRITE: u64 = 1 << 32;
pub(super) const IS_RECEIVE: u64 = 1 << 33;
pub(super) const IS_SIGNALLED: u64 = 1 << 63;

/// The sizes of the rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The places in the send queue that are the ring's, and the least bytes for them all.
    pub send_slots: u32,
    pub send_len: usize,
    /// The places in the receive queue that are the ring's, and the bytes for each.
    pub receive_slots: u32,
    pub receive_len: usize,
}

impl Layout {
    /// The distance from one receive's bytes to the next one's.
    pub fn stride(&self) -> usize {
        if self.receive_len < ALIGNMENT {
            self.receive_len
        } else {
            self.receive_len.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
        }
    }

    pub(super) fn send_start(&self) -> usize {
        self.stride().saturating_mul(self.receive_slots as usize).next_multiple_of(ALIGNMENT)
    }

    /// Whole pages are locked anyway, so the sends get the rest of the last.
    fn len(&self) -> usize {
        (self.send_start() + self.send_len).next_multiple_of(SMALLEST_PAGE)
    }
}

/// Zeroed memory for both rings, which no device is using.
#[derive(Debug)]
pub struct RingMemory {
    pub(super) layout: Layout,
    /// `None` if the layout has no bytes.
    registration: Option<Registration>,
}

impl RingMemory {
    pub fn new(pd: &ProtectionDomain, layout: Layout) -> Result<Self> {
        let registration = (layout.len() > 0).then(|| allocate(pd, layout.len())).transpose()?;
        Ok(Self { layout, registration })
    }

    /// Whether it holds a handle of its domain.
    pub fn is_registered(&self) -> bool {
        self.registration.is_some()
    }

    pub(super) fn span(&self, start: usize) -> Span {
        self.registration.as_ref().map_or(Span::EMPTY, |registration| Span::of(registration, start))
    }
}

fn allocate(pd: &ProtectionDomain, len: usize) -> Result<Registration> {
    Registration::allocate(pd, len, sys::IBV_ACCESS_LOCAL_WRITE, Use::Internal)
}

/// Memory that a ring has for a while, beyond its own.
pub(super) struct Extra {
    pub registration: Registration,
    /// Whatever accounts for it.
    _charge: Box<dyn Any + Send>,
}

impl Extra {
    pub(super) fn new(pd: &ProtectionDomain, len: usize, charge: impl Any + Send) -> Result<Self> {
        Ok(Self { registration: allocate(pd, len)?, _charge: Box::new(charge) })
    }
}

/// Registered bytes, which the rings keep alive.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: *mut u8,
    pub len: usize,
    pub key: u32,
}

impl Span {
    pub(super) const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, key: 0 };

    /// From `start` to the registration's end.
    pub(super) fn of(registration: &Registration, start: usize) -> Self {
        let Registration { len, local_key: key, .. } = *registration;
        Self { start: registration.start.as_ptr().wrapping_add(start), len: len - start, key }
    }

    #[inline]
    pub(super) fn element(&self, offset: usize, len: usize) -> sys::ibv_sge {
        sys::ibv_sge {
            addr: (self.start.expose_provenance() + offset) as u64,
            length: len as u32,
            lkey: self.key,
        }
    }
}
