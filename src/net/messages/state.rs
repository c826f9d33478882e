//! What a `Connection` keeps under its lock.

use std::sync::Arc;

use super::inbox::Inbox;
use super::message::Message;
use super::operations::Operations;
use super::send_queue::SendQueue;
use super::spares::Spares;
use crate::net::config::Protocol;
use crate::net::proto::messages::{Machine, Padding, PeerEnd, Terms};
use crate::verbs::Region;

pub struct Messages {
    /// `None` on a plain connection.
    pub(super) machine: Option<Machine>,
    /// What this end offers, if it negotiates.
    pub(super) terms: Option<Terms>,
    pub(super) padding: Padding,
    pub(super) inbox: Inbox,
    pub(super) queue: SendQueue,
    pub(super) operations: Operations,
    pub(super) spares: Arc<Spares>,
    pub(super) outgoing: Outgoing,
    /// How many messages were ever [left](Outgoing::Left).
    pub(super) left_count: u64,
    pub(super) may_post: bool,
    pub(super) has_lost_copy: bool,
    /// Where copying reads land.
    pub(super) read_sink: Option<Region>,
}

/// The message that is being sent in parts. No other may come in between.
pub enum Outgoing {
    None,
    /// Its caller is sending it.
    Borrowed,
    /// Its caller could not wait, and has left the bytes from `start` on. `sent` of those have gone.
    Left {
        bytes: Vec<u8>,
        start: usize,
        sent: usize,
    },
}

impl Messages {
    pub fn protocol(&self) -> Protocol {
        if self.machine.is_some() { Protocol::Ucma } else { Protocol::Plain }
    }

    #[inline]
    pub(super) fn peer_end(&self) -> PeerEnd {
        self.machine.as_ref().map_or(PeerEnd::Nothing, Machine::peer_end)
    }

    #[inline]
    pub(super) fn take_message(&mut self) -> Option<Message> {
        self.inbox.take(&self.spares)
    }

    /// Why nothing more can be sent, apart from the end of the connection.
    #[inline]
    pub(super) fn refusal(&self, takes_receive: bool) -> Option<&'static str> {
        let machine = self.machine.as_ref()?;
        if machine.peer_end() == PeerEnd::Everything {
            return Some("the peer closed the connection");
        }
        (takes_receive && machine.is_shut_down()).then_some("sending was shut down at this end")
    }

    /// Tells whether the protocol can say so.
    pub(super) fn shut_down(&mut self) -> bool {
        self.machine.as_mut().map(Machine::shut_down).is_some()
    }

    /// Whether a message or a shutdown has yet to be posted.
    pub(super) fn has_unposted(&self) -> bool {
        matches!(self.outgoing, Outgoing::Left { .. }) || self.machine.as_ref().is_some_and(Machine::owes_end)
    }
}
