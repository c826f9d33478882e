//! What the machine needs from its driver.

use crate::Result;
use crate::net::proto::unsent::Unsent;

/// How a 32-bit message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    /// InfiniBand and RoCE: as the immediate data of an RDMA write.
    Immediate,
    /// iWARP, which has no immediate data: as a send that follows the write.
    Send,
}

/// One of the two pieces of a connection's memory that the peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    /// Incoming bytes.
    Receive = 1,
    /// Where the peer says what we may write to.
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

/// What a post does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    /// An RDMA write. `immediate` is a number: the driver puts it in network byte order.
    Write { to: Remote, immediate: Option<u32> },
    /// A send, of a message's four bytes.
    Send,
}

/// The tag of the post that ends the stream. Others have 0.
pub(crate) const END: u64 = 1;

/// A queue pair and its regions. An error ends the stream.
///
/// Whatever the peer does, the machine stays inside the lengths and depths of its plan.
pub(crate) trait Io {
    /// How the peer names the first byte of a region.
    fn remote(&self, region: Region) -> Remote;

    /// Copies out of a region. Each call must really read the memory, which the peer may have changed.
    fn load(&self, region: Region, offset: usize, into: &mut [u8]);

    /// Copies into a region.
    fn store(&mut self, region: Region, offset: usize, from: &[u8]);

    /// How many posts are not known to have completed, and the most bytes that the next may have. A completion is to
    /// come whenever half of the places or a quarter of the bytes are in use.
    fn send_queue(&self) -> (u32, usize);

    /// Posts the next `len` of `bytes`. With a `tag` other than 0, its completion must be reported.
    fn post(&mut self, verb: Verb, bytes: &mut Unsent<'_>, len: usize, tag: u64) -> Result<()>;

    /// Hands the device the posts so far, best as one chain.
    fn submit(&mut self) -> Result<()>;

    fn post_receives(&mut self, count: u32) -> Result<()>;
}
