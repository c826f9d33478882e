//! The structs and numbers of `<rdma/rdma_cma.h>`. A test compares their layouts with the header.
#![allow(non_camel_case_types)]

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicI32;

use libc::{sockaddr, socklen_t};
use ucma::internal::sys::{
    Zeroed, ibv_ah_attr, ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_srq,
};

/// Values of `enum rdma_cm_event_type`.
pub mod kind {
    use std::ffi::CStr;

    pub const ADDR_RESOLVED: u32 = 0;
    pub const ADDR_ERROR: u32 = 1;
    pub const ROUTE_RESOLVED: u32 = 2;
    pub const ROUTE_ERROR: u32 = 3;
    pub const CONNECT_REQUEST: u32 = 4;
    pub const CONNECT_RESPONSE: u32 = 5;
    pub const CONNECT_ERROR: u32 = 6;
    pub const REJECTED: u32 = 8;
    pub const ESTABLISHED: u32 = 9;
    pub const DISCONNECTED: u32 = 10;
    pub const DEVICE_REMOVAL: u32 = 11;
    pub const MULTICAST_JOIN: u32 = 12;
    pub const MULTICAST_ERROR: u32 = 13;
    pub const ADDRINFO_RESOLVED: u32 = 16;
    pub const ADDRINFO_ERROR: u32 = 17;
    pub const USER: u32 = 18;

    pub fn name(kind: u32) -> &'static CStr {
        const NAMES: [&CStr; 19] = [
            c"RDMA_CM_EVENT_ADDR_RESOLVED",
            c"RDMA_CM_EVENT_ADDR_ERROR",
            c"RDMA_CM_EVENT_ROUTE_RESOLVED",
            c"RDMA_CM_EVENT_ROUTE_ERROR",
            c"RDMA_CM_EVENT_CONNECT_REQUEST",
            c"RDMA_CM_EVENT_CONNECT_RESPONSE",
            c"RDMA_CM_EVENT_CONNECT_ERROR",
            c"RDMA_CM_EVENT_UNREACHABLE",
            c"RDMA_CM_EVENT_REJECTED",
            c"RDMA_CM_EVENT_ESTABLISHED",
            c"RDMA_CM_EVENT_DISCONNECTED",
            c"RDMA_CM_EVENT_DEVICE_REMOVAL",
            c"RDMA_CM_EVENT_MULTICAST_JOIN",
            c"RDMA_CM_EVENT_MULTICAST_ERROR",
            c"RDMA_CM_EVENT_ADDR_CHANGE",
            c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
            c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
            c"RDMA_CM_EVENT_ADDRINFO_ERROR",
            c"RDMA_CM_EVENT_USER",
        ];
        NAMES.get(kind as usize).copied().unwrap_or(c"UNKNOWN EVENT")
    }
}

pub const AF_IB: c_int = 27;

pub const RAI_PASSIVE: c_int = 0x01;
pub const RAI_NUMERICHOST: c_int = 0x02;
pub const RAI_FAMILY: c_int = 0x08;
pub const RAI_SA: c_int = 0x10;
pub const RAI_DNS: c_int = 0x20;

#[repr(C)]
pub struct rdma_event_channel {
    pub fd: AtomicI32,
}

/// The program reads and writes these fields too, so each is a cell.
#[repr(C)]
pub struct rdma_cm_id {
    pub verbs: Cell<*mut ibv_context>,
    pub channel: Cell<*const rdma_event_channel>,
    pub context: Cell<*mut c_void>,
    pub qp: Cell<*mut ibv_qp>,
    pub route: rdma_route,
    pub ps: Cell<c_uint>,
    pub port_num: Cell<u8>,
    pub event: Cell<*mut rdma_cm_event>,
    pub send_cq_channel: Cell<*mut ibv_comp_channel>,
    pub send_cq: Cell<*mut ibv_cq>,
    pub recv_cq_channel: Cell<*mut ibv_comp_channel>,
    pub recv_cq: Cell<*mut ibv_cq>,
    pub srq: Cell<*mut ibv_srq>,
    pub pd: Cell<*mut ibv_pd>,
    pub qp_type: Cell<c_uint>,
}

#[repr(C)]
pub struct rdma_route {
    pub addr: rdma_addr,
    pub path_rec: Cell<*mut ibv_sa_path_rec>,
    pub num_paths: Cell<c_int>,
}

#[repr(C)]
pub struct rdma_addr {
    pub src_storage: Cell<[u8; 128]>,
    pub dst_storage: Cell<[u8; 128]>,
    pub addr: Cell<rdma_ib_addr>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_ib_addr {
    /// A GID is aligned as a `u64` is.
    pub alignment: [u64; 0],
    pub sgid: [u8; 16],
    pub dgid: [u8; 16],
    pub pkey: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ibv_sa_path_rec {
    pub alignment: [u64; 0],
    pub dgid: [u8; 16],
    pub sgid: [u8; 16],
    pub dlid: u16,
    pub slid: u16,
    pub raw_traffic: c_int,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub reversible: c_int,
    pub numb_path: u8,
    pub pkey: u16,
    pub sl: u8,
    pub mtu_selector: u8,
    pub mtu: u8,
    pub rate_selector: u8,
    pub rate: u8,
    pub packet_life_time_selector: u8,
    pub packet_life_time: u8,
    pub preference: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_conn_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_ud_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub ah_attr: ibv_ah_attr,
    pub qp_num: u32,
    pub qkey: u32,
}

#[repr(C)]
pub struct rdma_cm_event {
    pub id: *const rdma_cm_id,
    pub listen_id: *const rdma_cm_id,
    pub event: u32,
    pub status: c_int,
    pub param: rdma_event_param,
}

#[repr(C)]
pub union rdma_event_param {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
    pub arg: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct rdma_addrinfo {
    pub ai_flags: c_int,
    pub ai_family: c_int,
    pub ai_qp_type: c_int,
    pub ai_port_space: c_int,
    pub ai_src_len: socklen_t,
    pub ai_dst_len: socklen_t,
    pub ai_src_addr: *mut sockaddr,
    pub ai_dst_addr: *mut sockaddr,
    pub ai_src_canonname: *mut c_char,
    pub ai_dst_canonname: *mut c_char,
    pub ai_route_len: usize,
    pub ai_route: *mut c_void,
    pub ai_connect_len: usize,
    pub ai_connect: *mut c_void,
    pub ai_next: *mut rdma_addrinfo,
}

#[repr(C)]
pub struct rdma_cm_join_mc_attr_ex {
    pub comp_mask: u32,
    pub join_flags: u32,
    pub addr: *const sockaddr,
}

// SAFETY: it holds only integers and raw pointers.
unsafe impl Zeroed for rdma_cm_id {}
// SAFETY: as above.
unsafe impl Zeroed for rdma_cm_event {}
// SAFETY: as above.
unsafe impl Zeroed for rdma_conn_param {}
// SAFETY: as above.
unsafe impl Zeroed for rdma_addrinfo {}
