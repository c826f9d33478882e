//! What dialling and listening ask of a protocol, before there is a connection.

use super::probe::ProbePlan;
use super::traffic::Traffic;
use crate::cm::{Identifier, PeerParams};
use crate::net::config::Config;
use crate::net::proto::messages::Role;
use crate::net::queues::Queues;
use crate::net::setup_times::SetupTimes;
use crate::verbs::Device;
use crate::{Address, Error, Result};

/// A client calls `open`, `private_data`, `meet` and `probe_plan`. A server calls `meet` before `private_data`.
pub trait Handshake: Traffic {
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
