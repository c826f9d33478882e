//! The keep-alive of a link: empty RDMA operations, which the peer's program never sees.

use std::time::{Duration, Instant};

use super::Config;
use super::link::Facts;
use crate::cm::Transport;
use crate::verbs::{Access, Opcode, QueuePair, Region, RemoteRegion, Work};
use crate::{Error, ErrorKind, Result};

/// How long an answer may take on iWARP: several of TCP's retransmissions.
const PATIENCE: Duration = Duration::from_secs(3);

/// InfiniBand gives up on an unacknowledged packet within seconds, so there any work is a probe. TCP takes
/// many minutes, and completes a write without a word from the peer, so iWARP needs a read and a deadline.
#[derive(Default)]
pub struct Liveness {
    /// An iWARP peer that serves no reads gets writes, and is given up only when TCP gives up.
    probes_by_reading: bool,
    has_heard: bool,
    /// When the probe was posted, or last seen to come closer to the head of the queue.
    probing_since: Option<Instant>,
    sink: Option<Region>,
}

/// Keys are not checked for an empty range, but some devices refuse key 0.
pub const NOWHERE: RemoteRegion = RemoteRegion::new(1, 0, 1);

/// Whether the handshake lets this end issue reads.
pub fn may_read(config: &Config, facts: &Facts) -> bool {
    config.params.read_depths.initiator.min(facts.peer_params.read_depths.initiator) > 0
}

impl Liveness {
    pub fn new(qp: &QueuePair, may_read: bool) -> Self {
        Self { probes_by_reading: may_read && qp.device().transport() == Transport::Iwarp, ..Self::default() }
    }

    pub fn is_probing(&self) -> bool {
        self.probing_since.is_some()
    }

    /// Other work has completed.
    pub fn saw(&mut self, opcode: Opcode) {
        self.has_heard |= self.is_probing() || !matches!(opcode, Opcode::Send | Opcode::Write);
    }

    pub fn probe_completed(&mut self) {
        (self.has_heard, self.probing_since) = (false, None);
    }

    /// One interval has passed. A probe is posted with `token`.
    pub fn check(&mut self, qp: &QueuePair, token: u64, has_work: bool) -> Result<()> {
        let is_iwarp = qp.device().transport() == Transport::Iwarp;
        match (std::mem::take(&mut self.has_heard), &mut self.probing_since) {
            (true, Some(since)) => *since = Instant::now(),
            (false, Some(since)) if is_iwarp && since.elapsed() >= PATIENCE => {
                let cause = "the peer does not answer: it is gone, or the network is down";
                return Err(Error::new(ErrorKind::ConnectionReset, "probe the peer", cause));
            }
            // A probe that cannot be posted, for lack of locked memory say, is no sign of a dead peer.
            (false, None) if is_iwarp || !has_work => {
                self.probing_since = self.post_probe(qp, token).ok().map(|()| Instant::now());
            }
            _ => {}
        }
        Ok(())
    }

    /// Sees to it that a read is on its way, if the peer serves any. Its answer proves that all before it arrived.
    pub fn read_now(&mut self, qp: &QueuePair, token: u64) -> bool {
        if self.probes_by_reading && !self.is_probing() {
            self.probing_since = self.post_probe(qp, token).ok().map(|()| Instant::now());
        }
        self.probes_by_reading && self.is_probing()
    }

    fn post_probe(&mut self, qp: &QueuePair, token: u64) -> Result<()> {
        let probe = match &mut self.sink {
            _ if !self.probes_by_reading => Work::write((), NOWHERE),
            Some(sink) => Work::read(sink.slice(..0)?, NOWHERE),
            none => Work::read(
                none.insert(Region::new(qp.protection_domain(), 1, Access::READ_SINK)?).slice(..0)?,
                NOWHERE,
            ),
        };
        Ok(qp.post(probe.token(token))?)
    }
}
