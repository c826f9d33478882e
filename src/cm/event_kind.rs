//! The kinds of event.

use std::fmt;

/// What an [`Event`](super::Event) reports.
///
/// Any kind can come in any state, and newer kernels add kinds. Neither is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_cm_event_type", alias = "rdma_event_str")]
pub enum EventKind {
    /// The peer's address is resolved, and the id has a device.
    AddressResolved,
    /// The peer's address could not be resolved. The id may try again.
    AddressError,
    /// The route is resolved, and the id can connect.
    RouteResolved,
    /// The route could not be resolved.
    RouteError,
    /// A client wants to connect; see [`Event::into_request`](super::Event::into_request).
    ConnectRequest,
    /// The server accepted. The client finishes with [`establish`](super::Identifier::establish),
    /// and gets no further event for it.
    ///
    /// On iWARP the kernel calls this event "established". It is renamed so that one program runs
    /// on every transport.
    ConnectResponse,
    /// The handshake failed.
    ConnectError,
    /// The peer does not answer, or a datagram service was refused.
    Unreachable,
    /// The peer rejected the connection, or nobody listens.
    Rejected,
    /// An accepted connection is ready, or a datagram service was found.
    Established,
    /// The connection has ended. Answer with [`disconnect`](super::Identifier::disconnect), or
    /// drop the id.
    Disconnected,
    /// The id's device is going away. Drop the id and all verbs objects of that device.
    DeviceRemoved,
    /// A multicast group was joined.
    MulticastJoined,
    /// A multicast group could not be joined, or was lost.
    MulticastError,
    /// The network interface changed its hardware address, as in a bond's failover.
    AddressChanged,
    /// The queue pair's number may be used again.
    TimewaitExit,
    /// An InfiniBand service was found; see [`services`](super::Identifier::services).
    ServiceResolved,
    /// An InfiniBand service was not found.
    ServiceError,
    /// The program raised it with [`write_event`](super::Identifier::write_event).
    User,
    /// A kind that this release does not know; see [`Event::raw_kind`](super::Event::raw_kind).
    Unknown,
}

/// In the order of the kernel's numbers.
const KINDS: [(EventKind, &str); 19] = [
    (EventKind::AddressResolved, "address resolved"),
    (EventKind::AddressError, "address error"),
    (EventKind::RouteResolved, "route resolved"),
    (EventKind::RouteError, "route error"),
    (EventKind::ConnectRequest, "connect request"),
    (EventKind::ConnectResponse, "connect response"),
    (EventKind::ConnectError, "connect error"),
    (EventKind::Unreachable, "unreachable"),
    (EventKind::Rejected, "rejected"),
    (EventKind::Established, "established"),
    (EventKind::Disconnected, "disconnected"),
    (EventKind::DeviceRemoved, "device removed"),
    (EventKind::MulticastJoined, "multicast joined"),
    (EventKind::MulticastError, "multicast error"),
    (EventKind::AddressChanged, "address changed"),
    (EventKind::TimewaitExit, "timewait exit"),
    (EventKind::ServiceResolved, "service resolved"),
    (EventKind::ServiceError, "service error"),
    (EventKind::User, "user event"),
];

impl EventKind {
    pub(super) const RAW_USER: u32 = Self::User as u32;

    pub(super) fn from_raw(raw: u32) -> Self {
        KINDS.get(raw as usize).map_or(Self::Unknown, |&(kind, _)| kind)
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(KINDS.iter().find(|(kind, _)| kind == self).map_or("unknown event", |(_, name)| name))
    }
}
