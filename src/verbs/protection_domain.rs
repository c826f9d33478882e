//! Protection domains.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::sys::{self, Handle};
use super::{Device, diagnosis};
use crate::Result;

/// A group of queue pairs and the memory that they may use. Clones are handles to the same one.
///
/// The peer of any queue pair in a domain can reach every [`Region`](super::Region) in it, and keys
/// can be guessed. Give peers that do not trust each other separate domains.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_pd")]
pub struct ProtectionDomain(Arc<Domain>);

#[derive(Debug)]
struct Domain {
    raw: Handle<sys::ibv_pd>,
    device: Device,
    locked_bytes: AtomicUsize,
    exposed_regions: AtomicUsize,
    was_exposed: AtomicBool,
}

impl ProtectionDomain {
    /// A new, empty domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn new(device: &Device) -> Result<Self> {
        const CREATE: &str = "create a protection domain";
        let library = device.library(CREATE)?;
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (library.ibv_alloc_pd)(device.raw()) })
            .map_err(|errno| diagnosis::explain_creation(CREATE, errno))?;
        let (locked_bytes, exposed_regions, was_exposed) = Default::default();
        Ok(Self(Arc::new(Domain { raw, device: device.clone(), locked_bytes, exposed_regions, was_exposed })))
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The whole pages that are registered in it, in bytes, as they count against `ulimit -l`.
    pub fn locked_bytes(&self) -> usize {
        self.0.locked_bytes.load(Ordering::Relaxed)
    }

    /// Whether peers can reach any memory of the program's in it.
    pub(crate) fn is_exposed(&self) -> bool {
        self.0.exposed_regions.load(Ordering::Relaxed) > 0
    }

    /// Whether they ever could.
    pub(crate) fn was_exposed(&self) -> bool {
        self.is_exposed() || self.0.was_exposed.load(Ordering::Relaxed)
    }

    /// Counts a registration that has come or gone.
    pub(super) fn count(&self, locked_bytes: isize, exposed_regions: isize) {
        self.0.locked_bytes.fetch_add(locked_bytes.cast_unsigned(), Ordering::Relaxed);
        self.0.exposed_regions.fetch_add(exposed_regions.cast_unsigned(), Ordering::Relaxed);
        self.0.was_exposed.fetch_or(exposed_regions != 0, Ordering::Relaxed);
    }

    /// The `struct ibv_pd *`, valid while this handle lives. Do not deallocate it.
    pub fn as_raw(&self) -> *mut c_void {
        // Whatever C code registers in it is out of our sight.
        self.0.exposed_regions.fetch_or(1 << (usize::BITS - 1), Ordering::Relaxed);
        self.raw().cast()
    }

    /// A number other than 0 that no other domain has while this one lives.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// How many handles there are. Each registration, queue pair, shared queue and address handle has one.
    pub(crate) fn handle_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.as_ptr()
    }
}

/// Handles are equal if they are to the same domain.
impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl Drop for Domain {
    fn drop(&mut self) {
        if let Some(library) = self.device.library_if_ours() {
            // SAFETY: everything in the domain held it, and so is gone.
            unsafe { (library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        }
    }
}
