//! The bytes that cross the wire.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::io::Remote;
use super::violation;
use crate::{Address, Result};

const VERSION: u8 = 1;
const FLAG_BIG_ENDIAN: u8 = 1;
const FLAG_IOMAP: u8 = 2;
/// Ours. rdma-core ignores the flags that it does not know.
const FLAG_UCMA: u8 = 0x80;

/// Entries in our target list, and so the buffers that a peer can have on offer.
pub(super) const TARGETS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };

    /// Turns a number's big-endian bytes into this order, or back.
    pub fn arrange<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == Self::Little {
            bytes.reverse();
        }
        bytes
    }
}

/// A range of registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Buffer {
    pub start: Remote,
    pub len: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawBuffer {
    address: [u8; 8],
    key: [u8; 4],
    len: [u8; 4],
}

impl Buffer {
    pub const SIZE: usize = size_of::<RawBuffer>();

    pub fn encode(self, order: ByteOrder) -> [u8; Self::SIZE] {
        transmute!(RawBuffer {
            address: order.arrange(self.start.address.to_be_bytes()),
            key: order.arrange(self.start.key.to_be_bytes()),
            len: order.arrange(self.len.to_be_bytes()),
        })
    }

    pub fn decode(bytes: [u8; Self::SIZE], order: ByteOrder) -> Result<Self> {
        let raw: RawBuffer = transmute!(bytes);
        let address = u64::from_be_bytes(order.arrange(raw.address));
        let key = u32::from_be_bytes(order.arrange(raw.key));
        let len = u32::from_be_bytes(order.arrange(raw.len));
        check_range("a buffer", address, len.into())?;
        Ok(Self { start: Remote { address, key }, len })
    }
}

fn check_range(what: &str, start: u64, len: u64) -> Result<()> {
    match start.checked_add(len) {
        Some(_) => Ok(()),
        None => Err(violation(format_args!("named {what} of {len} bytes at {start:#x}, which wraps around"))),
    }
}

/// A buffer that the other end may write to directly, and the offset by which it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub offset: u64,
    pub buffer: Buffer,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawMapping {
    offset: [u8; 8],
    buffer: [u8; Buffer::SIZE],
}

impl Mapping {
    pub const SIZE: usize = size_of::<RawMapping>();

    pub fn encode(self, order: ByteOrder) -> [u8; Self::SIZE] {
        let offset = order.arrange(self.offset.to_be_bytes());
        transmute!(RawMapping { offset, buffer: self.buffer.encode(order) })
    }

    pub fn decode(bytes: [u8; Self::SIZE], order: ByteOrder) -> Result<Self> {
        let raw: RawMapping = transmute!(bytes);
        let offset = u64::from_be_bytes(order.arrange(raw.offset));
        let buffer = Buffer::decode(raw.buffer, order)?;
        check_range("a mapping", offset, buffer.len.into())?;
        Ok(Self { offset, buffer })
    }
}

/// The size of a mapping table in one byte: exact up to 128, and in steps of 256 above that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TableSize(u8);

impl TableSize {
    pub fn at_most(entries: u32) -> Self {
        Self(if entries <= 128 { entries as u8 } else { 128 + (entries / 256).min(127) as u8 })
    }

    pub fn entries(self) -> usize {
        if self.0 <= 128 { self.0.into() } else { usize::from(self.0 - 128) * 256 }
    }
}

/// What each end says about itself in the connection's private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(super) order: ByteOrder,
    pub(super) credits: u16,
    pub(super) mappings: TableSize,
    /// The target list. Its length counts entries, and the mapping table follows it.
    pub(super) targets: Buffer,
    pub(super) first_buffer: Buffer,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    version: u8,
    flags: u8,
    credits: [u8; 2],
    reserved: [u8; 3],
    mappings: u8,
    targets: [u8; Buffer::SIZE],
    first_buffer: [u8; Buffer::SIZE],
}

/// With IP addresses the kernel puts a header of this size before a request's private data, and hides it.
/// With `AF_IB` it adds none, but still overwrites the first byte and reads the second, so rsockets leave room.
const AF_IB_HEADER: usize = 36;

fn header_len(peer: Address) -> usize {
    if peer.as_infiniband().is_some() { AF_IB_HEADER } else { 0 }
}

impl Hello {
    pub const SIZE: usize = size_of::<RawHello>();

    /// The private data of a request to `peer` that carries `hello`.
    pub fn request_to(peer: Address, hello: &[u8]) -> Vec<u8> {
        [&[0; AF_IB_HEADER][..header_len(peer)], hello].concat()
    }

    /// The part of a request from `peer` that [`Self::parse`] takes.
    pub fn in_request_from(peer: Address, private_data: &[u8]) -> &[u8] {
        private_data.get(header_len(peer)..).unwrap_or_default()
    }

    /// Marks a hello as that of an end which says goodbye even as its process exits, and whose target list may
    /// be read on iWARP.
    pub fn mark(hello: &mut [u8; Self::SIZE]) {
        hello[1] |= FLAG_UCMA;
    }

    pub fn is_marked(private_data: &[u8]) -> bool {
        private_data.get(1).is_some_and(|flags| flags & FLAG_UCMA != 0)
    }

    pub fn targets(&self) -> Remote {
        self.targets.start
    }

    /// Checks a peer's hello, which may be padded.
    pub fn parse(private_data: &[u8]) -> Result<Self> {
        let Ok((raw, _padding)) = RawHello::read_from_prefix(private_data) else {
            let len = private_data.len();
            return Err(violation(format_args!("is no rsocket: its private data has only {len} bytes")));
        };
        if raw.version != VERSION {
            return Err(violation(format_args!("is no rsocket of version 1: it says {}", raw.version)));
        }
        let hello = Self {
            order: if raw.flags & FLAG_BIG_ENDIAN == 0 { ByteOrder::Little } else { ByteOrder::Big },
            credits: u16::from_be_bytes(raw.credits),
            mappings: TableSize(if raw.flags & FLAG_IOMAP == 0 { 0 } else { raw.mappings }),
            targets: Buffer::decode(raw.targets, ByteOrder::Big)?,
            first_buffer: Buffer::decode(raw.first_buffer, ByteOrder::Big)?,
        };
        if hello.credits == 0 || hello.first_buffer.len == 0 {
            return Err(violation(format_args!("began without credits or without a buffer")));
        }
        let entries = hello.targets.len;
        if !(TARGETS as u32..=u16::MAX.into()).contains(&entries) {
            return Err(violation(format_args!("has a target list of {entries} entries")));
        }
        let tables = mapping_offset(entries as usize, hello.mappings.entries());
        check_range("tables", hello.targets.start.address, tables as u64)?;
        Ok(hello)
    }

    pub(super) fn encode(&self) -> [u8; Self::SIZE] {
        transmute!(RawHello {
            version: VERSION,
            flags: FLAG_IOMAP | if self.order == ByteOrder::Big { FLAG_BIG_ENDIAN } else { 0 },
            credits: self.credits.to_be_bytes(),
            reserved: [0; 3],
            mappings: self.mappings.0,
            targets: self.targets.encode(ByteOrder::Big),
            first_buffer: self.first_buffer.encode(ByteOrder::Big),
        })
    }
}

/// Where mapping `index` lies, counted from the start of a target list of `targets` entries.
pub(super) fn mapping_offset(targets: usize, index: usize) -> usize {
    targets * Buffer::SIZE + index * Mapping::SIZE
}

/// Three bits of type and 29 of value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    /// So many bytes were written to the current buffer.
    Data(u32),
    /// The count of `Data` and `Mapped` messages may reach this. A buffer may have been offered, too.
    Credit(u16),
    /// This entry of the mapping table was written.
    Mapped(u32),
    Disconnect,
    KeepAlive,
    Shutdown,
}

impl Word {
    const VALUE_BITS: u32 = 29;

    pub fn encode(self) -> u32 {
        let (kind, value) = match self {
            Self::Data(len) => (0, len),
            Self::Credit(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index),
            Self::Disconnect => (7, 0),
            Self::KeepAlive => (7, 1),
            Self::Shutdown => (7, 2),
        };
        kind << Self::VALUE_BITS | value
    }

    pub fn decode(word: u32) -> Result<Self> {
        Ok(match (word >> Self::VALUE_BITS, word & ((1 << Self::VALUE_BITS) - 1)) {
            (0, len) => Self::Data(len),
            // rdma-core adds two 16-bit numbers and sends the carry along.
            (4, limit @ ..0x2_0000) => Self::Credit(limit as u16),
            (6, index) => Self::Mapped(index),
            (7, 0) => Self::Disconnect,
            (7, 1) => Self::KeepAlive,
            (7, 2) => Self::Shutdown,
            _ => return Err(violation(format_args!("sent the unknown message {word:#010x}"))),
        })
    }
}
