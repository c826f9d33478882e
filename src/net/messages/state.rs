//! What a `Connection` keeps under its lock.

use std::sync::Arc;

use super::inbox::Inbox;
use super::message::Message;
use super::operations::Operations;
use super::send_queue::SendQueue;
use super::spares::{Aging, Spares};
use crate::Error;
use crate::net::config::Protocol;
use crate::net::proto::messages::{Machine, Padding, PeerEnd, Terms};
use crate::net::stats::Stats;
use crate::verbs::{Opcode, Region};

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
    /// The counters of what was sent.
    pub(super) stats: Stats,
    pub(super) awaits_credit: bool,
    pub(super) has_lost_copy: bool,
    /// On iWARP, the latest write, unless a later read has completed.
    pub(super) last_write: Option<LastWrite>,
    /// Where copying reads land.
    pub(super) read_sink: Option<Aging<Region>>,
}

/// The numbers of the work and of the send that follow a write.
#[derive(Clone, Copy)]
pub struct LastWrite {
    pub next_work: u64,
    next_send: u32,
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

    /// Why the connection has to end. Nothing is posted afterwards, since it would follow a gap.
    #[inline]
    pub(super) fn take_fault(&mut self) -> Option<Error> {
        self.queue.fault.take().inspect(|_| self.may_post = false)
    }

    /// Tells whether the protocol can say so.
    pub(super) fn shut_down(&mut self) -> bool {
        self.machine.as_mut().map(Machine::shut_down).is_some()
    }

    /// Follows the post of a whole message, or of the caller's work.
    #[inline]
    pub(super) fn note_post(&mut self, opcode: Opcode, len: u64) {
        match opcode {
            Opcode::Send => {
                self.stats.messages_sent += 1;
                self.stats.bytes_sent += len;
            }
            Opcode::Write => self.note_write(len),
            Opcode::Read => self.stats.bytes_read += len,
            _ => {}
        }
    }

    /// Counts a wait for credits once, however often the sender looks.
    #[cold]
    pub(super) fn note_wait(&mut self) {
        self.stats.credit_waits += u64::from(!std::mem::replace(&mut self.awaits_credit, true));
    }

    /// On iWARP, its completion will not prove that it has arrived.
    fn note_write(&mut self, len: u64) {
        self.stats.bytes_written += len;
        let machine = self.machine.as_ref().filter(|_| self.padding == Padding::None);
        self.last_write =
            machine.map(|machine| LastWrite { next_work: self.queue.next(), next_send: machine.next_send() });
    }

    /// Whether the peer has closed with a write still in doubt, after probes have `confirmed` so much work.
    pub(super) fn has_doubtful_write(&self, confirmed: u64) -> bool {
        let (Some(write), Some(machine)) = (self.last_write, &self.machine) else { return false };
        machine.peer_end() == PeerEnd::Everything
            && write.next_work > confirmed
            && !machine.is_delivered(write.next_send)
    }

    /// Whether a message or a shutdown has yet to be posted.
    pub(super) fn has_unposted(&self) -> bool {
        matches!(self.outgoing, Outgoing::Left { .. }) || self.machine.as_ref().is_some_and(Machine::owes_end)
    }
}
