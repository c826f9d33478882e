//! What a connection asks of the protocol on it.

use super::probe::ProbePlan;
use crate::cm::{Identifier, PeerParams};
use crate::net::config::Config;
use crate::net::proto::lifecycle::End;
use crate::net::proto::messages::Role;
use crate::net::queues::Queues;
use crate::net::reactor::Interest;
use crate::net::setup_times::SetupTimes;
use crate::net::stats::Stats;
use crate::verbs::{Buffer, Completion, Device, QueuePair};
use crate::{Address, Error, Result};

/// What travels over a connection. After the handshake, every call is made under the connection's lock.
///
/// A client calls `open`, `private_data`, `meet` and `probe_plan`. A server calls `meet` before `private_data`.
pub trait Traffic: Send + Sized + 'static {
    /// Refuses settings that cannot work, anywhere or on that device.
    fn check(config: &Config, device: Option<&Device>) -> Result<()>;

    /// Refuses a client by its private data, before any memory is spent on it.
    fn screen(_peer: Address, _private_data: &[u8]) -> Result<()> {
        Ok(())
    }

    /// How many clients a listener answers ahead of `accept`, and how many of them get all their buffers.
    fn backlog(_config: &Config) -> (usize, usize) {
        (0, 0)
    }

    /// The settings for the rest of those.
    fn with_least_memory(config: &Config) -> Config {
        config.clone()
    }

    /// The settings for a request with nothing but the caller's private data, if one will do.
    fn without_offer(_config: &Config) -> Option<Config> {
        None
    }

    /// Makes the queues and its own memory, and posts the first receives.
    fn open(id: &Identifier, device: &Device, config: &Config) -> Result<(Self, Queues)>;

    fn private_data(&mut self, config: &Config, role: Role, peer: Address) -> Result<Vec<u8>>;

    /// Sees what the peer offers, and takes its own part out of the private data. An error rejects the peer.
    fn meet(&mut self, info: &mut Info) -> Result<()>;

    /// What the two ends have agreed on allows. An error rejects the peer.
    fn probe_plan(&self, queues: &Queues, config: &Config, info: &Info) -> Result<ProbePlan>;

    /// From now on it may post to the send queue.
    fn start_sending(&mut self, qp: &QueuePair);

    /// Takes the completion of work that has succeeded, and tells whom that concerns. An error ends the connection.
    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<Interest>;

    /// Takes the completion of work that has failed with `error`, and gives what that means for the connection.
    fn fail(&mut self, completion: Completion, error: Error) -> Error;

    /// Posts what is due. It follows each batch of completions, `start_sending`, `relieve` and `finish`, for as
    /// long as the connection lasts. An error ends that.
    fn advance(&mut self, qp: &QueuePair) -> Result<Interest>;

    /// Nobody is reading. Frees what the peer may be waiting for, and tells whether there was any.
    fn relieve(&mut self) -> bool {
        false
    }

    /// Whether the peer depends on this end's completions being taken.
    fn needs_service(&self) -> bool;

    /// Whether it holds memory for a burst, for [`Self::trim`] to give up.
    fn has_surplus(&self) -> bool {
        false
    }

    /// Gives what has not been used since the last call.
    fn trim(&mut self) -> Option<Box<dyn Send>> {
        None
    }

    /// Says goodbye, after all that was sent. If it `is_abandoned`, its owner has panicked, and may not have finished.
    fn finish(&mut self, qp: &QueuePair, is_abandoned: bool);

    fn progress(&self) -> Progress;

    fn stats(&self) -> Stats {
        Stats::default()
    }

    /// After the end, whether something failed that the caller was told is on its way, or has not asked about.
    fn has_lost_data(&self) -> bool;

    /// The error for an end that the peer caused without a fault, or that it may have.
    fn explain(&self, end: &End) -> Option<Error>;

    /// The queue pair has stopped with `posted` still on it. Gives its own buffers, if they are `wanted`.
    fn reclaim(&mut self, posted: Vec<Buffer>, wanted: bool) -> Vec<Buffer>;
}

/// What has become of the work that was sent.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// It grows with all that the peer must get, which is the caller's data and the goodbye.
    pub sent: u64,
    /// What `sent` was after the caller's latest data, if its completion does not prove that it arrived.
    pub unproven: u64,
    /// Whether the caller's data is known to be unfinished.
    pub has_unfinished_data: bool,
    pub in_flight_bytes: u64,
    /// Whether all has completed, or never will.
    pub is_flushed: bool,
    /// Whether the peer has said that it reads no more, and needs nothing more from us.
    pub has_peer_closed: bool,
    /// Whether the peer said so first, and is to disconnect first.
    pub awaits_peer: bool,
}

/// What the handshake established.
#[derive(Debug)]
pub struct Info {
    pub role: Role,
    pub local: Address,
    pub peer: Address,
    pub peer_private_data: Vec<u8>,
    pub peer_params: PeerParams,
    /// A client's only.
    pub setup_times: Option<SetupTimes>,
}

impl Info {
    /// Whether the handshake lets this end issue reads.
    pub fn may_read(&self, config: &Config) -> bool {
        config.params.read_depths.initiator.min(self.peer_params.read_depths.initiator) > 0
    }

    /// Some iWARP drivers hide the peer's depth. Only the peer's offer of a byte then shows that it serves reads.
    pub fn may_probe_by_reading(&self, config: &Config, has_target: bool) -> bool {
        let is_offered = has_target && !self.peer_params.has_read_depths;
        self.may_read(config) || (is_offered && config.params.read_depths.initiator > 0)
    }

    pub fn addressed(&self, error: Error) -> Error {
        error.with_local(self.local).with_peer(self.peer)
    }
}
