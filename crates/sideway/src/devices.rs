//! From the device that the kernel names to sideway's context for it.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Mutex, Weak};
use std::{io, mem, slice};

use rdma_mummy_sys::{ibv_device, ibv_free_device_list, ibv_get_device_list, ibv_get_device_name};
use ucma::cm::{DevicePort, ReadDepths};
use ucma::internal::{ProcessLocal, read_depths_of_device};

use crate::ibverbs::device::{DeviceInfo, DeviceList};
use crate::ibverbs::device_context::DeviceContext;

/// A device's index and GUID.
type DeviceKey = (Option<u32>, u64);

/// Weak, because the removal of a device may wait until every process has closed it.
static OPEN: ProcessLocal<Mutex<HashMap<DeviceKey, Weak<DeviceContext>>>> = ProcessLocal::new();

/// The context of an id's device, on which its queue pair has to be created.
///
/// A device is opened once, and all its ids and ports get the same `Arc`. It is closed with its last user.
pub fn device_context(device: DevicePort) -> io::Result<Arc<DeviceContext>> {
    shared((device.index(), device.guid()), || open(device))
}

/// The contexts of all devices that can be opened.
pub(crate) fn all() -> io::Result<Vec<Arc<DeviceContext>>> {
    // libibverbs makes no list on a machine without RDMA.
    let Ok(list) = DeviceList::new() else { return Ok(Vec::new()) };
    let indices = indices();
    let mut contexts = Vec::new();
    let mut failure = None;
    for device in list.iter() {
        let key = (indices.get(&device.name()).copied(), u64::from_be(device.guid().as_u64()));
        match shared(key, || device.open().map_err(io::Error::other)) {
            Ok(context) => contexts.push(context),
            Err(error) => failure = Some(error),
        }
    }
    failure.filter(|_| contexts.is_empty()).map_or(Ok(contexts), Err)
}

fn shared(
    key: DeviceKey,
    open: impl FnOnce() -> io::Result<Arc<DeviceContext>>,
) -> io::Result<Arc<DeviceContext>> {
    let contexts = || ucma::internal::lock(OPEN.get());
    if let Some(context) = contexts().get(&key).and_then(Weak::upgrade) {
        return Ok(context);
    }
    // Opening is slow, so it is not done under the lock. The loser of a race closes its own again.
    let opened = open()?;
    let mut contexts = contexts();
    if let Some(context) = contexts.get(&key).and_then(Weak::upgrade) {
        return Ok(context);
    }
    contexts.retain(|_, context| context.strong_count() > 0);
    contexts.insert(key, Arc::downgrade(&opened));
    Ok(opened)
}

/// The most reads and atomics that the device allows on a queue pair. No limit if it does not say.
pub(crate) fn max_read_depths(device: &DeviceContext) -> ReadDepths {
    device.query_device().map_or(ReadDepths::new(u8::MAX, u8::MAX), |limits| {
        read_depths_of_device(limits.max_qp_init_rd_atom(), limits.max_qp_rd_atom())
    })
}

fn open(wanted: DevicePort) -> io::Result<Arc<DeviceContext>> {
    let list = DeviceList::new().map_err(io::Error::other)?;
    // GUIDs can be zero or shared, so they only serve where the kernel or libibverbs has no index.
    let name =
        indices().into_iter().find_map(|(name, index)| (wanted.index() == Some(index)).then_some(name));
    let mut candidates = list.iter().filter(|device| match &name {
        Some(name) => device.name() == *name,
        None => u64::from_be(device.guid().as_u64()) == wanted.guid(),
    });
    let problem = match (candidates.next(), candidates.next()) {
        (Some(device), None) => return device.open().map_err(io::Error::other),
        (None, _) => "does not list it; is its provider installed?",
        (Some(_), Some(_)) => "cannot tell it from another with that GUID",
    };
    let message = format!("cannot open the RDMA device {:016x}: libibverbs {problem}", wanted.guid());
    Err(io::Error::new(io::ErrorKind::NotFound, message))
}

/// The kernel's index of each device, by name, as far as libibverbs knows them.
fn indices() -> HashMap<String, u32> {
    let Some(index_of) = ibv_get_device_index() else { return HashMap::new() };
    let mut count = 0;
    // SAFETY: a list that is not null holds `count` devices. They and their names live until it is freed.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return HashMap::new();
        }
        let entry = |&device: &*mut ibv_device| {
            let name = CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned();
            Some((name, u32::try_from(index_of(device)).ok()?))
        };
        let devices = slice::from_raw_parts(list, usize::try_from(count).unwrap_or(0));
        let indices = devices.iter().filter_map(entry).collect();
        ibv_free_device_list(list);
        indices
    }
}

type GetDeviceIndex = unsafe extern "C" fn(*mut ibv_device) -> c_int;

/// sideway's bindings lack this call, so it comes from the libibverbs that they have loaded.
fn ibv_get_device_index() -> Option<GetDeviceIndex> {
    // SAFETY: the names are C strings, and the symbol has this type in <infiniband/verbs.h>. It stays
    // valid after `dlclose`, because the bindings never give up their own reference to the library.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let symbol = libc::dlsym(library, c"ibv_get_device_index".as_ptr());
        libc::dlclose(library);
        mem::transmute::<*mut c_void, Option<GetDeviceIndex>>(symbol)
    }
}
