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
    let key = (device.index(), device.guid());
    let contexts = || ucma::internal::lock(OPEN.get());
    if let Some(context) = contexts().get(&key).and_then(Weak::upgrade) {
        return Ok(context);
    }
    // Opening is slow, so it is not done under the lock. The loser of a race closes its own again.
    let opened = open(device)?;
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
    let name = wanted.index().and_then(name_of);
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

/// The name of the device with the kernel's `index`.
fn name_of(index: u32) -> Option<String> {
    let (index, index_of) = (c_int::try_from(index).ok()?, ibv_get_device_index()?);
    let mut count = 0;
    // SAFETY: a list that is not null holds `count` devices. They and their names live until it is freed.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return None;
        }
        let devices = slice::from_raw_parts(list, usize::try_from(count).unwrap_or(0));
        let name = devices
            .iter()
            .find(|&&device| index_of(device) == index)
            .map(|&device| CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy().into_owned());
        ibv_free_device_list(list);
        name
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
