//! One open device.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use ucma::cm::ReadDepths;
use ucma::internal::{DeviceName, read_depths_of_device, sysfs};

use crate::entry::{Errno, Result, lock};
use crate::ibv::{self, Zeroed, ibv_context, ibv_device, ibv_pd, ibv_xrcd};

/// An open device. It is never freed. Its count of leases changes under the registry's lock.
pub struct Device {
    pub context: *mut ibv_context,
    /// For the queue pairs of ids that are given none.
    pub pd: *mut ibv_pd,
    pub is_iwarp: bool,
    pub max_read_depths: ReadDepths,
    pub infiniband_ports: Vec<u8>,
    /// Leak checkers take a block for lost if pointers lead only to its middle, as `context` does.
    _allocation: *const u8,
    pub(super) name: DeviceName,
    /// A folder in sysfs that vanishes when the removal begins, if this process can see it.
    sysfs: Option<CString>,
    xrcd: Mutex<*mut ibv_xrcd>,
    pub(super) leases: AtomicUsize,
    pub(super) is_removed: AtomicBool,
}

// SAFETY: any thread may call on the objects of libibverbs.
unsafe impl Sync for Device {}

impl Device {
    pub(super) fn open(name: DeviceName, device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the device is in a live list, and each call gets an open context and whole structs.
        unsafe {
            let context = ibv::created(ibv::ibv_open_device(device)).map_err(|_| no_device())?.as_ptr();
            let mut attr = ibv::ibv_device_attr::zeroed();
            let pd = ibv::check(ibv::ibv_query_device(context, &mut attr))
                .map_err(Errno)
                .and_then(|()| ibv::created(ibv::ibv_alloc_pd(context)))
                .inspect_err(|_| _ = ibv::ibv_close_device(context))?;
            let is_infiniband = |&port: &u8| {
                let mut attr = ibv::ibv_port_attr::zeroed();
                ibv::ibv_query_port(context, port, &mut attr) == 0
                    && attr.link_layer == ibv::LINK_LAYER_INFINIBAND
            };
            let sysfs = CStr::from_ptr((*device).dev_path.as_ptr());
            Ok(Self {
                context,
                pd: pd.as_ptr(),
                is_iwarp: (*device).transport_type == ibv::IBV_TRANSPORT_IWARP,
                max_read_depths: read_depths_of_device(attr.max_qp_init_rd_atom, attr.max_qp_rd_atom),
                infiniband_ports: (1..=attr.phys_port_cnt).filter(is_infiniband).collect(),
                _allocation: ibv::allocation(context),
                name,
                sysfs: (!is_missing(sysfs)).then(|| sysfs.into()),
                xrcd: Mutex::default(),
                leases: AtomicUsize::new(0),
                is_removed: AtomicBool::new(false),
            })
        }
    }

    /// The domain for XRC queues that are given none.
    pub fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let mut xrcd = lock(&self.xrcd);
        if xrcd.is_null() {
            // SAFETY: the context is never freed.
            *xrcd = unsafe { ibv::open_xrcd(self.context) }?.as_ptr();
        }
        Ok(*xrcd)
    }

    pub fn mark_removed(&self) {
        self.is_removed.store(true, Relaxed);
    }

    /// After a `chroot` all of sysfs is missing, which says nothing about the device.
    fn has_left_sysfs(&self) -> bool {
        self.sysfs.as_deref().is_some_and(is_missing) && Path::new(sysfs::VERBS).exists()
    }

    /// Closes the descriptors of a removed device that nothing leases. The context's memory stays, so
    /// a program that frees its own objects after its ids gets errors rather than a crash.
    pub(super) fn release_if_abandoned(&self) {
        // An id that is destroyed before its event is fetched never hears of the removal.
        let is_removed = || self.is_removed.load(Relaxed) || self.has_left_sysfs();
        if self.leases.load(Relaxed) == 0 && is_removed() {
            self.mark_removed();
            // SAFETY: the context is never freed, and its descriptors are its own.
            unsafe {
                for fd in [&raw mut (*self.context).async_fd, &raw mut (*self.context).cmd_fd] {
                    libc::close(fd.replace(-1));
                }
            }
        }
    }
}

fn is_missing(path: &CStr) -> bool {
    // SAFETY: the path is a C string.
    unsafe { libc::access(path.as_ptr(), libc::F_OK) != 0 && ibv::errno() == libc::ENOENT }
}

/// libibverbs reports a device that it lacks the descriptors to look at as absent.
pub(super) fn no_device() -> Errno {
    Errno(std::io::pipe().err().and_then(|error| error.raw_os_error()).unwrap_or(libc::ENODEV))
}
