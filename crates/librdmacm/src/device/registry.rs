//! Which devices there are, and which are open.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use ucma::internal::{DeviceName, FastLock, Guard, ProcessLocal, without_forks};

use super::context::{Device, no_device};
use crate::entry::Result;
use crate::ibv::{self, ibv_device};

#[derive(Default)]
pub struct Registry {
    /// The latest list of libibverbs, which keeps the devices in `listed` alive.
    list: Option<NonNull<*mut ibv_device>>,
    listed: Vec<(DeviceName, *mut ibv_device)>,
    pub opened: Vec<&'static Device>,
}

// SAFETY: any thread may call on the objects of libibverbs.
unsafe impl Send for Registry {}

#[inline]
pub fn registry() -> Guard<'static, Registry> {
    static REGISTRY: ProcessLocal<FastLock<Registry>> = ProcessLocal::new();
    REGISTRY.get().lock()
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
                let guid = u64::from_be(without_forks(|| ibv::ibv_get_device_guid(device)));
                self.listed.push((DeviceName { index, guid }, device));
            }
        }
        self.listed.sort();
        self.opened.iter().for_each(|device| device.release_if_abandoned());
        if self.listed.is_empty() { Err(no_device()) } else { Ok(()) }
    }

    fn find_listed(&self, name: DeviceName) -> Option<(DeviceName, *mut ibv_device)> {
        self.listed.iter().copied().find(|(listed, _)| listed.matches(name))
    }

    fn open(&mut self, name: DeviceName) -> Result<&'static Device> {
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

/// Fails on a machine without RDMA devices. Programs rely on that to choose another transport.
pub fn require_any() -> Result<()> {
    let mut registry = registry();
    if registry.listed.is_empty() { registry.refresh() } else { Ok(()) }
}

pub fn lease(name: DeviceName) -> Result<Lease> {
    let mut registry = registry();
    registry.open(name).map(Lease::new)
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
    Ok(usable.into_iter().map(Lease::new).collect())
}

/// Keeps a device from being released.
pub struct Lease(pub(super) &'static Device);

impl Lease {
    /// The registry must be locked.
    fn new(device: &'static Device) -> Self {
        device.leases.fetch_add(1, Relaxed);
        Self(device)
    }
}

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
