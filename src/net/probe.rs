//! Empty RDMA operations, which the peer's program never sees. They keep a link alive, and confirm delivery.

use std::time::{Duration, Instant};

use super::Config;
use super::link::Facts;
use crate::cm::Transport;
use crate::verbs::provider::NOWHERE;
use crate::verbs::{Access, Completion, Opcode, QueuePair, Region, Work};
use crate::{Error, ErrorKind, Result};

/// The token of a probe. At most one is in flight, and the traffic leaves it a place in the send queue.
pub const PROBE: u64 = u64::MAX;

/// How long an answer may take on iWARP: several of TCP's retransmissions.
const PATIENCE: Duration = Duration::from_secs(3);

/// Whether the handshake lets this end issue reads.
pub fn may_read(config: &Config, facts: &Facts) -> bool {
    config.params.read_depths.initiator.min(facts.peer_params.read_depths.initiator) > 0
}

/// InfiniBand gives up on an unacknowledged packet within seconds, so there any work is a probe. TCP takes
/// many minutes, and completes a write without a word from the peer, so iWARP needs a read and a deadline.
#[derive(Default)]
pub struct Prober {
    /// An iWARP peer that serves no reads gets writes, and is given up only when TCP gives up.
    probes_by_reading: bool,
    has_heard: bool,
    /// When the probe was posted, or last seen to come closer to the head of the queue.
    probing_since: Option<Instant>,
    /// A read of nothing still needs memory that the peer may write.
    sink: Option<Region>,
    delivery: Delivery,
}

/// On iWARP, a completion only says that TCP has the bytes. If we then disconnect and the peer sends anything,
/// the connection is reset and they are lost. A read is a receipt: it comes back once all before it has arrived.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Delivery {
    /// Every completion is a receipt, or it no longer matters.
    #[default]
    Settled,
    Confirmed,
    InDoubt,
    ReceiptRequested,
}

impl Prober {
    /// Without a `sink`, it registers one for its first read.
    pub fn new(qp: &QueuePair, config: &Config, facts: &Facts, sink: Option<Region>) -> Self {
        if !qp.device().capabilities().loses_unsent_data_at_close {
            return Self::default();
        }
        let probes_by_reading = may_read(config, facts);
        Self { probes_by_reading, sink, delivery: Delivery::Confirmed, ..Self::default() }
    }

    pub fn is_probing(&self) -> bool {
        self.probing_since.is_some()
    }

    /// Has to see every completion.
    #[inline]
    pub fn observe(&mut self, completion: &Completion) {
        let opcode = completion.opcode();
        self.delivery = match self.delivery {
            Delivery::Settled => Delivery::Settled,
            _ if opcode == Opcode::Read => Delivery::Confirmed,
            Delivery::Confirmed if !opcode.is_receive() => Delivery::InDoubt,
            unchanged => unchanged,
        };
        if completion.token() == PROBE {
            (self.has_heard, self.probing_since) = (false, None);
        } else {
            self.has_heard |= self.is_probing() || !matches!(opcode, Opcode::Send | Opcode::Write);
        }
    }

    /// One keep-alive interval has passed. An error means that the peer is gone.
    pub fn keep_alive(&mut self, qp: &QueuePair, has_work: bool) -> Result<()> {
        let is_iwarp = qp.device().transport() == Transport::Iwarp;
        match (std::mem::take(&mut self.has_heard), &mut self.probing_since) {
            (true, Some(since)) => *since = Instant::now(),
            (false, Some(since)) if is_iwarp && since.elapsed() >= PATIENCE => {
                let cause = "the peer does not answer: it is gone, or the network is down";
                return Err(Error::new(ErrorKind::ConnectionReset, "probe the peer", cause));
            }
            (false, None) if is_iwarp || !has_work => self.probe(qp),
            _ => {}
        }
        Ok(())
    }

    /// Whether something that has completed may not have reached the peer.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self.delivery, Delivery::InDoubt | Delivery::ReceiptRequested)
    }

    /// Sees to it that a read will end any doubt, if the peer serves reads: rdma-core's rsocket clients do not.
    /// Tells whether one is on its way.
    ///
    /// Call it only once all has completed and the peer need send no more, so never at a half-close:
    /// Soft-iWARP ends the connection on an empty read that finds it sending.
    pub fn ask_for_receipt(&mut self, qp: &QueuePair) -> bool {
        if self.delivery == Delivery::InDoubt && self.probes_by_reading {
            self.probe(qp);
            if self.is_probing() {
                self.delivery = Delivery::ReceiptRequested;
            }
        }
        self.awaits_receipt()
    }

    pub fn awaits_receipt(&self) -> bool {
        self.delivery == Delivery::ReceiptRequested
    }

    /// The peer wants no more, or can get no more.
    pub fn settle(&mut self) {
        self.delivery = Delivery::Settled;
    }

    /// A probe that cannot be posted, for lack of locked memory say, is no sign of a dead peer.
    fn probe(&mut self, qp: &QueuePair) {
        if !self.is_probing() && self.post(qp).is_ok() {
            self.probing_since = Some(Instant::now());
        }
    }

    fn post(&mut self, qp: &QueuePair) -> Result<()> {
        let probe = match &mut self.sink {
            _ if !self.probes_by_reading => Work::write((), NOWHERE),
            Some(sink) => Work::read(sink.slice(..0)?, NOWHERE),
            none => Work::read(
                none.insert(Region::new(qp.protection_domain(), 1, Access::READ_SINK)?).slice(..0)?,
                NOWHERE,
            ),
        };
        Ok(qp.post(probe.token(PROBE))?)
    }
}
