//! Events.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::delivery::Delivery;
use super::{Destination, Ece, EventKind, Key, PeerParams, ReadDepths, Request};
use crate::ucma_abi::EventReply;
use crate::{Address, Error, ErrorKind, Result};

/// Something that happened to an id.
///
/// It is an owned value that needs no acknowledgement. Keep it as long as you like: it holds up
/// nothing, and stays readable after its id is dropped. Dropping a connect request rejects the peer.
///
/// Its request is taken once:
///
/// ```compile_fail,E0382
/// fn misuse(event: ucma::cm::Event) {
///     let requests = [event.into_request(), event.into_request()];
/// }
/// ```
#[doc(alias = "rdma_cm_event", alias = "rdma_ack_cm_event")]
pub struct Event {
    pub(super) raw: EventReply,
    pub(super) delivery: Delivery,
}

impl Event {
    /// Inline, so that the large reply is copied straight to where the caller keeps the event.
    #[inline(always)]
    pub(super) fn new(raw: &EventReply, delivery: Delivery) -> Self {
        Self { raw: *raw, delivery }
    }

    /// The id that it happened to. For a connect request, that is the listener.
    pub fn key(&self) -> Key {
        self.delivery.key
    }

    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.delivery.kind
    }

    /// The kernel's number for the kind: a value of `enum rdma_cm_event_type`.
    pub fn raw_kind(&self) -> u32 {
        self.raw.event
    }

    /// 0, a negative errno, or a positive code of the protocol. [`error`](Self::error) explains it.
    pub fn status(&self) -> i32 {
        self.raw.status
    }

    /// The context that the id had when the event was fetched, if it is a `T`.
    pub fn context<T: Any>(&self) -> Option<&T> {
        self.delivery.context.as_deref()?.downcast_ref()
    }

    /// The same, as a reference of your own.
    pub fn shared_context<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.delivery.context.clone()?.downcast().ok()
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn take_context<T: Any + Send + Sync>(&mut self) -> Option<Arc<T>> {
        self.delivery.context.take()?.downcast().ok()
    }

    /// What the peer sent with its request, response or rejection.
    ///
    /// InfiniBand and RoCE do not transmit its length, so there it is padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        match self.kind() {
            EventKind::User | EventKind::Unknown => &[],
            _ if self.delivery.is_datagram => {
                &self.raw.ud().private_data[..self.raw.ud().private_data_len.into()]
            }
            _ => &self.raw.conn().private_data[..self.raw.conn().private_data_len.into()],
        }
    }

    /// What the peer offered in a request or a response for a connected queue pair.
    pub fn peer_params(&self) -> Option<PeerParams> {
        if self.delivery.is_datagram
            || !matches!(self.kind(), EventKind::ConnectRequest | EventKind::ConnectResponse)
        {
            return None;
        }
        let conn = self.raw.conn();
        // iWARP's response alone has the depths in the sender's terms.
        let read_depths = match EventKind::from_raw(self.raw.event) {
            EventKind::Established => ReadDepths::new(conn.responder_resources, conn.initiator_depth),
            _ => ReadDepths::new(conn.initiator_depth, conn.responder_resources),
        };
        Some(PeerParams {
            qp_number: conn.qp_num,
            read_depths,
            retry_count: conn.retry_count,
            rnr_retry_count: conn.rnr_retry_count,
            flow_control: conn.flow_control != 0,
            has_shared_receive_queue: conn.srq != 0,
            ece: Ece::of_event(&self.raw),
        })
    }

    /// Where to send datagrams, once a service is found or a group joined.
    pub fn destination(&self) -> Option<Destination> {
        let ud = self.raw.ud();
        (self.delivery.is_datagram
            && matches!(self.kind(), EventKind::Established | EventKind::MulticastJoined))
        .then(|| Destination {
            address: super::decode::address_vector(&ud.ah_attr),
            qp_number: ud.qp_num,
            qkey: ud.qkey,
        })
    }

    /// The group that a multicast event is about.
    pub fn group(&self) -> Option<Address> {
        self.delivery.address.filter(|_| self.raw.uid != self.delivery.key.0)
    }

    /// The argument given to [`write_event`](super::Identifier::write_event).
    pub fn user_argument(&self) -> Option<u64> {
        (self.kind() == EventKind::User).then(|| self.raw.arg())
    }

    /// The failure that the event reports, if it reports one. A disconnect is not a failure.
    pub fn error(&self) -> Option<Error> {
        super::event_error::explain(self)
    }

    /// The event if it is of this kind. Otherwise its [`error`](Self::error), or one that says what
    /// came instead.
    #[inline]
    pub fn require(self, kind: EventKind) -> Result<Self> {
        if self.kind() == kind { Ok(self) } else { Err(self.unexpected(kind)) }
    }

    #[cold]
    fn unexpected(&self, expected: EventKind) -> Error {
        self.error().unwrap_or_else(|| {
            let class = match self.kind() {
                EventKind::Disconnected => ErrorKind::Disconnected,
                _ => ErrorKind::InvalidState,
            };
            let cause = format!("\"{}\" came instead of \"{expected}\"", self.kind());
            Error::new(class, "take the expected event", cause).with_peer(self.delivery.address)
        })
    }

    /// The request, if this is a [`ConnectRequest`](EventKind::ConnectRequest).
    /// Any other event is lost, so look at its [`kind`](Self::kind) first.
    #[must_use = "dropping the request rejects the client"]
    pub fn into_request(mut self) -> Option<Request> {
        Some(Request::new(self.delivery.child.take()?, self))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("key", &self.delivery.key.0)
            .field("kind", &self.delivery.kind)
            .field("status", &self.status())
            .field("private_data_len", &self.private_data().len())
            .finish_non_exhaustive()
    }
}
