//! Registered memory that is shared with peers.

use std::ffi::c_void;
use std::ops::{BitOr, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::registration::{Owner, REGISTER, Registration, within};
use super::work::{Local, Memory};
use super::{ProtectionDomain, RemoteRegion, sys};
use crate::Result;
use crate::cm::Transport;

/// What peers may do to a [`Region`]. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_access_flags")]
pub struct Access(u32);

impl Access {
    /// Peers may do nothing.
    pub const NONE: Self = Self(0);
    /// Peers may write it.
    pub const REMOTE_WRITE: Self = Self(sys::IBV_ACCESS_REMOTE_WRITE);
    /// Peers may read it.
    pub const REMOTE_READ: Self = Self(sys::IBV_ACCESS_REMOTE_READ);
    /// Peers may change it with atomic operations.
    pub const REMOTE_ATOMIC: Self = Self(sys::IBV_ACCESS_REMOTE_ATOMIC);
    /// This end's RDMA reads land in it. iWARP delivers them as writes by the peer, so there
    /// this means [`REMOTE_WRITE`](Self::REMOTE_WRITE). Elsewhere it grants peers nothing.
    pub const READ_SINK: Self = Self(1 << 31);

    /// Whether it has all the rights of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    fn to_raw(self, transport: Transport) -> u32 {
        let peer_fills_it = self.contains(Self::READ_SINK) && transport == Transport::Iwarp;
        self.0 & !Self::READ_SINK.0 | if peer_fills_it { Self::REMOTE_WRITE.0 } else { 0 }
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Registered memory that peers, the device and other threads may change at any moment.
///
/// So it is copied in and out, and never lent as a slice:
///
/// ```compile_fail,E0608
/// fn misuse(region: &ucma::verbs::Region) -> u8 {
///     region[0]
/// }
/// ```
///
/// A copy that overlaps a write in time sees any mix of old and new bytes. Clones are handles to the
/// same memory. Peers lose access when the last handle is dropped and no posted work uses it.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_mr")]
pub struct Region(pub(super) Arc<Registration>);

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// `len` zero bytes, starting at a page boundary.
    #[doc(alias = "ibv_reg_mr", alias = "rdma_reg_read", alias = "rdma_reg_write")]
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Ok(Self(Arc::new(Registration::allocate(pd, len, access.to_raw(pd.device().transport()))?)))
    }

    /// Registers memory that you already have, such as huge pages or a mapped file.
    ///
    /// `owner` is dropped once the device has let go of the memory. That can be inside a poll, so
    /// its destructor must not post or poll. It is leaked in a forked child, and if the device is
    /// removed from under the process.
    ///
    /// # Safety
    /// `memory` must stay valid for reads and writes until `owner` is dropped. No reference to any of
    /// its bytes may be live while a peer, posted work or [`write_at`](Self::write_at) can change them.
    pub unsafe fn from_raw_parts(
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        within(REGISTER, ..1, memory.len())?;
        let access = access.to_raw(pd.device().transport());
        // SAFETY: the caller's promise.
        let registration = unsafe {
            Registration::new(pd, memory.cast(), memory.len(), access, Owner::Callers(Box::new(owner)))
        };
        Ok(Self(Arc::new(registration?)))
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Fills `bytes` from the region, starting at `offset`.
    #[inline]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        within("copy from the region", offset..offset.saturating_add(bytes.len()), self.len())?;
        // SAFETY: the range is within the region, which no slice overlaps.
        unsafe { copy_shared(self.as_ptr().add(offset), bytes.as_mut_ptr(), bytes.len()) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region, starting at `offset`.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        within("copy to the region", offset..offset.saturating_add(bytes.len()), self.len())?;
        fence(Ordering::Release);
        // SAFETY: the range is within the region, which no slice overlaps.
        unsafe { copy_shared(bytes.as_ptr(), self.as_ptr().add(offset), bytes.len()) };
        Ok(())
    }

    /// A range of it, as the local side of some work. The work keeps the region alive.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Local<'static>> {
        let range = within("slice the region", range, self.len())?;
        Ok(Local(Memory::Region(self.clone(), range)))
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.as_ptr().addr() as u64, self.len() as u64, self.0.remote_key)
    }

    /// The domain whose queue pairs, and their peers, can use it.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// Its first byte, for those who know by their own protocol when nobody writes.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    /// The `struct ibv_mr *`, valid while this handle lives. Do not deregister it.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.as_raw()
    }
}

/// Copies bytes that someone else may be writing.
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
