//! Finding devices. Nothing is remembered here, so one that was just added is found.

use std::ffi::c_char;

use super::diagnosis;
use super::fork_gate::without_forks;
use super::sys::{self, Handle, Library};
use crate::cm::device::DeviceName;
use crate::cm::{DevicePort, Transport};
use crate::sysfs::KernelDevice;
use crate::{Error, ErrorKind, Result};

pub const OPEN: &str = "open the RDMA device";
const LIST: &str = "list the RDMA devices";

/// What is known of a device without opening it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_device")]
pub struct DeviceInfo {
    name: String,
    /// Its file in `/dev/infiniband`.
    pub(super) node: String,
    index: Option<u32>,
    guid: u64,
    transport: Transport,
}

impl DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel's index of it, unless the kernel or libibverbs is too old to tell.
    #[doc(alias = "ibv_get_device_index")]
    pub fn index(&self) -> Option<u32> {
        self.index
    }

    /// Its node GUID, as a number. It can be zero, or shared with another device.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// Its protocol family.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    pub(super) fn has(&self, port: DevicePort) -> bool {
        let ours = DeviceName { index: self.index, guid: self.guid };
        ours.matches(DeviceName { index: port.index(), guid: port.guid() })
    }
}

/// The devices that libibverbs can drive right now.
pub struct DeviceList {
    pub library: &'static Library,
    /// `None` if the kernel has no verbs interface loaded.
    list: Option<Handle<*mut sys::ibv_device>>,
    entries: Vec<Listed>,
}

pub struct Listed {
    pub info: DeviceInfo,
    /// Valid for as long as the list.
    pub raw: *mut sys::ibv_device,
}

impl DeviceList {
    pub fn new() -> Result<Self> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: the pointer is to an int.
        let list = match without_forks(|| Handle::new(unsafe { (library.ibv_get_device_list)(&mut count) })) {
            Ok(list) => list,
            Err(libc::ENOSYS) => return Ok(Self { library, list: None, entries: Vec::new() }),
            Err(errno) => return Err(diagnosis::explain(LIST, errno)),
        };
        // SAFETY: the list has `count` devices, and keeps them alive.
        let entries = (0..count as usize).map(|at| unsafe { Listed::new(library, *list.as_ptr().add(at)) });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by(|a, b| a.info.name.cmp(&b.info.name));
        Ok(Self { library, list: Some(list), entries })
    }

    pub fn infos(&self) -> Result<Vec<DeviceInfo>> {
        if self.entries.is_empty()
            && let Some(error) = self.why_missing(LIST, |_| true)
        {
            return Err(error);
        }
        Ok(self.entries.iter().map(|entry| entry.info.clone()).collect())
    }

    pub fn by_name(&self, name: &str) -> Result<&Listed> {
        self.entries.iter().find(|entry| entry.info.name == name).ok_or_else(|| {
            self.why_missing(OPEN, |device| device.name == name).unwrap_or_else(|| {
                let names: Vec<_> = self.entries.iter().map(|entry| entry.info.name()).collect();
                let others = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
                let cause = format!("no device is named {name:?}; this host has {others}");
                Error::new(ErrorKind::NoDevice, OPEN, cause).with_errno(libc::ENODEV)
            })
        })
    }

    pub fn by_port(&self, port: DevicePort) -> Result<&Listed> {
        self.entries.iter().find(|entry| entry.info.has(port)).ok_or_else(|| {
            self.why_missing(OPEN, |device| device.guid() == Some(port.guid()))
                .unwrap_or_else(|| diagnosis::explain(OPEN, libc::ENODEV))
        })
    }

    /// Explains the absence of a wanted device, if the kernel has one.
    fn why_missing(&self, operation: &'static str, wanted: impl Fn(&KernelDevice) -> bool) -> Option<Error> {
        if let Some(error) = diagnosis::descriptor_shortage(operation) {
            return Some(error);
        }
        let is_listed =
            |device: &KernelDevice| self.entries.iter().any(|entry| entry.info.name == device.name);
        let device = KernelDevice::all().find(|device| wanted(device) && !is_listed(device))?;
        Some(diagnosis::explain_unlisted(operation, &device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(list) = &self.list {
            // SAFETY: the list is ours. Devices opened from it hold references of their own.
            unsafe { (self.library.ibv_free_device_list)(list.as_ptr()) };
        }
    }
}

impl Listed {
    /// # Safety
    /// `raw` is an entry of a live device list.
    unsafe fn new(library: &Library, raw: *mut sys::ibv_device) -> Self {
        // SAFETY: the caller's promise. These fields never change.
        let info = unsafe {
            DeviceInfo {
                name: text(&(*raw).name),
                node: text(&(*raw).dev_name),
                index: library.ibv_get_device_index.and_then(|index_of| index_of(raw).try_into().ok()),
                guid: u64::from_be(without_forks(|| (library.ibv_get_device_guid)(raw))),
                transport: match (*raw).transport_type {
                    sys::IBV_TRANSPORT_IWARP => Transport::Iwarp,
                    _ => Transport::InfiniBand,
                },
            }
        };
        Self { info, raw }
    }
}

pub fn text(field: &[c_char]) -> String {
    field.iter().take_while(|&&c| c != 0).map(|c| char::from(c.to_ne_bytes()[0])).collect()
}
