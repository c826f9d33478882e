//! The verbs objects of one connection.

use super::shared_queue::Share;
use crate::Result;
use crate::cm::Transport;
use crate::verbs::ring::{Layout, RingMemory, Rings};
use crate::verbs::{
    Access, Buffer, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair, RawCompletion,
    Region,
};

/// The bytes of a probe region: one for the peer to read, and one for our reads to land in.
pub const PROBE_REGION_LEN: usize = 2;

/// Their sizes. A pool reuses objects only for the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// With the places of the rings.
    pub send_depth: u32,
    pub receive_depth: u32,
    pub max_inline: u32,
    pub rings: Layout,
    /// Whether it has a probe region on iWARP.
    pub serves_probes: bool,
    pub shares_cq: bool,
}

impl Shape {
    /// The memory that an adapter locks for these queues, without their buffers. Soft devices lock none.
    ///
    /// It is mlx5's, the commonest and among the largest: `mlx5_calc_sq_size`, `mlx5_calc_rq_size` and `create_cq`.
    pub fn locked_by_adapter(&self, page: u64) -> u64 {
        const SEND_HEADERS: u64 = 192;
        const RANGE: u64 = 16;
        const COMPLETION: u64 = 64;
        let (sends, receives) = (u64::from(self.send_depth), u64::from(self.receive_depth));
        let send_len = (SEND_HEADERS + (u64::from(self.max_inline) + 4).max(RANGE)).next_multiple_of(64);
        let queue_pair = (sends * send_len).next_power_of_two() + receives.next_power_of_two() * RANGE;
        let completions = (sends + receives + 1) * COMPLETION;
        let cq = if self.shares_cq { completions } else { completions.next_power_of_two().max(page) };
        queue_pair.next_multiple_of(page) + cq
    }
}

/// One queue pair with one completion queue, whose channel is the connection's only descriptor, unless it is shared.
#[derive(Debug)]
pub struct Queues {
    pub rings: Rings,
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
    memory: Option<RingMemory>,
}

impl QueueSet {
    /// An incomplete set, in `shared` or else in a domain of its own.
    pub fn new(device: &Device, shared: Option<&ProtectionDomain>, shape: Shape) -> Result<Self> {
        let pd = shared.map_or_else(|| ProtectionDomain::new(device), |pd| Ok(pd.clone()))?;
        let entries = shape.send_depth.saturating_add(shape.receive_depth);
        // Both halves of a split read can be flushed.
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
            memory: None,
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
            (self.spare_qp, self.probe_region, self.memory) = (None, None, None);
            self.pd = ProtectionDomain::new(self.pd.device())?;
        }
        let Self { shape, pd, .. } = self;
        if self.spare_qp.is_none() {
            let builder = QueuePair::builder(pd, &self.cq).send_depth(shape.send_depth);
            self.spare_qp =
                Some(builder.receive_depth(shape.receive_depth).build_with_inline_up_to(shape.max_inline)?);
        }
        if self.memory.is_none() {
            self.memory = Some(RingMemory::new(pd, shape.rings)?);
        }
        if shape.serves_probes && pd.device().transport() == Transport::Iwarp && self.probe_region.is_none() {
            self.probe_region =
                Some(Region::internal(pd, PROBE_REGION_LEN, Access::REMOTE_READ | Access::READ_SINK)?);
        }
        Ok(())
    }

    /// Whether anything but this set holds its own domain. The next peer could then reach a region of the last.
    fn is_domain_exposed(&self) -> bool {
        let holders = [
            true,
            self.spare_qp.is_some(),
            self.memory.as_ref().is_some_and(RingMemory::is_registered),
            self.probe_region.is_some(),
        ];
        !self.is_domain_shared && self.pd.handle_count() > holders.into_iter().filter(|&holds| holds).count()
    }

    /// Completes it for a connection.
    pub fn open(mut self) -> Result<Queues> {
        self.complete()?;
        let (qp, memory) = self.spare_qp.take().zip(self.memory.take()).expect("a complete set has both");
        self.share.iter().for_each(|share| share.bind(&qp));
        Ok(Queues { rings: Rings::new(qp, memory), set: self })
    }

    /// Hands `take` all completions of its queue pair, and gives their number.
    #[inline]
    pub fn poll(&self, mut take: impl FnMut(&mut RawCompletion)) -> Result<usize> {
        let (mut room, mut count) = (RawCompletion::room(), 0);
        loop {
            let mut shared;
            let batch = match &self.share {
                None => self.cq.fetch(&mut room)?,
                Some(share) => {
                    shared = share.take()?;
                    &mut shared[..]
                }
            };
            for completion in &mut *batch {
                take(completion);
            }
            count += batch.len();
            if batch.len() < RawCompletion::BATCH || self.share.is_some() {
                return Ok(count);
            }
        }
    }

    /// Removes the last traces of a connection. Tells whether it is fit for another.
    pub fn restore(&mut self) -> bool {
        let is_blank = |region: &Region| region.write_at(0, &[0; PROBE_REGION_LEN]).is_ok();
        // Completions of the old queue pair take up room until they are polled.
        self.probe_region.as_ref().is_none_or(is_blank) && self.poll(|_| {}).is_ok()
    }
}

impl Queues {
    pub fn qp(&self) -> &QueuePair {
        self.rings.qp()
    }

    pub fn is_iwarp(&self) -> bool {
        self.qp().device().transport() == Transport::Iwarp
    }

    /// Stops the device's work, and gives the caller's buffers that were still posted.
    pub fn stop(self, keep_queue_pair: bool, keep_memory: bool) -> (QueueSet, Vec<Buffer>) {
        let Self { rings, mut set } = self;
        let is_reusable = keep_queue_pair && rings.qp().device().capabilities().reuses_queue_pairs();
        let posted;
        (set.spare_qp, set.memory, posted) = rings.stop(is_reusable, keep_memory);
        set.share.iter().for_each(Share::unbind);
        (set, posted)
    }
}
