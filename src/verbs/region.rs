//! Registered memory that is shared with peers.

use std::ffi::c_void;
use std::ops::{BitOr, Range};
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::claims::{Claims, Conflict, Holder};
use super::registration::{REGISTER, Registration, Use};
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

/// A part of a region that posted work reads or fills. No thread may write there until it is dropped.
#[derive(Debug)]
pub(super) struct Claim {
    region: Region,
    start: usize,
    len: u32,
    holder: Holder,
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// `len` zero bytes, starting at a page boundary.
    #[doc(alias = "ibv_reg_mr", alias = "rdma_reg_read", alias = "rdma_reg_write")]
    pub fn new(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Registration::allocate(pd, len, access.to_raw(pd.device().transport()), Use::Region).map(Self::of)
    }

    /// The same for the library's own use. It does not [expose](ProtectionDomain::is_exposed) the domain.
    pub(crate) fn internal(pd: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Registration::allocate(pd, len, access.to_raw(pd.device().transport()), Use::Internal).map(Self::of)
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
    /// cannot reach it, and it takes no receive, which a provider may fill with the processor. The descriptor may be
    /// closed afterwards. Soft devices give [`ErrorKind::Unsupported`].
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

    #[inline]
    pub(super) fn claims(&self) -> &Claims {
        &self.0.claims
    }

    /// Claims a range of at most 2 GiB, for work on `queue` that will fill it.
    pub(super) fn claim_sink(
        &self,
        operation: &'static str,
        range: Range<usize>,
        queue: u32,
    ) -> Result<Claim> {
        if self.is_inherited() {
            return Err(Error::inherited(operation));
        }
        let holder = Holder::Queue(queue);
        self.0.claims.claim(&range, holder).map_err(|taken| in_use(operation, taken))?;
        Ok(Claim { region: self.clone(), start: range.start, len: range.len() as u32, holder })
    }

    /// Claims the bytes that work sends from `address`.
    pub(super) fn claim_source(&self, address: u64, len: u32) -> Claim {
        let (start, holder) = (address as usize - self.registration().start.addr().get(), Holder::Source);
        let _ = self.0.claims.claim(&(start..start + len as usize), holder);
        Claim { region: self.clone(), start, len, holder }
    }

    /// See [`Claims::add_sender`].
    #[inline]
    pub(super) fn add_sender(&self, queue: u32) {
        self.0.claims.add_sender(queue);
    }

    /// A forked child must not touch the lock of the claims.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.registration().pd.device().library_if_ours().is_none()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.region.is_inherited() {
            self.region.0.claims.release(&(self.start..self.start + self.len as usize), self.holder);
        }
    }
}

#[cold]
pub(super) fn in_use(operation: &'static str, (taken, holder): Conflict) -> Error {
    let does = if holder == Holder::Source { "may still send" } else { "will land in" };
    let cause = format!(
        "unfinished work {does} {taken:?} of the region; wait for its completion, or end its connection"
    );
    Error::new(ErrorKind::InvalidState, operation, cause)
}
