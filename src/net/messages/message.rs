//! Received messages.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::verbs::{Buffer, ProtectionDomain};

/// The bytes of one message. They are on the heap and lock no memory, so keep as many as you like.
pub struct Message {
    pub(super) bytes: Vec<u8>,
    pub(super) immediate: Option<u32>,
    pub(super) origin: Arc<Origin>,
}

/// What a message keeps of its connection.
pub struct Origin {
    pub pd: ProtectionDomain,
    pub receive_size: usize,
}

impl Message {
    /// The immediate data that came with it. An RDMA write with immediate data arrives as an empty message.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// Registers it as a buffer, to pass on to any connection of the same protection domain. The capacity is at least
    /// that of a [receive buffer](crate::net::Config::receive_buffers).
    ///
    /// A long message is not copied, but registering costs more than copying a short one, as `send` does. If locked
    /// memory has run out, posting the buffer says so.
    pub fn into_buffer(mut self) -> Buffer {
        self.bytes.reserve_exact(self.origin.receive_size.saturating_sub(self.bytes.len()));
        Buffer::from_vec(&self.origin.pd, self.bytes)
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// With no copy.
impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.bytes
    }
}

/// With no copy.
#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    fn from(message: Message) -> Self {
        message.bytes.into()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message(\"{}\")", self.escape_ascii())
    }
}
