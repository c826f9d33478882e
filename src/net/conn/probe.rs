//! RDMA operations that the peer's program never sees. They keep a connection alive, and confirm delivery.
//!
//! InfiniBand acknowledges everything, so there an empty write will do. On iWARP a completion only says that TCP
//! has the bytes, which a disconnect can still destroy. A read comes back once all before it has arrived.

use std::time::{Duration, Instant};

use crate::Result;
use crate::net::config::Config;
use crate::net::proto::lifecycle::Delivery;
use crate::net::proto::liveness::{Liveness, Proof};
use crate::verbs::provider::NOWHERE;
use crate::verbs::{Access, Device, QueuePair, Region, RemoteRegion, Work};

/// The token of a probe.
pub const PROBE: u64 = u64::MAX;

/// The places in the send queue that the traffic must leave free.
pub const PROBE_SLOTS: u32 = 1;

const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(10);

/// What the handshake allows.
#[derive(Debug)]
pub struct ProbePlan {
    /// Whether the peer is known to permit probes, so that it gets them unasked.
    pub is_expected: bool,
    pub may_read: bool,
    /// A byte of the peer's that may be read.
    pub target: Option<RemoteRegion>,
    /// A region whose last byte a read may land in.
    pub sink: Option<Region>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Acknowledgement,
    Read(RemoteRegion),
    /// An empty read ends the connection if it finds the peer sending, so only a close may use one.
    ReadAtClose,
    /// The peer serves no reads. It is given up only when TCP gives up.
    None,
}

#[derive(Debug)]
pub struct Prober {
    pub liveness: Liveness,
    /// How many probes have succeeded.
    pub completed: u64,
    /// Whether a connection that has delivered everything gets none.
    pub spares_idle: bool,
    method: Method,
    /// What a probe that the device acknowledges proves.
    acknowledgement: Proof,
    sink: Option<Region>,
}

impl Prober {
    pub fn new(device: &Device, plan: ProbePlan, config: &Config, now: Instant) -> Self {
        let capabilities = device.capabilities();
        let method = match plan.target {
            _ if !capabilities.loses_unsent_data_at_close => Method::Acknowledgement,
            _ if !plan.may_read => Method::None,
            Some(target) => Method::Read(target),
            None if capabilities.fails_empty_read_while_sending => Method::ReadAtClose,
            None => Method::Read(NOWHERE),
        };
        let acknowledgement =
            if config.outlasts_retries(plan.is_expected) { Proof::Answered } else { Proof::Acknowledged };
        let mut liveness = Liveness::default();
        liveness.set_keep_alive(config.keep_alive.or(plan.is_expected.then_some(DEFAULT_KEEP_ALIVE)), now);
        Self { liveness, completed: 0, spares_idle: false, method, acknowledgement, sink: plan.sink }
    }

    /// A device that resends without end needs probes all the same, while something is undelivered.
    pub fn set_keep_alive(&mut self, interval: Option<Duration>, now: Instant) {
        let is_endless = self.is_acknowledged() && self.acknowledgement == Proof::Answered;
        self.liveness.set_keep_alive(interval.or(is_endless.then_some(DEFAULT_KEEP_ALIVE)), now);
        self.spares_idle = interval.is_none();
    }

    /// Whether any completion shows that the peer's device has the work.
    #[inline]
    pub fn is_acknowledged(&self) -> bool {
        self.method == Method::Acknowledgement
    }

    /// Finds out whether all up to the position `settled` has arrived, if it can.
    pub fn verify(&mut self, qp: &QueuePair, settled: u64, is_closing: bool) -> Result<Delivery> {
        let source = match self.method {
            Method::Acknowledgement => None,
            Method::Read(source) => Some(source),
            Method::ReadAtClose if is_closing => Some(NOWHERE),
            Method::ReadAtClose | Method::None => return Ok(Delivery::Lingering),
        };
        if !self.liveness.is_probing() {
            self.post(qp, source, settled)?;
        }
        Ok(Delivery::InFlight)
    }

    /// Finds out whether the peer is there.
    pub fn probe(&mut self, qp: &QueuePair, sent: u64) -> Result<()> {
        self.post(qp, if let Method::Read(source) = self.method { Some(source) } else { None }, sent)
    }

    /// Reads `source`, or else writes nothing.
    pub fn post(&mut self, qp: &QueuePair, source: Option<RemoteRegion>, sent: u64) -> Result<()> {
        let (work, proof) = match source {
            Some(source) => (self.read(qp, source), Proof::Answered),
            None if self.is_acknowledged() => (Ok(Work::write((), NOWHERE)), self.acknowledgement),
            None => (Ok(Work::write((), NOWHERE)), Proof::Queued),
        };
        qp.post(work?.token(PROBE))?;
        self.liveness.probe(proof, sent);
        Ok(())
    }

    /// Even a read of nothing needs memory that the peer may write.
    fn read(&mut self, qp: &QueuePair, source: RemoteRegion) -> Result<Work<'static>> {
        let sink = match &mut self.sink {
            Some(sink) => sink,
            none => none.insert(Region::internal(qp.protection_domain(), 1, Access::READ_SINK)?),
        };
        Ok(Work::read(sink.slice(sink.len() - 1..)?, source))
    }

    pub fn release(&mut self) {
        self.sink = None;
    }
}
