//! The devices that ids are bound to.
//!
//! Programs keep objects on `id->verbs` long after the id is gone, so a device stays open once it is.
//! Only a removed one is let go, with its last id, because its removal may be waiting for that.

use std::ffi::{CStr, CString, c_int};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use ucma::cm::ReadDepths;
use ucma::internal::ProcessLocal;

use crate::entry::{self, Errno, Out, Result, lock};
use crate::ibv::{self, Zeroed, ibv_context, ibv_device, ibv_pd, ibv_xrcd};

/// An open device. It is never freed. Its atomics change under the registry's lock.
pub struct Device {
    pub context: *mut ibv_context,
    /// For the queue pairs of ids that are given none.
    pub pd: *mut ibv_pd,
    pub is_iwarp: bool,
    pub max_read_depths: ReadDepths,
    pub infiniband_ports: Vec<u8>,
    /// Leak checkers take a block for lost if pointers lead only to its middle, as `context` does.
    _allocation: *const u8,
    name: Name,
    /// A folder in sysfs that vanishes when the removal begins, if this process can see it.
    sysfs: Option<CString>,
    xrcd: AtomicPtr<ibv_xrcd>,
    leases: AtomicUsize,
    is_removed: AtomicBool,
}

// SAFETY: any thread may call on the objects of libibverbs.
unsafe impl Sync for Device {}

/// How the kernel names a device. Old kernels give no index, and a GUID may be shared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub index: Option<u32>,
    pub guid: u64,
}

impl Name {
    fn matches(self, other: Self) -> bool {
        self.guid == other.guid && self.index.zip(other.index).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl Device {
    fn open(name: Name, device: *mut ibv_device) -> Result<Self> {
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
            let depth = |limit: c_int| u8::try_from(limit).unwrap_or(u8::MAX);
            let sysfs = CStr::from_ptr((*device).dev_path.as_ptr());
            Ok(Self {
                context,
                pd: pd.as_ptr(),
                is_iwarp: (*device).transport_type == ibv::IBV_TRANSPORT_IWARP,
                max_read_depths: ReadDepths::new(depth(attr.max_qp_init_rd_atom), depth(attr.max_qp_rd_atom)),
                infiniband_ports: (1..=attr.phys_port_cnt).filter(is_infiniband).collect(),
                _allocation: ibv::allocation(context),
                name,
                sysfs: (!is_missing(sysfs)).then(|| sysfs.into()),
                xrcd: AtomicPtr::default(),
                leases: AtomicUsize::new(0),
                is_removed: AtomicBool::new(false),
            })
        }
    }

    /// The domain for XRC queues that are given none.
    pub fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let _registry = registry();
        if self.xrcd.load(Relaxed).is_null() {
            // SAFETY: the context is never freed.
            self.xrcd.store(unsafe { ibv::open_xrcd(self.context) }?.as_ptr(), Relaxed);
        }
        Ok(self.xrcd.load(Relaxed))
    }

    pub fn mark_removed(&self) {
        self.is_removed.store(true, Relaxed);
    }

    /// The registry must be locked.
    fn lease(&'static self) -> Lease {
        self.leases.fetch_add(1, Relaxed);
        Lease(self)
    }

    /// After a `chroot` all of sysfs is missing, which says nothing about the device.
    fn has_left_sysfs(&self) -> bool {
        self.sysfs.as_deref().is_some_and(is_missing) && !is_missing(c"/sys/class/infiniband_verbs")
    }

    /// Closes the descriptors of a removed device that nothing leases. The context's memory stays, so
    /// a program that frees its own objects after its ids gets errors rather than a crash.
    fn release_if_abandoned(&self) {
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
fn no_device() -> Errno {
    Errno(std::io::pipe().err().and_then(|error| error.raw_os_error()).unwrap_or(libc::ENODEV))
}

/// Keeps a device from being released.
pub struct Lease(&'static Device);

impl Deref for Lease {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _registry = registry();
        self.leases.fetch_sub(1, Relaxed);
        self.release_if_abandoned();
    }
}

#[derive(Default)]
struct Registry {
    /// The latest list of libibverbs, which keeps the devices in `listed` alive.
    list: Option<NonNull<*mut ibv_device>>,
    listed: Vec<(Name, *mut ibv_device)>,
    opened: Vec<&'static Device>,
}

// SAFETY: any thread may call on the objects of libibverbs.
unsafe impl Send for Registry {}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: ProcessLocal<Mutex<Registry>> = ProcessLocal::new();
    lock(REGISTRY.get())
}

impl Registry {
    fn refresh(&mut self) -> Result<()> {
        let mut count = 0;
        // SAFETY: the call fills in the count.
        let list = NonNull::new(without_forks(|| unsafe { ibv::ibv_get_device_list(&mut count) }));
        self.listed.clear();
        // SAFETY: the new list has that many devices, and nothing refers to the old one now.
        unsafe {
            if let Some(old) = std::mem::replace(&mut self.list, list) {
                ibv::ibv_free_device_list(old.as_ptr());
            }
            for &device in
                list.map_or(&[][..], |list| std::slice::from_raw_parts(list.as_ptr(), count as usize))
            {
                let index = ibv::ibv_get_device_index(device).try_into().ok();
                self.listed
                    .push((Name { index, guid: u64::from_be(ibv::ibv_get_device_guid(device)) }, device));
            }
        }
        self.listed.sort();
        self.opened.iter().for_each(|device| device.release_if_abandoned());
        if self.listed.is_empty() { Err(no_device()) } else { Ok(()) }
    }

    fn find_listed(&self, name: Name) -> Option<(Name, *mut ibv_device)> {
        self.listed.iter().copied().find(|(listed, _)| listed.matches(name))
    }

    fn open(&mut self, name: Name) -> Result<&'static Device> {
        let is_wanted = |device: &&Device| device.name.matches(name) && !device.is_removed.load(Relaxed);
        if let Some(device) = self.opened.iter().copied().rfind(is_wanted) {
            return Ok(device);
        }
        if self.find_listed(name).is_none() {
            self.refresh()?;
        }
        let (name, device) = self.find_listed(name).ok_or_else(no_device)?;
        let device = &*Box::leak(Box::new(Device::open(name, device)?));
        self.opened.push(device);
        Ok(device)
    }
}

/// Makes `fork` wait for `call`, in which libibverbs holds a lock that a child would need.
fn without_forks<T>(call: impl FnOnce() -> T) -> T {
    static mut GATE: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn close_gate() {
        // SAFETY: the mutex is initialised, and only these two functions touch it.
        unsafe { libc::pthread_mutex_lock(&raw mut GATE) };
    }
    extern "C" fn open_gate() {
        // SAFETY: as above; this thread, or its copy in a child, has closed the gate.
        unsafe { libc::pthread_mutex_unlock(&raw mut GATE) };
    }
    extern "C" fn register() {
        // SAFETY: the library is never unloaded.
        unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(open_gate)) };
    }
    // SAFETY: only this call touches the control. Unlike a `Once`, it survives a fork.
    unsafe { libc::pthread_once(&raw mut ONCE, register) };
    close_gate();
    let outcome = call();
    open_gate();
    outcome
}

/// Fails on a machine without RDMA devices. Programs rely on that to choose another transport.
pub fn require_any() -> Result<()> {
    let mut registry = registry();
    if registry.listed.is_empty() { registry.refresh() } else { Ok(()) }
}

pub fn lease(name: Name) -> Result<Lease> {
    let mut registry = registry();
    registry.open(name).map(Device::lease)
}

/// Every device that is present and can be opened.
pub fn lease_all() -> Result<Vec<Lease>> {
    let mut registry = registry();
    registry.refresh()?;
    let mut usable = Vec::new();
    for (name, _) in registry.listed.clone() {
        match registry.open(name) {
            Ok(device) => usable.push(device),
            Err(errno) if errno.is_exhaustion() => return Err(errno),
            Err(_) => {}
        }
    }
    Ok(usable.into_iter().map(Device::lease).collect())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Out<c_int>) -> *mut *mut ibv_context {
    let count = count.map(|count| count.write(0));
    entry::returning(ptr::null_mut(), |_| {
        let leases = lease_all()?;
        // SAFETY: the call touches no memory of ours.
        let list = unsafe { libc::calloc(leases.len() + 1, size_of::<*mut ibv_context>()) };
        let list = ibv::created(list)?.cast::<*mut ibv_context>();
        if let Some(count) = count {
            *count = leases.len() as c_int;
        }
        for (at, lease) in leases.into_iter().enumerate() {
            // SAFETY: the list has room for every device and a final null.
            unsafe { list.add(at).write(lease.context) };
            std::mem::forget(lease);
        }
        Ok(list.as_ptr())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    if list.is_null() {
        return;
    }
    entry::void(|| {
        // SAFETY: the list ends with a null.
        for context in (0..).map(|at| unsafe { *list.add(at) }).take_while(|context| !context.is_null()) {
            // A list from before a fork matches nothing.
            let device = registry().opened.iter().copied().find(|device| device.context == context);
            drop(device.map(Lease));
        }
        // SAFETY: `rdma_get_devices` allocated it.
        unsafe { libc::free(list.cast()) };
    });
}
