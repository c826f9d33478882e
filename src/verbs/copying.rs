//! Copying into and out of a region, which the device and other threads may be using.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use super::bounds::within;
use super::claims::Holder;
use super::region::in_use;
use super::{Region, ledger, sys};
use crate::{Error, ErrorKind, Result};

impl Region {
    /// Fills `bytes` from the region, starting at `offset`.
    ///
    /// A forked child gets no copy of what [`new`](Self::new) allocated, and fails with
    /// [`ErrorKind::ProcessChanged`].
    #[inline]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        const READ: &str = "copy from the region";
        let (range, source) = self.locate(READ, offset, bytes.len())?;
        // SAFETY: the range is within the region, where no slice overlaps `bytes`, and no thread writes it.
        let mut copy = || unsafe { copy_shared(source, bytes.as_mut_ptr(), bytes.len()) };
        if self.is_inherited() {
            if self.registration().is_allocated() {
                return Err(Error::inherited(READ));
            }
            copy();
        } else {
            self.claims().copy(range, Holder::Reader, copy).map_err(|taken| in_use(READ, taken))?;
        }
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// Fails with [`ErrorKind::InvalidState`] on bytes that posted work sends or fills, until its completion is
    /// polled or its queue pair is gone. So work that was given up on neither sends nor overwrites newer bytes.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        const WRITE: &str = "copy to the region";
        let (range, target) = self.locate(WRITE, offset, bytes.len())?;
        if self.is_inherited() {
            return Err(Error::inherited(WRITE));
        }
        if self.registration().access & sys::IBV_ACCESS_LOCAL_WRITE == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, WRITE, "the region is read-only"));
        }
        let mut queue = 0;
        while let Some(next) = self.claims().sender_after(queue) {
            ledger::claim_sources(next, || self.claims().remove_sender(next));
            queue = next;
        }
        fence(Ordering::Release);
        // SAFETY: the range is within the region, which no slice overlaps, and no other thread is at it.
        let copy = || unsafe { copy_shared(bytes.as_ptr(), target, bytes.len()) };
        self.claims().copy(range, Holder::Writer, copy).map_err(|taken| in_use(WRITE, taken))
    }

    /// Like [`Self::read_at`], for an [internal](Self::internal) region that one lock guards.
    ///
    /// # Panics
    /// If the range is not within it.
    #[inline]
    pub(crate) fn load(&self, offset: usize, bytes: &mut [u8]) {
        assert!(offset.checked_add(bytes.len()).is_some_and(|end| end <= self.len()));
        assert!(self.registration().is_allocated());
        // SAFETY: the range is within the region, where no slice overlaps `bytes`.
        unsafe {
            copy_shared(self.registration().start.as_ptr().add(offset), bytes.as_mut_ptr(), bytes.len())
        };
        fence(Ordering::Acquire);
    }

    /// The range and the address of `len` bytes at `offset`, for a copy.
    #[inline]
    fn locate(&self, operation: &'static str, offset: usize, len: usize) -> Result<(Range<usize>, *mut u8)> {
        let range = within(operation, offset..offset.saturating_add(len), self.len())?;
        if !self.registration().is_mapped() {
            let cause = "a dma-buf is not mapped into the process; use the API that exported it";
            return Err(Error::new(ErrorKind::Unsupported, operation, cause));
        }
        Ok((range, self.registration().start.as_ptr().wrapping_add(offset)))
    }
}

/// Copies bytes that the device may be reading or writing.
///
/// Rust's own copies must not race. A call that the compiler cannot see into has only the effects
/// of its machine code, and those of `memcpy` are relaxed atomic loads and stores of each byte.
///
/// # Safety
/// Both ranges are valid for `len` bytes, and do not overlap.
#[inline]
unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
    // SAFETY: the caller's promise. The volatile read hides which function is called.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}
