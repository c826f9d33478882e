//! Received messages, and the buffers that a connection keeps for them and for copies.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::queues::Shape;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::verbs::{Buffer, ProtectionDomain, WorkError};
use crate::{Error, Result};

/// The bytes of one message, in the registered buffer that they arrived in.
///
/// Dropping it returns the buffer to its connection. Holding it stalls nothing: the connection registers
/// another.
///
/// The buffer then takes another message, so no slice outlives this:
///
/// ```compile_fail,E0505
/// fn misuse(message: ucma::net::Message) -> u8 {
///     let bytes = &message[..];
///     drop(message);
///     bytes[0]
/// }
/// ```
pub struct Message {
    /// `None` only on the way out.
    buffer: Option<Buffer>,
    immediate: Option<u32>,
    home: Arc<Spares>,
}

impl Message {
    pub(super) fn new(buffer: Buffer, immediate: Option<u32>, home: Arc<Spares>) -> Self {
        Self { buffer: Some(buffer), immediate, home }
    }

    /// The immediate data that came with it. An RDMA write with immediate data arrives as an empty message.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// The buffer itself, to pass on with no copy to any connection of the same protection domain.
    pub fn into_buffer(mut self) -> Buffer {
        self.buffer.take().expect("taken only here and in drop")
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.home.give(buffer);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message(\"{}\")", self.escape_ascii())
    }
}

/// Buffers not in use: many of the receive size, and a few for larger copies.
pub(super) struct Spares {
    size: usize,
    most: usize,
    epoch: Epoch,
    /// `None` once the connection is closed.
    shelves: Mutex<Option<Shelves>>,
}

struct Shelves {
    usual: Vec<Buffer>,
    large: Vec<Buffer>,
}

impl Spares {
    /// Locked memory that large copies may keep idle, beyond one buffer.
    const LARGE_BYTES: usize = 4 << 20;

    pub fn new(usual: Vec<Buffer>, shape: Shape) -> Self {
        let most = shape.buffer_count + shape.send_depth as usize;
        let shelves = Mutex::new(Some(Shelves { usual, large: Vec::new() }));
        Self { size: shape.buffer_size, most, epoch: Epoch::current(), shelves }
    }

    /// An empty buffer for `len` bytes, if there is one: of the receive size, if that is enough.
    pub fn take(&self, len: usize) -> Option<Buffer> {
        let mut shelves = self.shelves.lock();
        let Shelves { usual, large } = shelves.as_mut()?;
        if len <= self.size {
            return usual.pop();
        }
        large.retain(|buffer| buffer.capacity() >= len);
        large.pop()
    }

    /// A new buffer, for when [`take`](Self::take) has none.
    pub fn register(&self, pd: &ProtectionDomain, len: usize) -> Result<Buffer> {
        // Rounded up, so that messages of similar sizes share a buffer.
        let capacity = if len <= self.size {
            self.size
        } else {
            len.next_multiple_of(len.next_power_of_two().div_ceil(8))
        };
        Buffer::new(pd, capacity)
    }

    pub fn give(&self, mut buffer: Buffer) {
        if self.epoch.is_inherited() {
            return;
        }
        buffer.clear();
        let Some(Shelves { usual, large }) = &mut *self.shelves.lock() else { return };
        if buffer.capacity() == self.size {
            if usual.len() < self.most {
                usual.push(buffer);
            }
        } else if large.iter().map(Buffer::capacity).sum::<usize>() < Self::LARGE_BYTES {
            large.push(buffer);
        }
    }

    /// Keeps the buffer of work that was refused.
    pub fn take_back(&self, failure: WorkError) -> Error {
        let (error, buffer) = failure.into_parts();
        buffer.into_iter().for_each(|buffer| self.give(buffer));
        error
    }

    pub fn close(&self) -> Vec<Buffer> {
        self.shelves.lock().take().map(|shelves| shelves.usual).unwrap_or_default()
    }
}
