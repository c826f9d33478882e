//! The kernel's side of a connection: where its queues come from, and where they go.

use std::time::Duration;

use crate::cm::Identifier;
use crate::net::config::Config;
use crate::net::proto::lifecycle::LAST_ACKNOWLEDGEMENTS;
use crate::net::queues::{QueueSet, Queues, Shape};
use crate::verbs::{Buffer, Device, ProtectionDomain};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Endpoint {
    pub id: Identifier,
    pub queues: Queues,
}

/// Queues that are ready for receives. They come from the pool if it has them.
pub fn open_queues(id: &Identifier, device: &Device, config: &Config, shape: Shape) -> Result<Queues> {
    let shared = shared_domain(config, device)?;
    let set = match &config.pool {
        Some(pool) => pool.take(device, shared.as_ref(), shape)?,
        None => QueueSet::new(device, shared.as_ref(), shape)?,
    };
    let queues = set.open()?;
    id.prepare(queues.qp())?;
    Ok(queues)
}

/// The domain that the caller has asked connections on `device` to share.
pub fn shared_domain(config: &Config, device: &Device) -> Result<Option<ProtectionDomain>> {
    let of_pool = config.pool.as_ref().map_or(Ok(None), |pool| pool.shared_domain(device))?;
    if config.domains.is_empty() {
        return Ok(of_pool);
    }
    config.domains.iter().find(|pd| pd.device() == device).cloned().map(Some).ok_or_else(|| {
        let cause = format!("the connection uses {}, and none of the given domains is on it", device.name());
        Error::new(ErrorKind::InvalidInput, "choose a protection domain", cause)
    })
}

impl Endpoint {
    /// Destroys the id and stops the queue pair. `release` gets the caller's buffers that were still posted.
    pub fn dismantle(self, config: &Config, is_reusable: bool, release: impl FnOnce(Vec<Buffer>)) {
        let pool = config.pool.as_ref().filter(|_| is_reusable);
        let rest = pool.filter(|_| !self.queues.is_iwarp()).and_then(|_| self.rest(config));
        drop(self.id);
        let (mut set, posted) = self.queues.stop(rest.is_some(), pool.is_some());
        release(posted);
        if let Some(pool) = pool
            && set.restore()
        {
            pool.store(set, Some(rest.unwrap_or_default()));
        }
    }

    /// How long the queue pair's number must rest after a disconnect, if that can be told.
    ///
    /// Timewait lasts one acknowledgement timeout, and the kernel's timers can be an eighth late. Before
    /// that, the peer may go on resending for a moment.
    fn rest(&self, config: &Config) -> Option<Duration> {
        let mut exponent = Some(self.queues.qp().ack_timeout()).filter(|&exponent| exponent != 0)?;
        // A timeout of our own hides the path's, by which timewait and the peer go.
        if config.ack_timeout.is_some() {
            exponent = exponent.max(self.id.paths().ok()?.first()?.packet_lifetime() + 1);
        }
        Some(Duration::from_nanos(4096 << exponent.min(31)) * 5 / 4 + LAST_ACKNOWLEDGEMENTS)
    }
}
