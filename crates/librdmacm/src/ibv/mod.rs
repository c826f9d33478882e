//! libibverbs, which this library links as the original does, so that it shares the program's copy.

mod extended;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{self, NonNull};

pub use extended::*;
pub use ucma::internal::sys::*;

use crate::entry::{Errno, Result};

unsafe extern "C" {
    pub fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    pub fn ibv_free_device_list(list: *mut *mut ibv_device);
    pub fn ibv_get_device_guid(device: *mut ibv_device) -> u64;
    pub fn ibv_get_device_index(device: *mut ibv_device) -> c_int;
    pub fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    pub fn ibv_close_device(context: *mut ibv_context) -> c_int;
    pub fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int;
    pub fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> c_int;
    pub fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
    pub fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    pub fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    pub fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    pub fn ibv_create_cq(
        context: *mut ibv_context,
        entries: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq;
    pub fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    pub fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
    pub fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    pub fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int;
    pub fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
    pub fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
    pub fn ibv_query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int;
    pub fn ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int;
}

pub const LINK_LAYER_INFINIBAND: u8 = 1;

pub const QP_HAS_PD: u32 = 1 << 0;
pub const QP_HAS_XRCD: u32 = 1 << 1;

pub const SRQ_HAS_TYPE: u32 = 1 << 0;
pub const SRQ_HAS_PD: u32 = 1 << 1;
pub const SRQ_HAS_XRCD: u32 = 1 << 2;
pub const SRQ_HAS_CQ: u32 = 1 << 3;

pub const SRQ_BASIC: c_uint = 0;
pub const SRQ_XRC: c_uint = 1;

/// What a constructor has just returned, or the errno that it left.
pub fn created<T>(object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(Errno::last)
}

/// # Safety
/// `context` is open.
unsafe fn extension<'a>(context: *mut ibv_context) -> Option<&'a verbs_context> {
    // SAFETY: an extended context is the last field of a `verbs_context`.
    unsafe {
        ((*context).abi_compat == ptr::without_provenance_mut(usize::MAX))
            .then(|| &*context.cast::<verbs_context>().sub(1))
    }
}

/// Where the provider's block that holds the context starts.
///
/// # Safety
/// `context` is open.
pub unsafe fn allocation(context: *mut ibv_context) -> *const u8 {
    // SAFETY: the caller's promise.
    let size = unsafe { extension(context) }.map_or(size_of::<ibv_context>(), |extension| extension.sz);
    context.wrapping_add(1).cast::<u8>().wrapping_sub(size)
}

/// The provider's function that `field` selects. The header's inline functions find it likewise.
///
/// # Safety
/// `context` is open.
unsafe fn provider<F>(context: *mut ibv_context, field: fn(&verbs_context) -> Option<F>) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { extension(context) }.and_then(field).ok_or(Errno(libc::EOPNOTSUPP))
}

/// `ibv_create_qp_ex`.
///
/// # Safety
/// As for that function.
pub unsafe fn create_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> Result<NonNull<ibv_qp>> {
    // SAFETY: the caller's promise. The plain attributes are the start of the extended ones.
    created(unsafe {
        match (*attr).comp_mask {
            QP_HAS_PD => ibv_create_qp((*attr).pd, attr.cast()),
            _ => provider(context, |ops| ops.create_qp_ex)?(context, attr),
        }
    })
}

/// `ibv_create_srq_ex`.
///
/// # Safety
/// As for that function.
pub unsafe fn create_srq(
    context: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> Result<NonNull<ibv_srq>> {
    const PLAIN: u32 = SRQ_HAS_TYPE | SRQ_HAS_PD;
    // SAFETY: the caller's promise. The plain attributes are the start of the extended ones.
    created(unsafe {
        match ((*attr).comp_mask, (*attr).srq_type) {
            (PLAIN, SRQ_BASIC) => ibv_create_srq((*attr).pd, attr.cast()),
            _ => provider(context, |ops| ops.create_srq_ex)?(context, attr),
        }
    })
}

/// `ibv_open_xrcd`, for a domain that no file names.
///
/// # Safety
/// `context` is open.
pub unsafe fn open_xrcd(context: *mut ibv_context) -> Result<NonNull<ibv_xrcd>> {
    const HAS_FD_AND_FLAGS: u32 = 0b11;
    let mut attr = ibv_xrcd_init_attr { comp_mask: HAS_FD_AND_FLAGS, fd: -1, oflags: libc::O_CREAT };
    // SAFETY: the caller's promise.
    created(unsafe { provider(context, |ops| ops.open_xrcd)?(context, &mut attr) })
}
