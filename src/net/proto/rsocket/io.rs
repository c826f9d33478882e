//! What the machine needs from its driver.

use std::ops::Range;

use crate::Result;

/// How a 32-bit message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    /// InfiniBand and RoCE: as the immediate data of an RDMA write.
    Immediate,
    /// iWARP, which has no immediate data: as a send that follows the write.
    Send,
}

/// One of a connection's three pieces of registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    /// Outgoing bytes. The peer must have no access to it.
    Send,
    /// Incoming bytes, then on iWARP a slot for each receive. Needs local and remote write access.
    Receive,
    /// Where the peer says what we may write to. Needs local and remote write access.
    Targets,
}

/// A place in registered memory, as an RDMA write names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Remote {
    /// Ranges from the peer are checked on arrival, so this does not wrap.
    pub(super) fn add(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), key: self.key }
    }
}

/// The bytes of an RDMA write or a send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source<'a> {
    /// No bytes: post no scatter entry.
    Empty,
    /// To be posted inline. Never longer than the plan's inline size.
    Inline(&'a [u8]),
    /// A range of [`Region::Send`].
    Staged(Range<usize>),
}

/// What a send-queue work request does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verb<'a> {
    /// An RDMA write. `immediate` is a number: the driver puts it in network byte order.
    Write { source: Source<'a>, to: Remote, immediate: Option<u32> },
    /// A send, of a message's four bytes.
    Send(Source<'a>),
}

/// A work request for the send queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Work<'a> {
    pub token: u64,
    /// Whether the machine needs the completion. Signalling more is correct, but slower.
    pub signaled: bool,
    pub operation: Verb<'a>,
}

/// A work request for the receive queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receive {
    pub token: u64,
    /// A range of [`Region::Receive`], or no scatter entry at all.
    pub buffer: Option<Range<usize>>,
}

/// The token of every receive. No send has it.
pub(super) const RECEIVE_TOKEN: u64 = 1 << 63;

/// A work request that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Completion {
    pub token: u64,
    /// The immediate data as a number, if the completion has any.
    pub immediate: Option<u32>,
    /// The completion's byte count. It matters only for a receive without immediate data.
    pub len: u32,
}

/// A queue pair and its regions.
///
/// Whatever the peer does, the machine stays inside the lengths and depths of its plan.
pub(crate) trait Io {
    /// How the peer names the first byte of a region. Never asked of [`Region::Send`].
    fn remote(&self, region: Region) -> Remote;

    /// Copies out of a region. Each call must really read the memory, which the peer may have changed.
    fn load(&self, region: Region, offset: usize, into: &mut [u8]);

    /// Copies into a region.
    fn store(&mut self, region: Region, offset: usize, from: &[u8]);

    /// Posts one or two work requests in order, best as one chain. An error ends the stream.
    fn post(&mut self, chain: &[Work<'_>]) -> Result<()>;

    /// Posts receives in order, best as one chain. An error ends the stream.
    fn post_receives(&mut self, receives: impl ExactSizeIterator<Item = Receive>) -> Result<()>;

    /// The same for receives with no buffer.
    fn post_empty_receives(&mut self, token: u64, count: usize) -> Result<()> {
        self.post_receives((0..count).map(|_| Receive { token, buffer: None }))
    }
}
