//! Received messages.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::spares::Spares;
use crate::net::proto::messages::TRAILER;
use crate::verbs::Buffer;

/// The bytes of one message.
///
/// One that fits a [receive buffer](crate::net::Config::receive_buffers) is, as a rule, still in the buffer that
/// it arrived in. Keep as many as you like: beyond a few, they are on the heap, and lock no memory.
///
/// Dropping it lets its buffer take another message, so no slice outlives this:
///
/// ```compile_fail,E0505
/// fn misuse(message: ucma::net::Message) -> u8 {
///     let bytes = &message[..];
///     drop(message);
///     bytes[0]
/// }
/// ```
pub struct Message {
    body: Body,
    immediate: Option<u32>,
    home: Arc<Spares>,
}

pub enum Body {
    Registered(Buffer),
    Heap(Vec<u8>),
}

impl Message {
    #[inline]
    pub(super) fn new(body: Body, immediate: Option<u32>, home: Arc<Spares>) -> Self {
        Self { body, immediate, home }
    }

    /// The immediate data that came with it. An RDMA write with immediate data arrives as an empty message.
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// Its buffer, to pass on with no copy to any connection of the same protection domain.
    ///
    /// A message on the heap is registered now. If locked memory has run out, posting the buffer says so.
    pub fn into_buffer(mut self) -> Buffer {
        match self.take_body() {
            Body::Registered(mut buffer) => {
                // The caller can look behind the message, where its trailer lies.
                let len = buffer.len();
                let _ = buffer.extend_from_slice(&[0; TRAILER]);
                buffer.truncate(len);
                buffer
            }
            Body::Heap(bytes) => self.home.register_message(bytes),
        }
    }

    #[inline]
    fn take_body(&mut self) -> Body {
        std::mem::replace(&mut self.body, Body::Heap(Vec::new()))
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            Body::Registered(buffer) => buffer,
            Body::Heap(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// A long message is moved, and a short one copied.
impl From<Message> for Vec<u8> {
    fn from(mut message: Message) -> Self {
        match &mut message.body {
            Body::Registered(buffer) => buffer.to_vec(),
            Body::Heap(bytes) => std::mem::take(bytes),
        }
    }
}

/// With no copy. The message keeps its buffer until the last clone is dropped.
#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    fn from(message: Message) -> Self {
        Self::from_owner(message)
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        if let Body::Registered(buffer) = self.take_body() {
            self.home.give(buffer);
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message(\"{}\")", self.escape_ascii())
    }
}
