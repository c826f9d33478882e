//! A connection's registered buffers that are not in use.

use crate::Result;
use crate::net::proto::messages::WIDE;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::verbs::{Buffer, ProtectionDomain};

/// The least that a registration locks.
const PAGE: usize = 4096;

/// The bytes in buffers of other sizes that are kept while the connection is busy.
const MOST_OTHER_BYTES: usize = 4 << 20;

/// Messages give their buffers back from any thread, so these have a lock of their own.
pub struct Spares {
    pd: ProtectionDomain,
    /// The size of a receive buffer, and how many of those are kept.
    size: usize,
    most: usize,
    epoch: Epoch,
    /// `None` once the connection is closed.
    lists: Mutex<Option<Lists>>,
}

#[derive(Default)]
struct Lists {
    usual: Vec<Buffer>,
    others: Vec<Aging<Buffer>>,
    other_bytes: usize,
}

/// Memory that is freed once it has lain unused from one trim to the next.
pub struct Aging<M> {
    pub memory: M,
    is_stale: bool,
}

impl<M> Aging<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, is_stale: false }
    }

    /// Call it at each trim.
    pub fn has_expired(&mut self) -> bool {
        std::mem::replace(&mut self.is_stale, true)
    }
}

impl Spares {
    pub fn new(pd: ProtectionDomain, usual: Vec<Buffer>, size: usize) -> Self {
        let most = usual.len();
        let lists = Mutex::new(Some(Lists { usual, ..Lists::default() }));
        Self { pd, size, most, epoch: Epoch::current(), lists }
    }

    /// An empty buffer of the receive size.
    #[inline]
    pub fn take_usual(&self) -> Option<Buffer> {
        self.lists.lock().as_mut()?.usual.pop()
    }

    /// An empty buffer for `len` bytes.
    #[inline]
    pub fn take(&self, len: usize) -> Option<Buffer> {
        let mut lists = self.lists.lock();
        let Lists { usual, others, other_bytes } = lists.as_mut()?;
        // Short copies must not keep a long buffer in use.
        let fits = len..=len.max(WIDE).saturating_mul(2);
        let Some(index) = others.iter().rposition(|other| fits.contains(&other.memory.capacity())) else {
            return usual.pop_if(|_| len <= self.size);
        };
        let buffer = others.remove(index).memory;
        *other_bytes -= buffer.capacity();
        Some(buffer)
    }

    /// A new buffer, for when [`Self::take`] has none.
    pub fn register(&self, len: usize) -> Result<Buffer> {
        // Rounded up, so that messages of similar sizes share a buffer.
        let rounded = len.max(PAGE).next_multiple_of(len.next_power_of_two().div_ceil(8));
        Buffer::new(&self.pd, rounded.min(Buffer::MAX_CAPACITY).max(len))
    }

    /// The message in a buffer that could take any other of the receive size.
    pub fn register_message(&self, mut bytes: Vec<u8>) -> Buffer {
        bytes.reserve_exact(self.size.saturating_sub(bytes.len()));
        Buffer::from_vec(&self.pd, bytes)
    }

    #[inline]
    pub fn give(&self, mut buffer: Buffer) {
        if self.epoch.is_inherited() {
            return;
        }
        buffer.clear();
        let Some(Lists { usual, others, other_bytes }) = &mut *self.lists.lock() else { return };
        if buffer.capacity() == self.size && usual.len() < self.most {
            usual.push(buffer);
        } else if *other_bytes + buffer.capacity() <= MOST_OTHER_BYTES {
            *other_bytes += buffer.capacity();
            others.push(Aging::new(buffer));
        }
    }

    pub fn has_surplus(&self) -> bool {
        self.lists.lock().as_ref().is_some_and(|lists| !lists.others.is_empty())
    }

    /// Gives up the buffers of other sizes that are no longer needed.
    pub fn trim(&self) -> Vec<Buffer> {
        let Some(lists) = &mut *self.lists.lock() else { return Vec::new() };
        let expired: Vec<_> =
            lists.others.extract_if(.., Aging::has_expired).map(|other| other.memory).collect();
        lists.other_bytes -= expired.iter().map(Buffer::capacity).sum::<usize>();
        expired
    }

    pub fn close(&self) -> Vec<Buffer> {
        let Lists { mut usual, others, .. } = self.lists.lock().take().unwrap_or_default();
        usual.extend(others.into_iter().map(|other| other.memory));
        usual
    }
}
