//! A connection's registered buffers that are not in use.

use crate::Result;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::verbs::{Buffer, ProtectionDomain};

/// A copy takes a buffer of the receive size if that is enough, and no larger than this.
const LARGEST_USUAL_COPY: usize = 16 << 10;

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
    others: Vec<Buffer>,
    other_bytes: usize,
}

impl Spares {
    pub fn new(pd: ProtectionDomain, usual: Vec<Buffer>, size: usize, send_depth: usize) -> Self {
        let most = usual.len() + if size <= LARGEST_USUAL_COPY { send_depth } else { 0 };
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
        if len <= self.size
            && let Some(buffer) = usual.pop()
        {
            return Some(buffer);
        }
        let buffer = others.swap_remove(others.iter().rposition(|buffer| buffer.capacity() >= len)?);
        *other_bytes -= buffer.capacity();
        Some(buffer)
    }

    /// A new buffer, for when [`Self::take`] has none.
    pub fn register(&self, len: usize) -> Result<Buffer> {
        // Rounded up, so that messages of similar sizes share a buffer.
        let rounded = len.max(4096).next_multiple_of(len.next_power_of_two().div_ceil(8));
        let is_usual = len <= self.size && self.size <= LARGEST_USUAL_COPY;
        Buffer::new(&self.pd, if is_usual { self.size } else { rounded.min(Buffer::MAX_CAPACITY).max(len) })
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
            others.push(buffer);
        }
    }

    pub fn has_surplus(&self) -> bool {
        self.lists.lock().as_ref().is_some_and(|lists| !lists.others.is_empty())
    }

    /// Gives up the buffers of other sizes.
    pub fn trim(&self) -> Vec<Buffer> {
        let Some(lists) = &mut *self.lists.lock() else { return Vec::new() };
        lists.other_bytes = 0;
        std::mem::take(&mut lists.others)
    }

    pub fn close(&self) -> Vec<Buffer> {
        let Lists { mut usual, mut others, .. } = self.lists.lock().take().unwrap_or_default();
        usual.append(&mut others);
        usual
    }
}
