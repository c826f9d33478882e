//! What a link asks of the protocol on it.

use crate::cm::{Identifier, PeerParams};
use crate::net::probe::Prober;
use crate::net::queues::{Queues, Shape};
use crate::net::{Config, SetupTimes};
use crate::verbs::{Buffer, Completion, Device, QueuePair};
use crate::{Address, Result};

/// What travels over a link. Once there is a link, every call is made under its lock.
pub trait Traffic: Send + Sized + 'static {
    /// Makes the queues for it, and its own memory.
    fn open(config: &Config, device: &Device) -> Result<(Self, Queues)>;

    /// Posts the first receives, and gives the private data for the handshake.
    fn prepare(&mut self, qp: &QueuePair, config: &Config) -> Result<Vec<u8>>;

    /// Sees what the peer offers, after `prepare` and before this end agrees. An error rejects the peer.
    fn meet(&mut self, qp: &QueuePair, config: &Config, facts: &Facts) -> Result<()>;

    /// What a request to `peer` makes of the private data.
    fn request(_peer: Address, private_data: Vec<u8>) -> Vec<u8> {
        private_data
    }

    /// The reverse of [`Self::request`].
    fn in_request(_peer: Address, private_data: &[u8]) -> &[u8] {
        private_data
    }

    /// The handshake is over, so it may send. An error ends the connection.
    fn start_sending(&mut self, _qp: &QueuePair) -> Result<()> {
        Ok(())
    }

    /// Takes every completion, failed ones too. An error ends the connection.
    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<()>;

    /// Whether all that was posted to the send queue has completed.
    fn is_flushed(&self) -> bool;

    /// Whether something that the caller was told is on its way has failed.
    fn has_lost_data(&self) -> bool;

    /// It knows whether the peer has all that was flushed.
    fn prober(&mut self) -> &mut Prober;

    /// Called at each keep-alive interval. An error ends the connection.
    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()>;

    /// The queue pair has stopped with `posted` still on it. Gives the buffers that a pool may keep.
    fn reclaim(&mut self, posted: Vec<Buffer>, shape: Shape) -> Vec<Buffer>;

    /// What either end does before it speaks. Gives the private data too.
    fn equip(id: &Identifier, config: &Config) -> Result<(Self, Queues, Vec<u8>)> {
        let (mut traffic, mut queues) = Self::open(config, &Device::open(id.device()?)?)?;
        queues.prepare(id)?;
        let private_data = traffic.prepare(&queues.qp, config)?;
        Ok((traffic, queues, private_data))
    }
}

/// What the handshake established.
#[derive(Debug)]
pub struct Facts {
    pub local: Address,
    pub peer: Address,
    pub peer_private_data: Box<[u8]>,
    pub peer_params: PeerParams,
    /// A client's only.
    pub setup_times: Option<SetupTimes>,
}
