//! The kinds of id: port spaces, and the queue pairs that they serve.

/// A set of port numbers, separate from the others and from those of IP sockets.
///
/// iWARP is the exception: its connections are TCP connections, and occupy the same TCP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_port_space")]
pub enum PortSpace {
    /// Reliable connections.
    Tcp = 0x0106,
    /// Unreliable datagrams and multicast.
    Udp = 0x0111,
    /// Datagrams and multicast that interoperate with IP over InfiniBand.
    IpOverIb = 0x0002,
    /// Any [`QpType`], on InfiniBand and RoCE.
    InfiniBand = 0x013f,
}

impl PortSpace {
    /// The value of `enum rdma_port_space`.
    pub fn as_raw(self) -> u16 {
        self as u16
    }

    /// The port space with that value.
    pub fn from_raw(raw: u16) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::IpOverIb, Self::InfiniBand]
            .into_iter()
            .find(|space| space.as_raw() == raw)
    }

    pub(super) fn usual_qp_type(self) -> QpType {
        match self {
            Self::Tcp | Self::InfiniBand => QpType::ReliableConnection,
            Self::Udp | Self::IpOverIb => QpType::UnreliableDatagram,
        }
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
