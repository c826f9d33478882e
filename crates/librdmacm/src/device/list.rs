//! The list of devices that a program can ask for.

use std::ffi::c_int;
use std::ptr;

use super::registry::{Lease, lease_all, registry};
use crate::entry::{self, Out};
use crate::ibv::{self, ibv_context};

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
