//! Registered memory that is shared with peers.

use std::ffi::c_void;
use std::ops::{BitOr, Range};
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::bounds::within;
use super::claims::{Claims, Holder};
use super::registration::{REGISTER, Registration};
use super::{ProtectionDomain, RegisterError, RemoteRegion, sys};
use crate::cm::Transport;
use crate::{Error, ErrorKind, Result};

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
    /// The device may reorder its accesses on the bus, which on some machines is much faster. A completion still
    /// follows its data, but a flag that a peer writes may be seen before what it wrote earlier. Kernels and
    /// devices without it ignore it.
    pub const RELAXED_ORDERING: Self = Self(sys::IBV_ACCESS_RELAXED_ORDERING);

    /// Whether it has all the rights of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// For memory that the device may write.
    fn to_raw(self, transport: Transport) -> u32 {
        let peer_fills_it = self.contains(Self::READ_SINK) && transport == Transport::Iwarp;
        let sink = if peer_fills_it { Self::REMOTE_WRITE.0 } else { 0 };
        self.0 & !Self::READ_SINK.0 | sink | sys::IBV_ACCESS_LOCAL_WRITE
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
/// Threads see each other's copies whole, but a copy that overlaps the device's write in time sees any mix of old
/// and new bytes. Clones are handles to the same memory. Peers lose access when the last handle is dropped and no
/// posted work uses it.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_mr")]
pub struct Region(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    registration: Registration,
    claims: Claims,
}

/// A part of a region where posted work will land. Until it is dropped, only that queue's work may write there.
#[derive(Debug)]
pub(super) struct Claim {
    region: Region,
    start: usize,
    len: u32,
    queue: u32,
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// `len` zero bytes, starting at a page boundary.
    #[doc(alias = "ibv_reg_mr", alias = "rdma_reg_read", alias = "rdma_reg_write")]
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Registration::allocate(pd, len, access.to_raw(pd.device().transport())).map(Self::of)
    }

    /// Takes over `memory`, and registers it where it is.
    ///
    /// It can be a `Vec<u8>`, a boxed slice, a mapping of huge pages, or anything else that lends its bytes.
    /// Unless [`into_inner`](Self::into_inner) takes it back, it is dropped as the `owner` of
    /// [`from_raw_parts`](Self::from_raw_parts) is.
    pub fn register<M>(pd: &ProtectionDomain, memory: M, access: Access) -> Result<Self, RegisterError<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let access = access.to_raw(pd.device().transport());
        let locate = |memory: &mut M| Ok(NonNull::from(memory.as_mut()));
        // SAFETY: the bytes are borrowed from the owner, and so are valid and ours alone until that is used again.
        unsafe { Registration::adopt(pd, memory, access, locate) }.map(Self::of)
    }

    /// Like [`register`](Self::register), for memory that nobody may write, such as a mapped file or an
    /// `Arc<[u8]>`. It can be sent and, with [`Access::REMOTE_READ`], read by peers.
    ///
    /// Before Linux 6.2 the kernel takes only a private mapping, and copies its pages.
    pub fn register_read_only<M>(
        pd: &ProtectionDomain,
        memory: M,
        access: Access,
    ) -> Result<Self, RegisterError<M>>
    where
        M: AsRef<[u8]> + Send + 'static,
    {
        if !(Access::REMOTE_READ | Access::RELAXED_ORDERING).contains(access) {
            let cause = "read-only memory cannot be written by peers, or take the result of a read";
            return Err(RegisterError::new(Error::new(ErrorKind::InvalidInput, REGISTER, cause), memory));
        }
        let locate = |memory: &mut M| Ok(NonNull::from(M::as_ref(memory)));
        // SAFETY: the bytes are borrowed from the owner, and so are valid until that is used again. Without
        // `IBV_ACCESS_LOCAL_WRITE`, neither the device nor `write_at` changes them.
        unsafe { Registration::adopt(pd, memory, access.0, locate) }.map(Self::of)
    }

    /// Deregisters the memory that it took over, and gives that back.
    ///
    /// Gives the region instead if a clone, a slice or posted work still uses it, if the memory is not an `M`, or
    /// if the device was removed.
    pub fn into_inner<M: 'static>(mut self) -> Result<M, Self> {
        // SAFETY: this is the only view, and is dropped if the memory comes back.
        let memory = Arc::get_mut(&mut self.0).and_then(|only| unsafe { only.registration.give_back() });
        memory.ok_or(self)
    }

    /// Registers memory that only a pointer leads to.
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
        let access = access.to_raw(pd.device().transport());
        // SAFETY: the caller's promise.
        Ok(Self::of(unsafe { Registration::adopt(pd, owner, access, |_| Ok(memory)) }?))
    }

    /// Registers `len` bytes from `offset` of a dma-buf, which is how a GPU exports its memory.
    ///
    /// Work and peers use it like any region, but [`read_at`](Self::read_at) and [`write_at`](Self::write_at)
    /// cannot reach it. The descriptor may be closed afterwards. Soft devices give [`ErrorKind::Unsupported`].
    #[doc(alias = "ibv_reg_dmabuf_mr", alias = "GPUDirect")]
    pub fn from_dma_buf(
        pd: &ProtectionDomain,
        dma_buf: impl AsFd,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let access = access.to_raw(pd.device().transport());
        Registration::of_dma_buf(pd, dma_buf.as_fd(), offset, len, access).map(Self::of)
    }

    fn of(registration: Registration) -> Self {
        Self(Arc::new(Shared { registration, claims: Claims::default() }))
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.registration().len
    }

    /// Fills `bytes` from the region, starting at `offset`.
    #[inline]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        const READ: &str = "copy from the region";
        let (range, source) = self.locate(READ, offset, bytes.len())?;
        // SAFETY: the range is within the region, where no slice overlaps `bytes`, and no thread writes it.
        let mut copy = || unsafe { copy_shared(source, bytes.as_mut_ptr(), bytes.len()) };
        if self.is_inherited() {
            copy();
        } else {
            self.0.claims.copy(range, Holder::Reader, copy).map_err(|taken| in_use(READ, taken))?;
        }
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// Fails with [`ErrorKind::InvalidState`] where a posted read or receive will land, until its completion is
    /// polled or its queue pair is gone. So work that was given up on never overwrites newer bytes.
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
        fence(Ordering::Release);
        // SAFETY: the range is within the region, which no slice overlaps, and no other thread is at it.
        let copy = || unsafe { copy_shared(bytes.as_ptr(), target, bytes.len()) };
        self.0.claims.copy(range, Holder::Writer, copy).map_err(|taken| in_use(WRITE, taken))
    }

    /// The range and the address of `len` bytes at `offset`, for a copy.
    #[inline(always)]
    fn locate(&self, operation: &'static str, offset: usize, len: usize) -> Result<(Range<usize>, *mut u8)> {
        let range = within(operation, offset..offset.saturating_add(len), self.len())?;
        if !self.registration().is_mapped() {
            let cause = "a dma-buf is not mapped into the process; use the API that exported it";
            return Err(Error::new(ErrorKind::Unsupported, operation, cause));
        }
        Ok((range, self.registration().start.as_ptr().wrapping_add(offset)))
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(
            self.registration().start.addr().get() as u64,
            self.len() as u64,
            self.registration().remote_key,
        )
    }

    /// The domain whose queue pairs, and their peers, can use it.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.registration().pd
    }

    /// Its first byte, for those who know by their own protocol when nobody writes. Null for a dma-buf.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        let registration = self.registration();
        if registration.is_mapped() { registration.start.as_ptr() } else { ptr::null_mut() }
    }

    /// The `struct ibv_mr *`, valid while this handle lives. Do not deregister it.
    pub fn as_raw(&self) -> *mut c_void {
        self.registration().as_raw()
    }

    #[inline]
    pub(super) fn registration(&self) -> &Registration {
        &self.0.registration
    }

    /// Claims a range of at most 2 GiB, for work on `queue` that will fill it.
    pub(super) fn claim(&self, operation: &'static str, range: Range<usize>, queue: u32) -> Result<Claim> {
        if self.is_inherited() {
            return Err(Error::inherited(operation));
        }
        self.0.claims.claim(&range, queue).map_err(|taken| in_use(operation, taken))?;
        Ok(Claim { region: self.clone(), start: range.start, len: range.len() as u32, queue })
    }

    /// A forked child must not touch the lock of the claims.
    #[inline]
    fn is_inherited(&self) -> bool {
        self.registration().pd.device().library_if_ours().is_none()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.region.is_inherited() {
            self.region.0.claims.release(&(self.start..self.start + self.len as usize), self.queue);
        }
    }
}

#[cold]
fn in_use(operation: &'static str, taken: Range<usize>) -> Error {
    let cause = format!(
        "unfinished work will land in {taken:?} of the region; wait for its completion, or close its connection"
    );
    Error::new(ErrorKind::InvalidState, operation, cause)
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
