//! Memory that a device may touch. Buffers and regions are views of it.

use std::ffi::c_void;
use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::ptr::{self, NonNull};

use super::sys::{self, Handle};
use super::{ProtectionDomain, diagnosis};
use crate::{Error, ErrorKind, Result};

pub const REGISTER: &str = "register memory";

/// What keeps registered memory valid. It is dropped after the memory is deregistered.
pub enum Owner {
    Ours(#[expect(dead_code, reason = "only kept alive")] Mapping),
    Callers(#[expect(dead_code, reason = "only kept alive")] Box<dyn Send + Sync>),
}

pub struct Registration {
    raw: Handle<sys::ibv_mr>,
    pub start: NonNull<u8>,
    pub len: usize,
    pub local_key: u32,
    pub remote_key: u32,
    /// Bits of `enum ibv_access_flags`.
    pub access: u32,
    pub pd: ProtectionDomain,
    owner: Option<Owner>,
}

// SAFETY: a registration never touches its memory. The views answer for their own accesses.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `len` fresh zero bytes, starting at a page boundary.
    pub fn allocate(pd: &ProtectionDomain, len: usize, access: u32) -> Result<Self> {
        let mapping = Mapping::new(len)?;
        // SAFETY: the mapping owns these bytes.
        unsafe { Self::new(pd, mapping.start.cast(), len, access, Owner::Ours(mapping)) }
    }

    /// # Safety
    /// The bytes stay valid for reads and writes until `owner` is dropped.
    pub unsafe fn new(
        pd: &ProtectionDomain,
        start: NonNull<u8>,
        len: usize,
        remote_access: u32,
        owner: Owner,
    ) -> Result<Self> {
        let library = pd.device().library(REGISTER)?;
        let access = remote_access | sys::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let raw = Handle::new(unsafe { (library.ibv_reg_mr)(pd.raw(), start.as_ptr().cast(), len, access) })
            .map_err(|errno| diagnosis::explain_pinning(REGISTER, errno))?;
        // SAFETY: the call has just filled the struct.
        let (local_key, remote_key) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        Ok(Self { raw, start, len, local_key, remote_key, access, pd: pd.clone(), owner: Some(owner) })
    }

    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // After `ibv_fork_init` a child lacks the pages, and may have something else at their address.
        let may_free = self.pd.device().library_if_ours().is_some_and(|library| {
            // SAFETY: every view, and all posted work that used one, held the registration.
            let code = unsafe { (library.ibv_dereg_mr)(self.raw.as_ptr()) };
            match sys::Teardown::of(code) {
                sys::Teardown::Done => true,
                // The device has pinned pages, not their address. A heap would reuse the pages.
                sys::Teardown::Underway => matches!(self.owner, Some(Owner::Ours(_))),
                sys::Teardown::Failed => false,
            }
        });
        if !may_free {
            std::mem::forget(self.owner.take());
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("len", &self.len).finish_non_exhaustive()
    }
}

/// Pages of our own. Devices pin whole pages, which on the heap would be shared with other data.
pub struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping only unmaps its pages, which any thread may do.
unsafe impl Send for Mapping {}
// SAFETY: it has no methods on a shared reference.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> Result<Self> {
        if len == 0 || isize::try_from(len).is_err() {
            let cause = format!("the length is {len}, and must be 1 to {} bytes", isize::MAX);
            return Err(Error::new(ErrorKind::InvalidInput, REGISTER, cause));
        }
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        let Some(start) = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED) else {
            return Err(Error::os(REGISTER, sys::errno()));
        };
        // A fork would otherwise copy the pages, or before Linux 5.12 make them copy-on-write, which
        // parts the parent from the pages that the device writes to. A child sees zeros instead.
        // SAFETY: the range is the mapping just made.
        unsafe { libc::madvise(start.as_ptr(), len, libc::MADV_WIPEONFORK) };
        Ok(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and their registration is gone.
        unsafe { libc::munmap(self.start.as_ptr(), self.len) };
    }
}

/// Resolves `range` within `len` bytes.
#[inline]
pub fn within(operation: &'static str, range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(out_of_bounds(operation, start.unwrap_or(usize::MAX)..end.unwrap_or(usize::MAX), len)),
    }
}

#[cold]
fn out_of_bounds(operation: &'static str, range: Range<usize>, len: usize) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        operation,
        format!("the range {range:?} is not within its {len} bytes"),
    )
}
