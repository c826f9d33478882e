//! Replies, and the structs inside requests. Fields are in native byte order unless typed otherwise.

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type SockaddrStorage = [u8; 128];

pub const PRIVATE_DATA_SIZE: usize = 256;

/// `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL`: the only kind of path the kernel takes.
pub const PRIMARY_PATH: u32 = 0x2b;

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}
pub(super) use layouts;

layouts! {
    ConnParam {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; PRIVATE_DATA_SIZE],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }
    UdParam {
        qp_num: u32,
        qkey: u32,
        ah_attr: AhAttr,
        private_data: [u8; PRIVATE_DATA_SIZE],
        private_data_len: u8,
        reserved: [u8; 7],
    }
    EceParam { vendor_id: u32, attr_mod: u32 }
    /// `param` is a union. The id's queue pair type says whether it holds [`conn`](Self::conn) or
    /// [`ud`](Self::ud).
    EventReply { uid: u64, id: u32, event: u32, status: i32, param: EventParam, reserved: u32, ece: EceParam }
    EventParam { conn: ConnParam, rest: [u8; 32] }
    GrhAttr {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }
    AhAttr {
        grh: GrhAttr,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }
    QpAttr {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }
    UserPathRec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: U16,
        slid: U16,
        raw_traffic: u32,
        flow_label: U32,
        reversible: u32,
        mtu: u32,
        pkey: U16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }
    /// An `AF_IB` address does not fit here and arrives cut short; [`AddrReply`] has all of it.
    RouteReply {
        node_guid: U64,
        ib_route: [UserPathRec; 2],
        src_addr: [u8; 28],
        dst_addr: [u8; 28],
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }
    AddrReply {
        node_guid: U64,
        port_num: u8,
        reserved: u8,
        pkey: U16,
        src_size: u16,
        dst_size: u16,
        src_addr: SockaddrStorage,
        dst_addr: SockaddrStorage,
        ibdev_index: u32,
        reserved1: u32,
    }
    PathData { flags: u32, reserved: u32, path_rec: [u8; 64] }
    /// A route has two paths at most. Older kernels want room for one more than they return.
    PathReply { num_paths: u32, reserved: u32, path_data: [PathData; 3] }
    IbService { service_id: u64, service_name: [u8; 64], flags: u32, reserved: u32 }
    ServiceRec {
        id: U64,
        gid: [u8; 16],
        pkey: U16,
        reserved: [u8; 2],
        lease: U32,
        key: [u8; 16],
        name: [u8; 64],
        data: [u8; 64],
    }
    ServiceReply { num_service_recs: u32, reserved: u32, recs: [ServiceRec; 16] }
}

impl EventReply {
    pub fn conn(&self) -> &ConnParam {
        &self.param.conn
    }

    pub fn ud(&self) -> &UdParam {
        zerocopy::transmute_ref!(&self.param)
    }

    /// The argument of an event that user space wrote.
    pub fn arg(&self) -> u64 {
        zerocopy::transmute!([self.param.conn.qp_num, self.param.conn.qkey])
    }
}

impl IbService {
    pub const BY_ID: u32 = 1;
    pub const BY_NAME: u32 = 2;
}
