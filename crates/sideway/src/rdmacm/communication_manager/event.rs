//! Events and their types.

use std::sync::Arc;

use super::{AcknowledgeEventError, Identifier};

/// What an [`Event`] reports. The values are those of `enum rdma_cm_event_type`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventType {
    /// The peer's address is resolved, and the id has a device.
    AddressResolved,
    /// The peer's address could not be resolved.
    AddressError,
    /// The route is resolved, and the id can connect.
    RouteResolved,
    /// The route could not be resolved.
    RouteError,
    /// A client wants to connect. [`Event::cm_id`] is a new id for it.
    ConnectRequest,
    /// The server accepted, on InfiniBand or RoCE. Finish with [`Identifier::establish`].
    ConnectResponse,
    /// The handshake failed.
    ConnectError,
    /// The peer does not answer, or a datagram service was refused.
    Unreachable,
    /// The peer rejected the connection, or nobody listens.
    Rejected,
    /// A server's connection or an iWARP client's is ready, or a datagram service was found.
    Established,
    /// The connection has ended.
    Disconnected,
    /// The id's device is going away. Drop the id and all verbs objects of that device.
    DeviceRemoval,
    /// A multicast group was joined.
    MulticastJoin,
    /// A multicast group could not be joined, or was lost.
    MulticastError,
    /// The network interface changed its hardware address.
    AddressChange,
    /// The queue pair's number may be used again.
    TimewaitExit,
}

impl EventType {
    pub(super) fn known(raw: u32) -> Option<Self> {
        use EventType::*;
        const BY_NUMBER: [EventType; 16] = [
            AddressResolved,
            AddressError,
            RouteResolved,
            RouteError,
            ConnectRequest,
            ConnectResponse,
            ConnectError,
            Unreachable,
            Rejected,
            Established,
            Disconnected,
            DeviceRemoval,
            MulticastJoin,
            MulticastError,
            AddressChange,
            TimewaitExit,
        ];
        BY_NUMBER.get(raw as usize).copied()
    }
}

/// An unknown number becomes [`ConnectError`](EventType::ConnectError): a variant of its own would
/// break programs that match on all sixteen. A channel never delivers an unknown kind.
impl From<u32> for EventType {
    fn from(raw: u32) -> Self {
        Self::known(raw).unwrap_or(Self::ConnectError)
    }
}

/// Something that happened to an id. It keeps that id alive, and holds up nothing else.
#[derive(Debug)]
pub struct Event {
    pub(super) id: Arc<Identifier>,
    pub(super) listener: Option<Arc<Identifier>>,
    pub(super) event_type: EventType,
    pub(super) status: i32,
    pub(super) private_data: Box<[u8]>,
}

impl Event {
    /// The id that it happened to, which is never `None`.
    ///
    /// For a connect request it is a new id, and dropping that without an answer rejects the client.
    pub fn cm_id(&self) -> Option<Arc<Identifier>> {
        Some(Arc::clone(&self.id))
    }

    /// The listener, if this is a connect request.
    pub fn listener_id(&self) -> Option<Arc<Identifier>> {
        self.listener.clone()
    }

    /// What happened.
    pub fn event_type(&self) -> EventType {
        self.event_type
    }

    /// 0, a negative errno, or a positive code of the protocol.
    pub fn status(&self) -> i32 {
        self.status
    }

    /// What the peer sent with its request, response or rejection. InfiniBand and RoCE pad it with
    /// zeros. An addition.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Drops the event. It cannot fail, and nothing waits for it.
    pub fn ack(self) -> Result<(), AcknowledgeEventError> {
        Ok(())
    }
}
