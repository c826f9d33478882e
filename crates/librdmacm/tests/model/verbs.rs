//! A libibverbs with the model's devices. Its objects do nothing, but are counted, and are on the heap
//! so that the address sanitizer sees a use after a destroy.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use ucma::internal::sys::*;
use ucma_model::Model;

thread_local! {
    /// Queue pairs, shared receive queues, completion queues and their channels.
    pub static LIVE: Cell<usize> = const { Cell::new(0) };
    /// Makes the next call that can fail do so.
    pub static SHOULD_FAIL: Cell<bool> = const { Cell::new(false) };
    static LAST_QP_NUMBER: Cell<u32> = const { Cell::new(0) };
}

/// `T` is a struct of C, for which zeros are a value.
fn allocate<T>(fill: impl FnOnce(&mut T)) -> *mut T {
    // SAFETY: as said above.
    let mut object = Box::new(unsafe { mem::zeroed() });
    fill(&mut object);
    Box::into_raw(object)
}

fn create<T>(fill: impl FnOnce(&mut T)) -> *mut T {
    if SHOULD_FAIL.take() {
        // SAFETY: each thread has a valid errno.
        unsafe { *libc::__errno_location() = libc::ENOMEM };
        return ptr::null_mut();
    }
    LIVE.set(LIVE.get() + 1);
    allocate(fill)
}

fn destroy<T>(object: Option<Box<T>>) -> c_int {
    assert!(object.is_some(), "destroyed a null pointer");
    LIVE.set(LIVE.get() - 1);
    0
}

fn outcome() -> c_int {
    if SHOULD_FAIL.take() { libc::EIO } else { 0 }
}

macro_rules! functions {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $(-> $output:ty)? $body:block)*) => {
        $(#[unsafe(no_mangle)] extern "C" fn $name($($argument: $type),*) $(-> $output)? $body)*
    };
}

type DeviceList = [Option<Box<ibv_device>>; Model::DEVICES];

functions! {
    fn ibv_get_device_list(count: &mut c_int) -> Box<DeviceList> {
        *count = Model::DEVICES as c_int;
        // SAFETY: each was just allocated as a box.
        let device = |index| unsafe { Box::from_raw(allocate(|device: &mut ibv_device| device.name[0] = index as _)) };
        Box::new(std::array::from_fn(|index| Some(device(index))))
    }
    fn ibv_free_device_list(_: Box<DeviceList>) {}
    fn ibv_get_device_guid(_: &ibv_device) -> u64 { 0 }
    fn ibv_get_device_index(device: &ibv_device) -> c_int { device.name[0].into() }
    fn ibv_open_device(_: &ibv_device) -> *mut ibv_context {
        allocate(|context: &mut ibv_context| (context.cmd_fd, context.async_fd) = (-1, -1))
    }
    fn ibv_close_device(_: Box<ibv_context>) -> c_int { 0 }
    fn ibv_query_device(_: &ibv_context, attr: &mut ibv_device_attr) -> c_int {
        (attr.max_qp_rd_atom, attr.max_qp_init_rd_atom) = (16, 16);
        0
    }
    fn ibv_query_port(_: &ibv_context, _: u8, _: &mut ibv_port_attr) -> c_int { 0 }
    fn ibv_query_gid(_: &ibv_context, _: u8, _: c_int, _: &mut ibv_gid) -> c_int { 0 }
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd { allocate(|pd: &mut ibv_pd| pd.context = context) }
    fn ibv_create_comp_channel(_: &ibv_context) -> *mut ibv_comp_channel { create(|_| {}) }
    fn ibv_destroy_comp_channel(channel: Option<Box<ibv_comp_channel>>) -> c_int { destroy(channel) }
    fn ibv_create_cq(_: &ibv_context, _: c_int, _: *mut c_void, _: &ibv_comp_channel, _: c_int) -> *mut ibv_cq {
        create(|_| {})
    }
    fn ibv_destroy_cq(cq: Option<Box<ibv_cq>>) -> c_int { destroy(cq) }
    fn ibv_create_qp(_: &ibv_pd, attr: &ibv_qp_init_attr) -> *mut ibv_qp {
        LAST_QP_NUMBER.set(LAST_QP_NUMBER.get() % 0xff_ffff + 1);
        create(|qp: &mut ibv_qp| (qp.qp_num, qp.srq) = (LAST_QP_NUMBER.get(), attr.srq))
    }
    fn ibv_modify_qp(qp: &mut ibv_qp, attr: &ibv_qp_attr, _: c_int) -> c_int {
        qp.state = attr.qp_state;
        outcome()
    }
    fn ibv_destroy_qp(qp: Option<Box<ibv_qp>>) -> c_int {
        assert!(qp.as_ref().is_none_or(|qp| qp.handle == 0), "destroyed a queue pair that is attached");
        destroy(qp)
    }
    fn ibv_create_srq(_: &ibv_pd, _: &ibv_srq_init_attr) -> *mut ibv_srq { create(|_| {}) }
    fn ibv_destroy_srq(srq: Option<Box<ibv_srq>>) -> c_int { destroy(srq) }
    // `handle` counts the attachments.
    fn ibv_attach_mcast(qp: &mut ibv_qp, _: &ibv_gid, _: u16) -> c_int {
        let code = outcome();
        qp.handle += u32::from(code == 0);
        code
    }
    fn ibv_detach_mcast(qp: &mut ibv_qp, _: &ibv_gid, _: u16) -> c_int {
        qp.handle -= 1;
        0
    }
    fn ibv_query_ece(_: &ibv_qp, _: &mut ibv_ece) -> c_int { libc::EOPNOTSUPP }
    fn ibv_set_ece(_: &ibv_qp, _: &ibv_ece) -> c_int { libc::EOPNOTSUPP }
}
