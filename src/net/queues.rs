//! The verbs objects of one connection.

use super::{Config, Pool};
use crate::cm::{Identifier, Transport};
use crate::verbs::{Buffer, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair};
use crate::{Error, ErrorKind, Result};

/// Their sizes. A pool reuses objects only for the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_inline: u32,
    pub buffer_count: usize,
    pub buffer_size: usize,
}

impl Shape {
    /// On Soft-iWARP the link posts work of its own, which the traffic does not count.
    fn send_slots(self, pd: &ProtectionDomain) -> u32 {
        let has_room = self.send_depth < pd.device().limits().queue_depth;
        self.send_depth + u32::from(pd.device().capabilities().has_handshake_races && has_room)
    }
}

/// One queue pair with one completion queue, whose channel is the connection's only descriptor.
#[derive(Debug)]
pub struct Queues {
    pub qp: QueuePair,
    pub channel: CompletionChannel,
    pub shape: Shape,
    is_reused: bool,
}

/// What outlives an iWARP queue pair, which serves one connection only.
#[derive(Debug)]
pub struct Remains {
    pub qp: Option<QueuePair>,
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
    pub channel: CompletionChannel,
    pub shape: Shape,
    pub buffers: Vec<Buffer>,
}

impl Queues {
    /// Queues and `shape.buffer_count` buffers, from the pool if it has them.
    pub fn open(config: &Config, device: &Device, shape: Shape) -> Result<(Self, Vec<Buffer>)> {
        let pd = domain(config, device)?;
        let remains = match config.pool.as_ref().and_then(|pool| pool.take(&pd, shape)) {
            Some(remains) => remains,
            None => Remains::new(pd, shape)?,
        };
        let Remains { qp, pd, cq, channel, mut buffers, .. } = remains;
        let is_reused = qp.is_some();
        let qp = qp.map_or_else(|| queue_pair(&pd, &cq, shape), Ok)?;
        if let missing @ 1.. = shape.buffer_count.saturating_sub(buffers.len()) {
            buffers.append(&mut Buffer::many(&pd, missing, shape.buffer_size)?);
        }
        Ok((Self { qp, channel, shape, is_reused }, buffers))
    }

    /// Makes the queue pair ready for receives.
    pub fn prepare(&mut self, id: &Identifier) -> Result<()> {
        match id.prepare(&self.qp) {
            // Intel's RoCE driver takes a reset for a move to the error state, from which none leads back.
            Err(_) if std::mem::take(&mut self.is_reused) => {
                self.qp = queue_pair(self.qp.protection_domain(), self.cq(), self.shape)?;
                id.prepare(&self.qp)
            }
            outcome => outcome,
        }
    }

    pub fn cq(&self) -> &CompletionQueue {
        self.qp.send_cq()
    }

    pub fn is_iwarp(&self) -> bool {
        self.qp.device().transport() == Transport::Iwarp
    }

    /// Stops the device's work. The buffers in what remains are those that were still posted.
    pub fn stop(self, keep_queue_pair: bool) -> Remains {
        let (pd, cq) = (self.qp.protection_domain().clone(), self.cq().clone());
        let Self { mut qp, channel, shape, .. } = self;
        let keep_queue_pair = keep_queue_pair && qp.device().capabilities().reuses_queue_pairs();
        let (qp, buffers) = match keep_queue_pair.then(|| qp.reset()) {
            Some(Ok(buffers)) => (Some(qp), buffers),
            _ => (None, qp.into_buffers()),
        };
        Remains { qp, pd, cq, channel, shape, buffers }
    }
}

impl Remains {
    fn new(pd: ProtectionDomain, shape: Shape) -> Result<Self> {
        let channel = CompletionChannel::new(pd.device())?;
        let cq = CompletionQueue::with_channel(
            &channel,
            shape.send_slots(&pd).saturating_add(shape.receive_depth),
        )?;
        Ok(Self { qp: None, pd, cq, channel, shape, buffers: Vec::new() })
    }

    /// Everything that a connection of this shape needs.
    pub fn complete(config: &Config, pool: &Pool, device: &Device, shape: Shape) -> Result<Self> {
        let mut remains = Self::new(domain(&config.clone().pool(pool), device)?, shape)?;
        remains.qp = Some(queue_pair(&remains.pd, &remains.cq, shape)?);
        remains.buffers = Buffer::many(&remains.pd, shape.buffer_count, shape.buffer_size)?;
        Ok(remains)
    }
}

fn queue_pair(pd: &ProtectionDomain, cq: &CompletionQueue, shape: Shape) -> Result<QueuePair> {
    let builder =
        QueuePair::builder(pd, cq).send_depth(shape.send_slots(pd)).receive_depth(shape.receive_depth);
    builder.build_with_inline_up_to(shape.max_inline)
}

fn domain(config: &Config, device: &Device) -> Result<ProtectionDomain> {
    match (config.domains.iter().find(|pd| pd.device() == device), &config.pool) {
        (Some(pd), _) => Ok(pd.clone()),
        (None, _) if !config.domains.is_empty() => {
            let cause =
                format!("the connection uses {}, and none of the given domains is on it", device.name());
            Err(Error::new(ErrorKind::InvalidInput, "choose a protection domain", cause))
        }
        (None, Some(pool)) => pool.protection_domain(device),
        (None, None) => ProtectionDomain::new(device),
    }
}

#[cfg(test)]
mod tests {
    use testkit::Fabric;

    use super::*;
    use crate::cm::{QpAttributes, QpState};
    use crate::net::bound::Bound;
    use crate::net::messages::Messages;

    testkit::on_roce!(a_pooled_queue_pair_that_stays_failed_is_replaced);

    fn a_pooled_queue_pair_that_stays_failed_is_replaced(fabric: Fabric) -> Result<()> {
        let (pool, device) = (Pool::new(1), Device::open_by_name(fabric.device)?);
        let config = Config::new().pool(&pool);
        pool.warm_up(&config, &device, 1)?;
        let (mut queues, _) = Queues::open(&config, &device, Messages::shape(&config))?;
        let bound = Bound::new(fabric.v4(0).into(), &config)?;
        bound.id.prepare(&queues.qp)?;
        queues.qp.modify(&QpAttributes::state_only(QpState::Error))?;

        queues.prepare(&bound.id)?;
        assert_eq!(queues.qp.query()?.state, QpState::Init);
        Ok(())
    }
}
