//! What a `Connection` keeps under its lock.

use super::inbox::Inbox;
use super::operations::Operations;
use super::wire::{Positions, Wire};
use crate::net::config::Protocol;
use crate::net::locked_memory::{Budget, Charge};
use crate::net::proto::messages::{Machine, Padding, PeerEnd, Terms};
use crate::net::stats::Stats;
use crate::verbs::Region;
use crate::verbs::ring::Rings;

pub struct Messages {
    /// `None` on a plain connection.
    pub(super) machine: Option<Machine>,
    /// What this end offers, if it negotiates.
    pub(super) terms: Option<Terms>,
    pub(super) padding: Padding,
    /// What goes inside a request.
    pub(super) max_inline: usize,

    pub(super) inbox: Inbox,
    pub(super) positions: Positions,
    pub(super) operations: Operations,
    pub(super) budget: Budget,
    /// Where copying reads land.
    pub(super) read_sink: Option<(Region, Charge)>,

    pub(super) may_post: bool,
    /// Nothing more is posted, and nothing more is received, since it would follow a gap.
    pub(super) is_stopped: bool,
    pub(super) is_deaf: bool,
    pub(super) overrun: Overrun,
    /// The counters of what was sent. `work_in_flight` has a plain connection's sends.
    pub(super) stats: Stats,
    pub(super) awaits_credit: bool,
    /// The number of messages both ways as of the last tick.
    pub(super) messages_by_tick: u64,
}

/// Whether a plain peer may have sent into an empty queue, which on iWARP looks like its close.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overrun {
    Impossible,
    /// Every receive was used up, the last time that one completed.
    Possible,
    /// The same, but there are receives again, and the success of the send that ends here would show that all is well.
    Unless(u64),
}

impl Messages {
    pub fn protocol(&self) -> Protocol {
        if self.machine.is_some() { Protocol::Ucma } else { Protocol::Plain }
    }

    #[inline]
    pub(super) fn peer_end(&self) -> PeerEnd {
        self.machine.as_ref().map_or(PeerEnd::Nothing, Machine::peer_end)
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.padding == Padding::None
    }

    #[inline]
    pub(super) fn on<'a>(&'a mut self, rings: &'a mut Rings) -> (Option<&'a mut Machine>, Wire<'a>) {
        (self.machine.as_mut(), Wire { rings, positions: &mut self.positions, budget: &mut self.budget })
    }

    /// The position after all that callers have handed over.
    pub(super) fn sent(&self) -> u64 {
        self.positions.posted + self.machine.as_ref().map_or(0, Machine::unsent) as u64
    }

    pub(super) fn delivered(&self) -> u64 {
        self.positions.delivered.max(self.machine.as_ref().map_or(0, Machine::delivered))
    }
}
