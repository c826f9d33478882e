//! Queue pair attributes as plain data. Names and numbers are those of `<infiniband/verbs.h>`.

/// A state of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_state")]
pub enum QpState {
    /// As created. Nothing can be posted.
    #[default]
    Reset = 0,
    /// Receives can be posted.
    Init = 1,
    /// Packets from the peer are processed.
    ReadyToReceive = 2,
    /// Sends can be posted.
    ReadyToSend = 3,
    /// Sends already begun finish, and no others start.
    SendQueueDrained = 4,
    /// A send failed on an unreliable queue pair. Receiving goes on.
    SendQueueError = 5,
    /// All work completes as flushed.
    Error = 6,
}

impl QpState {
    /// The value of `enum ibv_qp_state`.
    pub fn as_raw(self) -> u32 {
        self as u32
    }

    /// The state with that value of `enum ibv_qp_state`.
    #[inline]
    pub fn from_raw(raw: u32) -> Option<Self> {
        use QpState::*;
        [Reset, Init, ReadyToReceive, ReadyToSend, SendQueueDrained, SendQueueError, Error]
            .get(raw as usize)
            .copied()
    }
}

/// The bits of `enum ibv_qp_attr_mask` that this crate sets or reads.
pub(crate) mod mask {
    pub const STATE: u32 = 1 << 0;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const SQ_PSN: u32 = 1 << 16;
    /// Bits 0 to 20. Some kernels also set higher ones that are private to them.
    pub const PUBLIC: u32 = (1 << 21) - 1;
}

/// One transition of a queue pair: the two arguments of `ibv_modify_qp`.
///
/// Only the fields that [`mask`](Self::mask) selects have a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QpAttributes {
    /// Bits of `enum ibv_qp_attr_mask`.
    pub mask: u32,
    /// The state to move to.
    pub state: QpState,
    /// A value of `enum ibv_mtu`.
    pub path_mtu: u32,
    /// A value of `enum ibv_mig_state`.
    pub path_mig_state: u32,
    /// The key that datagrams must carry.
    pub qkey: u32,
    /// The first sequence number to expect.
    pub rq_psn: u32,
    /// The first sequence number to send.
    pub sq_psn: u32,
    /// The peer's queue pair.
    pub dest_qp_num: u32,
    /// What the peer may do: bits of `enum ibv_access_flags`.
    pub access_flags: u32,
    /// The path to the peer.
    pub address: AddressVector,
    /// The path to fail over to.
    pub alt_address: AddressVector,
    /// The partition, as an index into the port's table.
    pub pkey_index: u16,
    /// The partition of the alternate path.
    pub alt_pkey_index: u16,
    /// Reads and atomics that this end may have in flight.
    pub max_rd_atomic: u8,
    /// Reads and atomics that this end serves at once.
    pub max_dest_rd_atomic: u8,
    /// The code for how long the peer waits when no receive is posted.
    pub min_rnr_timer: u8,
    /// The local port.
    pub port_num: u8,
    /// The wait for an acknowledgement: 4.096 µs × 2^`timeout`.
    pub timeout: u8,
    /// Resends after a timeout.
    pub retry_cnt: u8,
    /// Resends after the peer had no receive posted. 7 means without end.
    pub rnr_retry: u8,
    /// The local port of the alternate path.
    pub alt_port_num: u8,
    /// The acknowledgement timeout of the alternate path.
    pub alt_timeout: u8,
}

impl QpAttributes {
    /// A transition that changes the state and nothing else.
    pub fn state_only(state: QpState) -> Self {
        Self { mask: mask::STATE, state, ..Self::default() }
    }
}

/// How packets reach a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_ah_attr")]
pub struct AddressVector {
    /// The routing header. It counts only if [`is_global`](Self::is_global).
    pub grh: GlobalRoute,
    /// Whether packets carry a routing header, as on RoCE they always do.
    pub is_global: bool,
    /// The destination's local identifier, on InfiniBand.
    pub dlid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source's local identifier.
    pub src_path_bits: u8,
    /// A value of `enum ibv_rate`.
    pub static_rate: u8,
    /// The local port.
    pub port_num: u8,
}

/// The fields of a global routing header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_global_route")]
pub struct GlobalRoute {
    /// The destination's GID.
    pub dgid: [u8; 16],
    /// The flow label.
    pub flow_label: u32,
    /// The source's GID, as an index into the port's table.
    pub sgid_index: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// Where datagrams go: a service that was looked up, or a multicast group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_ud_param")]
pub struct Destination {
    /// The path, from which an address handle is made.
    pub address: AddressVector,
    /// The receiving queue pair; `0xffffff` for a group.
    pub qp_number: u32,
    /// The key that datagrams must carry.
    pub qkey: u32,
}
