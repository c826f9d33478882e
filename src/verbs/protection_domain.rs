//! Protection domains.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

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
}

impl ProtectionDomain {
    /// A new, empty domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn new(device: &Device) -> Result<Self> {
        const CREATE: &str = "create a protection domain";
        let library = device.library(CREATE)?;
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (library.ibv_alloc_pd)(device.raw()) })
            .map_err(|errno| diagnosis::explain(CREATE, errno))?;
        Ok(Self(Arc::new(Domain { raw, device: device.clone(), locked_bytes: AtomicUsize::new(0) })))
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

    pub(super) fn note_locked(&self, bytes: isize) {
        self.0.locked_bytes.fetch_add(bytes.cast_unsigned(), Ordering::Relaxed);
    }

    /// The `struct ibv_pd *`, valid while this handle lives. Do not deallocate it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    /// A number other than 0 that no other domain has while this one lives.
    #[inline]
    pub(super) fn id(&self) -> usize {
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
