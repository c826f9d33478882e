//! Memory that a device may touch. Buffers and regions are views of it.

use std::any::{Any, TypeId};
use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use super::sys::{self, Handle};
use super::{ProtectionDomain, RegisterError, deferral, diagnosis};
use crate::{Error, ErrorKind, Result};

pub const REGISTER: &str = "register memory";

/// What keeps registered memory valid. It is dropped after the memory is deregistered.
pub enum Owner {
    Ours(#[expect(dead_code, reason = "only kept alive")] Mapping, Use),
    Callers(Boxed),
    /// The kernel holds it.
    DmaBuf,
}

/// What memory is allocated for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// It is lent as a slice, which cannot fail, so a forked child needs a copy.
    Buffer,
    Region,
    /// The program never sees it.
    Internal,
}

/// A caller's value, which nobody touches until it is given back. Unlike a `Box`, moving this does not claim to
/// be the only way to the bytes inside.
pub struct Boxed(NonNull<dyn Any + Send>, TypeId);

impl Boxed {
    pub fn new<M: Any + Send>(value: M) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value) as Box<dyn Any + Send>)), TypeId::of::<M>())
    }

    /// # Safety
    /// The value must be an `M`, and nothing may use its memory any more.
    unsafe fn into_inner<M>(self) -> M {
        // SAFETY: the pointer is from a box of an `M`, which is not dropped again.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.cast::<M>().as_ptr()) }
    }
}

impl Drop for Boxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub struct Registration {
    /// `None` if the memory is not registered, or no longer.
    raw: Option<Handle<sys::ibv_mr>>,
    /// The id of the domain that it is registered in, or 0.
    domain: usize,
    /// The address by which the device knows it, which for a dma-buf is nothing else.
    pub start: NonNull<u8>,
    pub len: usize,
    pub local_key: u32,
    pub remote_key: u32,
    /// Bits of `enum ibv_access_flags`.
    pub access: u32,
    /// Whether it is the program's, and peers can reach it.
    is_exposed: bool,
    pub pd: ProtectionDomain,
    /// `None` once it is given back.
    owner: Option<Owner>,
}

// SAFETY: a registration never touches its memory. The views answer for their own accesses.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `len` fresh zero bytes, starting at a page boundary.
    pub fn allocate(pd: &ProtectionDomain, len: usize, access: u32, purpose: Use) -> Result<Self> {
        let mapping = Mapping::new(len, purpose == Use::Buffer && *COPIES_PINNED_PAGES)?;
        let memory = NonNull::slice_from_raw_parts(mapping.start.cast(), len);
        // SAFETY: the mapping owns these bytes.
        let raw = unsafe { register(pd, memory, access) }?;
        Ok(Self::new(pd, raw, memory, access, Owner::Ours(mapping, purpose)))
    }

    /// Takes over `owner`, and registers the memory that `locate` finds in it.
    ///
    /// # Safety
    /// That memory must stay valid for `access`, for as long as `owner` is neither moved nor used.
    pub unsafe fn adopt<M: Any + Send>(
        pd: &ProtectionDomain,
        owner: M,
        access: u32,
        locate: impl FnOnce(&mut M) -> Result<NonNull<[u8]>>,
    ) -> Result<Self, RegisterError<M>> {
        let owner = Boxed::new(owner);
        // SAFETY: the box holds an `M`, to which this is the only reference.
        let located = locate(unsafe { owner.0.cast::<M>().as_mut() });
        // SAFETY: the caller's promise. The owner stays in its box.
        match located.and_then(|memory| Ok((unsafe { register(pd, memory, access) }?, memory))) {
            Ok((raw, memory)) => Ok(Self::new(pd, raw, memory, access, Owner::Callers(owner))),
            // SAFETY: the box holds an `M`, whose memory was not registered.
            Err(error) => Err(RegisterError::new(error, unsafe { owner.into_inner() })),
        }
    }

    fn new(
        pd: &ProtectionDomain,
        raw: Handle<sys::ibv_mr>,
        memory: NonNull<[u8]>,
        access: u32,
        owner: Owner,
    ) -> Self {
        // SAFETY: the registration has just been made.
        let (local_key, remote_key) = unsafe { ((*raw.as_ptr()).lkey, (*raw.as_ptr()).rkey) };
        let (start, len) = (memory.cast(), memory.len());
        let remote =
            sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_ATOMIC;
        let is_exposed = access & remote != 0 && !matches!(owner, Owner::Ours(_, Use::Internal));
        let (raw, domain, owner) = (Some(raw), pd.id(), Some(owner));
        let registration = Self {
            raw,
            domain,
            start,
            len,
            local_key,
            remote_key,
            access,
            is_exposed,
            pd: pd.clone(),
            owner,
        };
        pd.count(registration.locked_bytes(), is_exposed.into());
        registration
    }

    fn locked_bytes(&self) -> isize {
        // SAFETY: the call touches no memory.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let span = self.start.addr().get() % page + self.len;
        if self.is_mapped() { span.next_multiple_of(page).cast_signed() } else { 0 }
    }

    /// Holds `bytes`, which must not be empty, with no registration. Every post refuses it.
    pub fn stand_in(pd: &ProtectionDomain, mut bytes: Vec<u8>) -> Self {
        let (start, len) = (NonNull::from(&mut bytes[..]).cast(), bytes.len());
        let (pd, owner) = (pd.clone(), Some(Owner::Callers(Boxed::new(bytes))));
        Self {
            raw: None,
            domain: 0,
            start,
            len,
            local_key: 0,
            remote_key: 0,
            access: 0,
            is_exposed: false,
            pd,
            owner,
        }
    }

    /// Registers `len` bytes of a dma-buf, from `offset`.
    pub fn of_dma_buf(
        pd: &ProtectionDomain,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: u32,
    ) -> Result<Self> {
        /// The address is ours to choose, but within the largest page it must agree with the offset.
        const LARGEST_PAGE: usize = 1 << 30;
        let library = pd.device().library(REGISTER)?;
        check_len(len)?;
        let Some(register) = library.ibv_reg_dmabuf_mr else {
            let cause = "this libibverbs knows no dma-buf; upgrade to rdma-core 34";
            return Err(Error::new(ErrorKind::Unsupported, REGISTER, cause));
        };
        let address = NonZero::<usize>::MIN.saturating_add(LARGEST_PAGE - 1 + offset as usize % LARGEST_PAGE);
        // SAFETY: the domain is alive, and no memory of the process is involved.
        let raw = unsafe {
            register(pd.raw(), offset, len, address.get() as u64, fd.as_raw_fd(), access.cast_signed())
        };
        let raw = Handle::new(raw).map_err(|errno| explain_dma_buf(errno, pd))?;
        let memory = NonNull::slice_from_raw_parts(NonNull::dangling().with_addr(address), len);
        Ok(Self::new(pd, raw, memory, access, Owner::DmaBuf))
    }

    /// Whether the processor can reach the memory.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        !matches!(self.owner, Some(Owner::DmaBuf))
    }

    /// Whether the library has allocated the memory.
    #[inline]
    pub fn is_allocated(&self) -> bool {
        matches!(self.owner, Some(Owner::Ours(..)))
    }

    /// Checks that queues of the domain with this id can use it.
    #[inline]
    pub fn check_domain(&self, operation: &'static str, domain: usize) -> Result<()> {
        if self.domain == domain { Ok(()) } else { Err(self.explain_domain(operation)) }
    }

    #[cold]
    fn explain_domain(&self, operation: &'static str) -> Error {
        if self.raw.is_none() {
            let cause = "the buffer could not be registered when it was made, for want of locked memory; raise `ulimit -l`";
            return Error::new(ErrorKind::ResourceExhausted, operation, cause);
        }
        Error::new(
            ErrorKind::InvalidInput,
            operation,
            "the memory is registered in another protection domain",
        )
    }

    /// Deregisters the memory and gives its owner back, if that is an `M` and the device lets go.
    ///
    /// # Safety
    /// If this gives the owner, the only view that is left must be dropped unused.
    pub unsafe fn give_back<M: Any>(&mut self) -> Option<M> {
        let is_wanted = matches!(&self.owner, Some(Owner::Callers(owner)) if owner.1 == TypeId::of::<M>());
        if !is_wanted || self.deregister() != sys::Teardown::Done {
            return None;
        }
        match self.owner.take()? {
            // SAFETY: the type was checked, and neither the device nor a view uses the memory.
            Owner::Callers(owner) => Some(unsafe { owner.into_inner() }),
            Owner::Ours(..) | Owner::DmaBuf => None,
        }
    }

    fn deregister(&mut self) -> sys::Teardown {
        let Some(raw) = &self.raw else { return sys::Teardown::Done };
        // After `ibv_fork_init` a child lacks the pages, and may have something else at their address.
        let Some(library) = self.pd.device().library_if_ours() else { return sys::Teardown::Failed };
        // SAFETY: all posted work that used the memory held the registration.
        let teardown = sys::Teardown::of(unsafe { (library.ibv_dereg_mr)(raw.as_ptr()) });
        if teardown == sys::Teardown::Done {
            self.raw = None;
            self.pd.count(-self.locked_bytes(), -isize::from(self.is_exposed));
        }
        teardown
    }

    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ref().map_or(ptr::null_mut(), |raw| raw.as_ptr().cast())
    }
}

/// # Safety
/// The memory must stay valid for `access` until it is deregistered.
unsafe fn register(pd: &ProtectionDomain, memory: NonNull<[u8]>, access: u32) -> Result<Handle<sys::ibv_mr>> {
    let library = pd.device().library(REGISTER)?;
    if memory.is_empty() {
        let cause = "its length is 0; of a `Vec` only the length counts, not the capacity";
        return Err(Error::new(ErrorKind::InvalidInput, REGISTER, cause));
    }
    // No peer could use that right, and mana refuses it.
    let access = if pd.device().limits().atomics { access } else { access & !sys::IBV_ACCESS_REMOTE_ATOMIC };
    // SAFETY: the domain is alive, and the caller vouches for the memory.
    let raw = unsafe { (library.ibv_reg_mr)(pd.raw(), memory.as_ptr().cast(), memory.len(), access) };
    Handle::new(raw).map_err(|errno| explain(errno, pd, memory.len(), access))
}

#[cold]
fn explain(errno: i32, pd: &ProtectionDomain, len: usize, access: u32) -> Error {
    let error = diagnosis::explain_pinning(REGISTER, errno);
    let cause = match errno {
        libc::ENOMEM if len > 1 << 30 && pd.device().capabilities().lists_pages_in_one_block => {
            let cause = format!(
                "{len} bytes are probably too many for one registration, which on Soft-RoCE takes up to 1 GiB; \
                 register smaller parts. Otherwise: {}",
                error.cause()
            );
            return error.because(ErrorKind::ResourceExhausted, cause);
        }
        libc::EFAULT if access & sys::IBV_ACCESS_LOCAL_WRITE != 0 => {
            "the kernel cannot pin it for writing: it is read-only, or maps a file on a disk or past its end; \
             see `Region::register_read_only`"
        }
        libc::EFAULT => {
            "the kernel cannot pin it: it is not readable, or maps a device or a file past its end; \
             before Linux 6.2, a read-only mapping must also be private (`MAP_PRIVATE`)"
        }
        _ => return error,
    };
    error.because(ErrorKind::InvalidInput, cause)
}

#[cold]
fn explain_dma_buf(errno: i32, pd: &ProtectionDomain) -> Error {
    let error = diagnosis::explain_creation(REGISTER, errno);
    match errno {
        libc::EOPNOTSUPP | libc::EPROTONOSUPPORT => error.because(
            ErrorKind::Unsupported,
            format!("{} cannot use a dma-buf, or the kernel is older than 5.12", pd.device().name()),
        ),
        libc::EINVAL => error
            .because(ErrorKind::InvalidInput, "the descriptor is no dma-buf, or the range is not within it"),
        _ => error,
    }
}

fn check_len(len: usize) -> Result<()> {
    if len == 0 || isize::try_from(len).is_err() {
        let cause = format!("the length is {len}, and must be 1 to {} bytes", isize::MAX);
        return Err(Error::new(ErrorKind::InvalidInput, REGISTER, cause));
    }
    Ok(())
}

impl Drop for Registration {
    fn drop(&mut self) {
        if deferral::is_active() {
            let (raw, owner, pd) = (self.raw.take(), self.owner.take(), self.pd.clone());
            return deferral::postpone(Box::new(Self { raw, owner, pd, ..*self }));
        }
        let may_free = match self.deregister() {
            sys::Teardown::Done => true,
            // The device has pinned pages, not their address. A heap would reuse the pages.
            sys::Teardown::Underway => matches!(self.owner, Some(Owner::Ours(..))),
            sys::Teardown::Failed => false,
        };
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

/// Whether a fork gives the child copies of pinned pages, as it does from Linux 5.12 on. Before that it makes them
/// copy-on-write, which parts the parent from the pages that the device writes to.
static COPIES_PINNED_PAGES: LazyLock<bool> = LazyLock::new(|| {
    let release = nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned());
    release.is_ok_and(|release| {
        release.split('.').map_while(|part| part.parse::<u32>().ok()).take(2).ge([5, 12])
    })
});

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
    fn new(len: usize, is_inherited: bool) -> Result<Self> {
        check_len(len)?;
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        let Some(start) = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED) else {
            return Err(Error::os(REGISTER, sys::errno()));
        };
        // That spares a fork the copy.
        if !is_inherited {
            // SAFETY: the range is the mapping just made.
            unsafe { libc::madvise(start.as_ptr(), len, libc::MADV_WIPEONFORK) };
        }
        Ok(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and their registration is gone.
        unsafe { libc::munmap(self.start.as_ptr(), self.len) };
    }
}
