//! The verbs objects of one connection.

use std::ops::Range;

use super::shared_queue::Share;
use crate::Result;
use crate::cm::Transport;
use crate::verbs::{
    Access, Buffer, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair, Region,
};

/// The bytes of a probe region: one for the peer to read, and one for our reads to land in.
pub const PROBE_REGION_LEN: usize = 2;

/// Their sizes. A pool reuses objects only for the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_inline: u32,
    pub buffer_count: usize,
    pub buffer_size: usize,
    /// Whether it has a probe region on iWARP.
    pub serves_probes: bool,
    pub shares_cq: bool,
}

/// One queue pair with one completion queue, whose channel is the connection's only descriptor, unless it is shared.
#[derive(Debug)]
pub struct Queues {
    pub qp: QueuePair,
    pub set: QueueSet,
}

/// What a pool can keep of a connection. Any part but the completion queue may have to be made anew.
#[derive(Debug)]
pub struct QueueSet {
    pub shape: Shape,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    /// Whether the caller has asked for other connections to use this domain too.
    pub is_domain_shared: bool,
    pub probe_region: Option<Region>,
    /// How often its pool had been cleared when the connection began.
    pub generation: u64,
    spare_qp: Option<QueuePair>,
    /// Dropped after the queue pair, which may have completions in the queue.
    pub share: Option<Share>,
    /// All of one registration, which has these addresses.
    buffers: Vec<Buffer>,
    addresses: Range<usize>,
}

impl QueueSet {
    /// An incomplete set, in `shared` or else in a domain of its own.
    pub fn new(device: &Device, shared: Option<&ProtectionDomain>, shape: Shape) -> Result<Self> {
        let pd = shared.map_or_else(|| ProtectionDomain::new(device), |pd| Ok(pd.clone()))?;
        let entries = shape.send_depth.saturating_add(shape.receive_depth);
        // On iWARP, both halves of a split read can be flushed.
        let share = shape.shares_cq.then(|| Share::reserve(device, entries.saturating_add(1))).transpose()?;
        let cq = match &share {
            Some(share) => share.cq().clone(),
            None => CompletionQueue::with_channel(&CompletionChannel::new(device)?, entries)?,
        };
        Ok(Self {
            shape,
            cq,
            share,
            pd,
            is_domain_shared: shared.is_some(),
            probe_region: None,
            generation: 0,
            spare_qp: None,
            buffers: Vec::new(),
            addresses: 0..0,
        })
    }

    /// The channel that is its alone.
    #[inline]
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.cq.channel().filter(|_| self.share.is_none())
    }

    /// Makes whatever it lacks.
    pub fn complete(&mut self) -> Result<()> {
        if self.is_domain_exposed() {
            (self.spare_qp, self.probe_region) = (None, None);
            self.buffers.clear();
            self.pd = ProtectionDomain::new(self.pd.device())?;
        }
        let Self { shape, pd, .. } = self;
        if self.spare_qp.is_none() {
            let builder = QueuePair::builder(pd, &self.cq).send_depth(shape.send_depth);
            self.spare_qp =
                Some(builder.receive_depth(shape.receive_depth).build_with_inline_up_to(shape.max_inline)?);
        }
        if self.buffers.len() < shape.buffer_count {
            self.buffers.clear();
            self.buffers = Buffer::many(pd, shape.buffer_count, shape.buffer_size)?;
            let start = self.buffers.iter().map(address_of).min().unwrap_or_default();
            self.addresses = start..self.buffers.iter().map(address_of).max().unwrap_or_default() + 1;
        }
        if shape.serves_probes && pd.device().transport() == Transport::Iwarp && self.probe_region.is_none() {
            self.probe_region =
                Some(Region::new(pd, PROBE_REGION_LEN, Access::REMOTE_READ | Access::READ_SINK)?);
        }
        Ok(())
    }

    /// Whether anything but this set holds its own domain. The next peer could then reach a region of the last.
    fn is_domain_exposed(&self) -> bool {
        let holders = [true, self.spare_qp.is_some(), !self.buffers.is_empty(), self.probe_region.is_some()];
        !self.is_domain_shared && self.pd.handle_count() > holders.into_iter().filter(|&holds| holds).count()
    }

    /// Completes it for a connection, which gets the buffers.
    pub fn open(mut self) -> Result<(Queues, Vec<Buffer>)> {
        self.complete()?;
        let qp = self.spare_qp.take().expect("a complete set has one");
        self.share.iter().for_each(|share| share.bind(&qp));
        let buffers = std::mem::take(&mut self.buffers);
        Ok((Queues { qp, set: self }, buffers))
    }

    /// Takes back its buffers, with no trace of the connection. Tells whether it is fit for another.
    pub fn restore(&mut self, mut buffers: Vec<Buffer>) -> bool {
        buffers.retain(|buffer| self.addresses.contains(&address_of(buffer)));
        for buffer in &mut buffers {
            if buffer.set_len(buffer.capacity()).is_ok() {
                buffer.fill(0);
            }
            buffer.clear();
        }
        self.buffers = buffers;
        let is_blank = |region: &Region| region.write_at(0, &[0; PROBE_REGION_LEN]).is_ok();
        self.probe_region.as_ref().is_none_or(is_blank) && self.is_cq_empty()
    }

    /// Completions of the old queue pair are never reported, but take up room until polled.
    fn is_cq_empty(&self) -> bool {
        match &self.share {
            Some(share) => matches!(share.poll_into(&mut Vec::new()), Ok(0)),
            None => matches!(self.cq.poll(), Ok(None)),
        }
    }
}

impl Queues {
    pub fn is_iwarp(&self) -> bool {
        self.qp.device().transport() == Transport::Iwarp
    }

    /// Stops the device's work, and gives the buffers that were still posted.
    pub fn stop(self, keep_queue_pair: bool) -> (QueueSet, Vec<Buffer>) {
        let Self { mut qp, mut set } = self;
        let is_reusable = keep_queue_pair && qp.device().capabilities().reuses_queue_pairs();
        let mut posted = match is_reusable.then(|| qp.reset()) {
            Some(Ok(posted)) => {
                set.spare_qp = Some(qp);
                posted
            }
            _ => qp.into_buffers(),
        };
        posted.extend(set.share.iter().flat_map(Share::unbind));
        (set, posted)
    }
}

pub fn address_of(buffer: &Buffer) -> usize {
    buffer.as_ptr().addr()
}
