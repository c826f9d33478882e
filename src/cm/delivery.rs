//! How a raw event finds its id.

use std::sync::Arc;

use super::link::Link;
use super::record::Context;
use super::{Ece, EventKind, Identifier, Key, QpType};
use crate::Address;
use crate::ucma_abi::EventReply;

/// What the table adds to a raw event.
pub(super) struct Delivery {
    pub key: Key,
    pub kind: EventKind,
    pub is_datagram: bool,
    pub is_for_child: bool,
    /// The peer, or the multicast group.
    pub address: Option<Address>,
    pub context: Option<Context>,
    pub child: Option<Identifier>,
}

impl Delivery {
    /// `None` if the id, or the multicast join, is gone.
    pub fn of(link: &Arc<Link>, raw: &EventReply) -> Option<Self> {
        let mut kind = EventKind::from_raw(raw.event);
        let cookie = Key(raw.uid);
        // Own the child before looking for its listener: a fetched request outlives the listener in
        // the kernel, and only destroying its handle frees it and answers the client.
        let child = (kind == EventKind::ConnectRequest).then(|| Identifier::own_child(link, raw.id));
        #[allow(clippy::question_mark, reason = "the branch does more with the feature `tracing`")]
        let Some(record) = link.table.find(cookie) else {
            trace!(id = raw.uid, %kind, status = raw.status, "event for a dropped id");
            return None;
        };
        let is_datagram = record.qp_type == QpType::UnreliableDatagram;
        if kind == EventKind::Established && !record.is_child && !is_datagram {
            kind = EventKind::ConnectResponse;
        }
        let (address, context) = {
            let mut state = record.state.lock();
            let address = if cookie == record.key {
                state.observe(kind);
                state.names.peer
            } else {
                Some(state.groups.iter().find(|group| group.key == cookie)?.address)
            };
            if kind == EventKind::ConnectResponse {
                state.peer_ece = Ece::of_event(raw);
            }
            (address, state.context.clone())
        };
        let child = child.map(|handle| Identifier::of_request(handle, record.qp_type, Ece::of_event(raw)));
        trace!(id = record.key.0, %kind, status = raw.status, "event");
        Some(Self {
            key: record.key,
            kind,
            is_datagram,
            is_for_child: record.is_child,
            address,
            context,
            child,
        })
    }
}

impl Ece {
    pub(super) fn of_event(raw: &EventReply) -> Option<Self> {
        (raw.ece.vendor_id != 0).then(|| Self::new(raw.ece.vendor_id, raw.ece.attr_mod))
    }
}
