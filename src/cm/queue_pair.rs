//! What the connection manager needs from a queue pair, and the attributes that it gives one.
//!
//! Names and numbers are those of `<infiniband/verbs.h>`.

use std::io;

use crate::ucma_abi::{AhAttr, QpAttr};

/// A queue pair that the connection manager can drive, from this crate or any other.
///
/// Calls take it by reference: `&qp` for this crate's, `&mut qp` for any.
pub trait QueuePair {
    /// The queue pair's number.
    fn number(&self) -> u32;

    /// Applies the attributes that their mask selects, as `ibv_modify_qp` does.
    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()>;

    /// Whether it takes its receives from a shared receive queue.
    fn has_shared_receive_queue(&self) -> bool {
        false
    }

    /// Whether it was already moved to [`ReadyToSend`](super::QpState::ReadyToSend). A datagram queue
    /// pair that says so is left as it is, and so can serve many lookups.
    fn is_ready_to_send(&self) -> bool {
        false
    }

    /// The most that its device allows. Requested depths are lowered to these.
    fn max_read_depths(&self) -> ReadDepths {
        ReadDepths::new(u8::MAX, u8::MAX)
    }

    /// The vendor options that it offers, as `ibv_query_ece` gives them, if the device has any.
    fn ece(&self) -> Option<Ece> {
        None
    }

    /// Takes the peer's vendor options, as `ibv_set_ece` does. Only called if [`ece`](Self::ece)
    /// gives a value, and before the move to [`ReadyToReceive`](super::QpState::ReadyToReceive).
    /// After `EOPNOTSUPP` the connection goes on without options.
    fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
        let _ = peer;
        Ok(())
    }
}

impl<Q: QueuePair + ?Sized> QueuePair for &mut Q {
    fn number(&self) -> u32 {
        (**self).number()
    }

    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
        (**self).modify(attributes)
    }

    fn has_shared_receive_queue(&self) -> bool {
        (**self).has_shared_receive_queue()
    }

    fn is_ready_to_send(&self) -> bool {
        (**self).is_ready_to_send()
    }

    fn max_read_depths(&self) -> ReadDepths {
        (**self).max_read_depths()
    }

    fn ece(&self) -> Option<Ece> {
        (**self).ece()
    }

    fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
        (**self).set_ece(peer)
    }
}

/// How many RDMA reads and atomics may be in flight on a connection, seen from this end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ReadDepths {
    /// Those that this end issues.
    #[doc(alias = "initiator_depth", alias = "max_rd_atomic")]
    pub initiator: u8,
    /// Those that this end serves.
    #[doc(alias = "responder_resources", alias = "max_dest_rd_atomic")]
    pub responder: u8,
}

impl ReadDepths {
    /// Depths for issuing and for serving.
    pub const fn new(initiator: u8, responder: u8) -> Self {
        Self { initiator, responder }
    }

    pub(crate) fn at_most(self, limit: Self) -> Self {
        Self::new(self.initiator.min(limit.initiator), self.responder.min(limit.responder))
    }
}

/// Enhanced connection establishment: options that two devices of one vendor agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Ece {
    /// The vendor's IEEE number. Its low 24 bits are transmitted.
    pub vendor_id: u32,
    /// Bits whose meaning the vendor defines.
    pub options: u32,
}

impl Ece {
    /// The given vendor's options.
    pub const fn new(vendor_id: u32, options: u32) -> Self {
        Self { vendor_id, options }
    }
}

/// The service that a queue pair gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_type")]
pub enum QpType {
    /// RC.
    ReliableConnection = 2,
    /// UC.
    UnreliableConnection = 3,
    /// UD.
    UnreliableDatagram = 4,
    /// The sending end of an extended reliable connection.
    XrcSend = 9,
    /// The receiving end of an extended reliable connection.
    XrcReceive = 10,
}

impl QpType {
    /// The value of `enum ibv_qp_type`.
    pub fn as_raw(self) -> u8 {
        self as u8
    }

    /// The type with that value.
    pub fn from_raw(raw: u8) -> Option<Self> {
        use QpType::*;
        [ReliableConnection, UnreliableConnection, UnreliableDatagram, XrcSend, XrcReceive]
            .into_iter()
            .find(|qp_type| qp_type.as_raw() == raw)
    }
}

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

/// From the kernel's layout.
#[inline(always)]
pub(super) fn decode_attributes(raw: &QpAttr) -> QpAttributes {
    QpAttributes {
        mask: raw.qp_attr_mask & mask::PUBLIC,
        state: QpState::from_raw(raw.qp_state).unwrap_or(QpState::Error),
        path_mtu: raw.path_mtu,
        path_mig_state: raw.path_mig_state,
        qkey: raw.qkey,
        rq_psn: raw.rq_psn,
        sq_psn: raw.sq_psn,
        dest_qp_num: raw.dest_qp_num,
        access_flags: raw.qp_access_flags,
        address: decode_address_vector(&raw.ah_attr),
        alt_address: decode_address_vector(&raw.alt_ah_attr),
        pkey_index: raw.pkey_index,
        alt_pkey_index: raw.alt_pkey_index,
        max_rd_atomic: raw.max_rd_atomic,
        max_dest_rd_atomic: raw.max_dest_rd_atomic,
        min_rnr_timer: raw.min_rnr_timer,
        port_num: raw.port_num,
        timeout: raw.timeout,
        retry_cnt: raw.retry_cnt,
        rnr_retry: raw.rnr_retry,
        alt_port_num: raw.alt_port_num,
        alt_timeout: raw.alt_timeout,
    }
}

pub(super) fn decode_address_vector(raw: &AhAttr) -> AddressVector {
    AddressVector {
        grh: GlobalRoute {
            dgid: raw.grh.dgid,
            flow_label: raw.grh.flow_label,
            sgid_index: raw.grh.sgid_index,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
        },
        is_global: raw.is_global != 0,
        dlid: raw.dlid,
        sl: raw.sl,
        src_path_bits: raw.src_path_bits,
        static_rate: raw.static_rate,
        port_num: raw.port_num,
    }
}
