//! The sizes of a connection's queues and regions.

use super::io::{Io, Region, Transport};
use super::wire::{Buffer, ByteOrder, Hello, TARGETS, TableSize, mapping_offset};
use crate::{Error, ErrorKind, Result};

const MIN_BUFFER: u32 = 4096;
const MAX_BUFFER: u32 = 1 << 30;
const MIN_QUEUE: u32 = 16;
const MAX_QUEUE: u32 = 0xFFFE;
const MAX_REPOST_BATCH: u32 = 32;
pub(super) const MESSAGE_SIZE: usize = 4;

/// Messages that need a receive but no credit, and can pile up while an end does not poll: four
/// offers, two grants, a shutdown and a disconnect. A missing receive stalls RoCE and kills iWARP.
const UNCREDITED: u16 = 8;

/// How many of a window's credits a `ucma` sender leaves unused. rdma-core posts only as many receives as it gives
/// credits, so some have to be left for control messages.
pub(super) fn reserved_credits(window: u16) -> u16 {
    UNCREDITED.min(window / 4)
}

/// The sizes that a user asks for. A plan brings them into range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Bytes in flight. `SO_SNDBUF` sets twice its argument.
    pub send_buffer: u32,
    /// Bytes that can wait to be read. `SO_RCVBUF` sets twice its argument.
    pub receive_buffer: u32,
    /// Work requests in flight: `RDMA_SQSIZE`.
    pub send_queue: u32,
    /// The credits that the peer gets: `RDMA_RQSIZE`.
    pub receive_queue: u32,
    /// The longest write to post inline: `RDMA_INLINE`.
    pub inline: u32,
    /// How many buffers the *peer* may map: `RDMA_IOMAPSIZE`.
    pub mappings: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            send_buffer: 128 << 10,
            receive_buffer: 128 << 10,
            send_queue: 384,
            receive_queue: 384,
            inline: 64,
            mappings: 0,
        }
    }
}

impl Settings {
    /// The nearest settings that the protocol can express.
    pub fn normalized(self) -> Self {
        Self {
            send_buffer: self.send_buffer.clamp(MIN_BUFFER, MAX_BUFFER),
            receive_buffer: self.receive_buffer.clamp(MIN_BUFFER, MAX_BUFFER) & !1,
            send_queue: self.send_queue.clamp(MIN_QUEUE, MAX_QUEUE),
            receive_queue: self.receive_queue.clamp(MIN_QUEUE, MAX_QUEUE),
            inline: self.inline.min(MAX_QUEUE),
            mappings: TableSize::at_most(self.mappings).entries() as u32,
        }
    }
}

/// Settings fitted to a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(super) settings: Settings,
    pub(super) transport: Transport,
    /// Always native, except where a test plays a foreign host.
    pub(super) order: ByteOrder,
}

impl Plan {
    /// `max_depth` is the most work requests that the device allows in one queue.
    pub fn new(settings: Settings, transport: Transport, max_depth: u32) -> Result<Self> {
        let max_credits = max_depth.saturating_sub(u32::from(UNCREDITED) + MAX_REPOST_BATCH);
        if max_credits < MIN_QUEUE {
            return Err(unsupported(format!("the device's queues hold only {max_depth} work requests")));
        }
        let mut settings = settings.normalized();
        settings.send_queue = settings.send_queue.min(max_depth);
        settings.receive_queue = settings.receive_queue.min(max_credits);
        if transport == Transport::Send {
            settings.inline = settings.inline.max(MESSAGE_SIZE as u32);
        }
        Ok(Self { settings, transport, order: ByteOrder::NATIVE })
    }

    /// The sizes in effect, for `rgetsockopt`.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    #[inline]
    pub fn send_depth(&self) -> u32 {
        self.settings.send_queue
    }

    /// More than the credits, so that no message ever finds the queue empty.
    pub fn receive_depth(&self) -> u32 {
        self.settings.receive_queue + u32::from(UNCREDITED) + self.repost_batch()
    }

    #[inline]
    pub fn inline(&self) -> u32 {
        self.settings.inline
    }

    /// Adopts the inline size that the device granted.
    pub fn set_inline(&mut self, granted: u32) {
        self.settings.inline = granted;
    }

    /// The bytes for each receive.
    pub fn receive_len(&self) -> usize {
        if self.transport == Transport::Send { MESSAGE_SIZE } else { 0 }
    }

    pub fn region_len(&self, region: Region) -> usize {
        match region {
            Region::Receive => self.settings.receive_buffer as usize,
            Region::Targets => mapping_offset(TARGETS, self.settings.mappings as usize),
        }
    }

    /// Fills the receive queue, and returns our private data. Call it once, before the handshake.
    pub fn prepare(&self, io: &mut impl Io) -> Result<[u8; Hello::SIZE]> {
        io.post_receives(self.receive_depth())?;
        let hello = Hello {
            order: self.order,
            is_ucma: true,
            credits: self.credits(),
            mappings: TableSize::at_most(self.settings.mappings),
            targets: Buffer { start: io.remote(Region::Targets), len: TARGETS as u32 },
            first_buffer: self.half(io, 0),
        };
        Ok(hello.encode())
    }

    #[inline]
    pub(super) fn credits(&self) -> u16 {
        self.settings.receive_queue as u16
    }

    #[inline]
    pub(super) fn repost_batch(&self) -> u32 {
        (self.settings.receive_queue / 4).min(MAX_REPOST_BATCH)
    }

    #[inline]
    pub(super) fn half_len(&self) -> u32 {
        self.settings.receive_buffer / 2
    }

    /// Half 0 or 1 of the receive ring. The peer gets them in turn.
    pub(super) fn half(&self, io: &impl Io, half: usize) -> Buffer {
        let len = self.half_len();
        Buffer { start: io.remote(Region::Receive).add(half * len as usize), len }
    }
}

fn unsupported(cause: String) -> Error {
    Error::new(ErrorKind::Unsupported, "set up a stream", cause).with_errno(libc::EOPNOTSUPP)
}
