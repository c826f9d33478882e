//! The structs of `<infiniband/verbs.h>` that grow between releases, as far as we use them.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_void};

use ucma::internal::sys::{ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_qp_cap, ibv_srq, ibv_srq_attr};

pub type ibv_xrcd = c_void;

/// The start of the struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_qp_init_attr_ex {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: *mut ibv_pd,
    pub xrcd: *mut ibv_xrcd,
}

/// The start of the struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_srq_init_attr_ex {
    pub srq_context: *mut c_void,
    pub attr: ibv_srq_attr,
    pub comp_mask: u32,
    pub srq_type: c_uint,
    pub pd: *mut ibv_pd,
    pub xrcd: *mut ibv_xrcd,
    pub cq: *mut ibv_cq,
}

#[repr(C)]
pub struct ibv_xrcd_init_attr {
    pub comp_mask: u32,
    pub fd: c_int,
    pub oflags: c_int,
}

type Constructor<A, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut A) -> *mut T>;

/// The end of the struct, up to its `ibv_context`. New fields are added in front.
#[repr(C)]
pub struct verbs_context {
    pub create_qp_ex: Constructor<ibv_qp_init_attr_ex, ibv_qp>,
    pub get_srq_num: *const c_void,
    pub create_srq_ex: Constructor<ibv_srq_init_attr_ex, ibv_srq>,
    pub open_xrcd: Constructor<ibv_xrcd_init_attr, ibv_xrcd>,
    pub close_xrcd: *const c_void,
    pub placeholder: u64,
    pub sz: usize,
}
