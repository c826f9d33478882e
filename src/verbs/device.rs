//! Open devices, shared by the whole process.

use std::ffi::c_void;
use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use super::discovery::{DeviceInfo, DeviceList, Listed, OPEN, text};
use super::ops::Ops;
use super::provider::{Capabilities, soft_iwarp};
use super::sys::{self, Handle, Library, Zeroed};
use super::{diagnosis, lock, wait};
use crate::cm::device::read_depths_of_device;
use crate::cm::{DevicePort, ReadDepths, Transport};
use crate::driver::Driver;
use crate::process::{Epoch, ProcessLocal};
use crate::{Error, ErrorKind, Result};

/// The deepest queue whose work the ledger can tell apart.
pub(super) const MAX_DEPTH: u32 = 1 << 18;

/// What the transports allow.
const LONGEST_MESSAGE: u32 = 1 << 31;

/// The entries are weak, because an open device can hold up `rdma link delete`.
type OpenDevices = Vec<(DeviceInfo, Weak<Context>)>;
static OPEN_DEVICES: ProcessLocal<Mutex<OpenDevices>> = ProcessLocal::new();

/// An open RDMA device.
///
/// Opening one that is already open gives another handle to it, as cloning does. It closes when the
/// last handle, and the last object made from it, is dropped. Its descriptor is readable while
/// [asynchronous events](Self::try_next_event) wait.
///
/// A software device does no work after a `setuid` or `setgid`, so opening it then gives a new one.
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device(Arc<Context>);

struct Context {
    raw: Handle<sys::ibv_context>,
    library: &'static Library,
    epoch: Epoch,
    /// The effective user and group that opened it.
    credentials: (u32, u32),
    info: DeviceInfo,
    limits: Limits,
    /// The most bytes that all its ports carry in one send, write or read.
    longest_message: u32,
    driver: &'static Driver,
    firmware: String,
    capabilities: Capabilities,
    /// See [`soft_iwarp`].
    cover: Option<Handle<sys::ibv_cq>>,
}

/// The most that a device offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_device_attr")]
pub struct Limits {
    /// Its ports, which are numbered from 1.
    pub ports: u8,
    /// Queue pairs.
    pub queue_pairs: u32,
    /// Work in one send or receive queue.
    pub queue_depth: u32,
    /// Receives in one shared receive queue; 0 if it has no such queues.
    pub shared_queue_depth: u32,
    /// Completions in one completion queue.
    pub completions: u32,
    /// The interrupts among which completion queues can choose.
    pub completion_vectors: u32,
    /// Ranges in one [list](super::Local::list).
    #[doc(alias = "max_sge")]
    pub ranges: u32,
    /// Ranges in the list that one read fills.
    #[doc(alias = "max_sge_rd")]
    pub read_ranges: u32,
    /// Registrations of memory.
    pub registrations: u32,
    /// Bytes in one registration.
    pub registration_len: u64,
    /// Reads and atomics in flight on one queue pair.
    pub read_depths: ReadDepths,
    /// Multicast groups.
    pub multicast_groups: u32,
    /// Whether it has atomic operations.
    pub atomics: bool,
}

impl Limits {
    fn from_raw(raw: &sys::ibv_device_attr, completion_vectors: i32) -> Self {
        let count = |value: i32| value.max(0).unsigned_abs();
        Self {
            ports: raw.phys_port_cnt,
            queue_pairs: count(raw.max_qp),
            queue_depth: count(raw.max_qp_wr).min(MAX_DEPTH),
            shared_queue_depth: count(raw.max_srq_wr).min(MAX_DEPTH),
            completions: count(raw.max_cqe),
            completion_vectors: count(completion_vectors).max(1),
            ranges: count(raw.max_sge).max(1),
            read_ranges: count(raw.max_sge_rd).max(1),
            registrations: count(raw.max_mr),
            registration_len: raw.max_mr_size,
            read_depths: read_depths_of_device(raw.max_qp_init_rd_atom, raw.max_qp_rd_atom),
            multicast_groups: count(raw.max_mcast_grp),
            atomics: raw.atomic_cap != sys::IBV_ATOMIC_NONE,
        }
    }
}

impl Device {
    /// The devices that libibverbs can drive, by name. None is opened.
    ///
    /// If the kernel has devices and libibverbs can drive none, the error says why.
    #[doc(alias = "ibv_get_device_list", alias = "rdma_get_devices", alias = "rdma_free_devices")]
    pub fn list() -> Result<Vec<DeviceInfo>> {
        DeviceList::new()?.infos()
    }

    /// Opens the device that an id is bound to. That is cheap if it is already open.
    #[doc(alias = "ibv_open_device")]
    pub fn open(port: DevicePort) -> Result<Self> {
        let by_index = |info: &DeviceInfo| info.index().is_some() && info.index() == port.index();
        if let Some(device) = Self::find_open(&lock(OPEN_DEVICES.get()), by_index) {
            return Ok(device);
        }
        Self::open_listed(|list| list.by_port(port))
    }

    /// Opens the device with that name, such as `mlx5_0`.
    pub fn open_by_name(name: &str) -> Result<Self> {
        Self::open_listed(|list| list.by_name(name))
    }

    /// Looks twice before it blames the installation: libibverbs silently leaves out a device that is
    /// just coming or going, and all of them while the process has no descriptor to spare.
    fn open_listed(pick: impl Fn(&DeviceList) -> Result<&Listed>) -> Result<Self> {
        let open = || DeviceList::new().and_then(|list| Self::share(list.library, pick(&list)?));
        open().or_else(|error| if error.kind() == ErrorKind::NotInstalled { open() } else { Err(error) })
    }

    fn find_open(open: &OpenDevices, wanted: impl Fn(&DeviceInfo) -> bool) -> Option<Self> {
        let is_usable = |context: &Arc<Context>| {
            !context.capabilities.is_tied_to_credentials || context.credentials == credentials()
        };
        // The latest, since a process that gets its old credentials back does not get the kernel's record of them.
        let (_, context) = open.iter().rfind(|(info, context)| wanted(info) && context.strong_count() > 0)?;
        context.upgrade().filter(is_usable).map(Self)
    }

    fn share(library: &'static Library, listed: &Listed) -> Result<Self> {
        let same = |info: &DeviceInfo| match info.index() {
            Some(index) => listed.info.index() == Some(index),
            None => listed.info == *info,
        };
        // Held while opening: objects of two contexts cannot be mixed, so there must be only one.
        let mut open = lock(OPEN_DEVICES.get());
        if let Some(device) = Self::find_open(&open, same) {
            return Ok(device);
        }
        let context = Arc::new(Context::open(library, listed)?);
        open.retain(|(_, context)| context.strong_count() > 0);
        open.push((listed.info.clone(), Arc::downgrade(&context)));
        Ok(Self(context))
    }

    /// Its name, index and GUID, as they were when it was opened.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The kernel's name for it.
    pub fn name(&self) -> &str {
        self.0.info.name()
    }

    /// Whether the kernel still offers it. A removal begins by withdrawing its node, and may then wait for us.
    pub(crate) fn is_present(&self) -> bool {
        if_simulated!(host => self.0.info.index().and_then(|index| host.driver_id(index)).is_some());
        let class = std::path::Path::new(crate::sysfs::VERBS);
        // Where sysfs is hidden, nothing can be told.
        class.join(&self.0.info.node).try_exists().unwrap_or(true) || !class.exists()
    }

    /// Its protocol family.
    #[inline]
    pub fn transport(&self) -> Transport {
        self.0.info.transport()
    }

    /// The name of its driver, such as `mlx5`, if this crate knows that driver's ways.
    ///
    /// With any other, connections rely on no optional feature.
    pub fn driver(&self) -> Option<&'static str> {
        self.0.driver.name
    }

    /// The version of its firmware, in the vendor's form.
    #[doc(alias = "fw_ver")]
    pub fn firmware(&self) -> &str {
        &self.0.firmware
    }

    #[inline]
    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    pub(super) fn longest_message(&self) -> u32 {
        self.0.longest_message
    }

    /// The most that it offers.
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The `struct ibv_context *`, valid while this handle lives. Do not close it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.0.raw.as_ptr()
    }

    /// The library, unless this is a forked child, where any call would act on the parent's objects.
    #[inline]
    pub(super) fn library(&self, operation: &'static str) -> Result<&'static Library> {
        self.library_if_ours().ok_or_else(|| Error::inherited(operation))
    }

    /// For destructors, which in a forked child must do nothing.
    #[inline]
    pub(super) fn library_if_ours(&self) -> Option<&'static Library> {
        (!self.0.epoch.is_inherited()).then_some(self.0.library)
    }

    /// The provider's functions for the data path. They are valid while the device is open.
    pub(super) fn ops(&self) -> Ops {
        // SAFETY: the context lives as long as `self`, and its table is fixed once it is open.
        Ops::new(unsafe { &(*self.raw()).ops }, self.0.epoch)
    }

    /// Checks a size against a limit first, since the kernel would only say EINVAL.
    pub(super) fn check_size(
        &self,
        operation: &'static str,
        what: &str,
        size: u32,
        allowed: RangeInclusive<u32>,
    ) -> Result<()> {
        if allowed.contains(&size) {
            return Ok(());
        }
        let (name, least, most) = (self.name(), allowed.start(), allowed.end());
        let cause = format!("the {what} is {size}, and {name} allows {least} to {most}");
        Err(Error::new(ErrorKind::InvalidInput, operation, cause))
    }
}

fn credentials() -> (u32, u32) {
    // SAFETY: the calls touch no memory.
    unsafe { (libc::geteuid(), libc::getegid()) }
}

impl Context {
    fn open(library: &'static Library, listed: &Listed) -> Result<Self> {
        // First, because it takes a descriptor for a moment. If there is none, opening fails too.
        let mut driver = Driver::of(listed.info.index());
        // SAFETY: the entry is borrowed from a live list.
        let raw = Handle::new(unsafe { (library.ibv_open_device)(listed.raw) })
            .map_err(|errno| diagnosis::explain_open(OPEN, errno, &listed.info.node))?;
        // A sandbox can forbid that question.
        if driver.name.is_none() {
            // SAFETY: the context is open.
            let file = Ops::file_of(unsafe { &(*raw.as_ptr()).ops });
            driver = file.map_or(driver, |file| Driver::with_provider(&file));
        }
        let mut context = Self {
            raw,
            library,
            epoch: Epoch::current(),
            credentials: credentials(),
            info: listed.info.clone(),
            limits: Limits::default(),
            longest_message: LONGEST_MESSAGE,
            driver,
            firmware: String::new(),
            capabilities: Capabilities::of(driver, listed.info.transport()),
            cover: None,
        };

        let mut attributes = sys::ibv_device_attr::zeroed();
        // SAFETY: the context is open, and the struct is the one that the call fills.
        sys::check(unsafe { (library.ibv_query_device)(context.raw.as_ptr(), &mut attributes) })
            .and_then(|()| wait::set_nonblocking(context.event_fd()))
            .map_err(|errno| diagnosis::explain(OPEN, errno))?;
        // SAFETY: the context is open.
        context.limits = Limits::from_raw(&attributes, unsafe { (*context.raw.as_ptr()).num_comp_vectors });
        context.firmware = text(&attributes.fw_ver);
        if !context.capabilities.understates_message_len {
            let claims = (1..=context.limits.ports).filter_map(|port| context.longest_message_of(port));
            context.longest_message = claims.fold(LONGEST_MESSAGE, u32::min);
        }
        if context.capabilities.has_bad_queue_offset {
            // SAFETY: the context has just been opened.
            context.cover = unsafe { soft_iwarp::cover_bad_offset(library, context.raw.as_ptr()) };
        }
        Ok(context)
    }

    /// `None` if the port does not say.
    fn longest_message_of(&self, port: u8) -> Option<u32> {
        let mut raw = sys::ibv_port_attr::zeroed();
        // SAFETY: the context is open, and the struct is no smaller than what the call fills.
        let code = unsafe { (self.library.ibv_query_port)(self.raw.as_ptr(), port, &mut raw) };
        (code == 0 && raw.max_msg_sz > 0).then_some(raw.max_msg_sz)
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until the context is closed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.epoch.is_inherited() {
            if let Some(cover) = self.cover.take() {
                // SAFETY: nothing else has seen it.
                unsafe { (self.library.ibv_destroy_cq)(cover.as_ptr()) };
            }
            // SAFETY: everything made from the context held it, and so is gone.
            unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) };
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.event_fd()
    }
}

impl AsRawFd for Device {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// Handles are equal if they are to the same open device.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
