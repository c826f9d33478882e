//! The bytes that cross the wire.
//!
//! A stream speaks version 1 of rdma-core's rsocket protocol over one reliable connection.
//!
//! Each end owns a receive ring and offers it to the other one half at a time. The sender fills the
//! offered buffers in order with RDMA writes, and follows each write with a 32-bit message that gives
//! its length. When the reader has emptied a half, it offers that half again by writing an entry into
//! the sender's *target list*.
//!
//! # Private data
//!
//! The request and the reply each carry these 40 bytes. Numbers are big-endian, and padding after
//! them is ignored.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 1 | Version: 1 |
//! | 1 | 1 | Flags: 1 if this host is big-endian, 2 if the byte at offset 7 is valid, 128 if it is `ucma` |
//! | 2 | 2 | Credits that the other end starts with |
//! | 4 | 3 | Zero |
//! | 7 | 1 | Entries in this end's mapping table: `n` up to 128, and `(n - 128) * 256` above |
//! | 8 | 16 | This end's target list, as a buffer entry whose length counts entries (ours has 2) |
//! | 24 | 16 | The first buffer on offer, as a buffer entry |
//!
//! # Tables
//!
//! A **buffer entry** is an address (8 bytes), a remote key (4) and a length (4). The first buffer
//! stands for entry 0 of the target list, so offers begin at entry 1 and go round. The list's owner
//! blanks an entry before the write that fills its buffer; a length of zero means no offer.
//!
//! A **mapping entry** is an offset (8 bytes) and then a buffer entry. The mapping table lies directly
//! behind the target list, under the same key. `riomap` writes an entry into the peer's table, after
//! which the peer's `riowrite` goes straight to that buffer with no message. `riounmap` sends nothing.
//!
//! Entries written into a table use the byte order of the table's owner.
//!
//! # Messages
//!
//! The top 3 bits are the type and the other 29 the value. On InfiniBand and RoCE a message is the
//! immediate data of the write that it describes, or of an empty write. iWARP has no immediate data,
//! so there it is a 4-byte send after the write, in the sender's byte order.
//!
//! | Type | Name | Value | Costs a credit |
//! |---|---|---|---|
//! | 0 | Data | Bytes written to the current buffer | Yes |
//! | 4 | Credit | The new limit, in the low 16 bits. Also follows every offer. | No |
//! | 6 | Mapped | Index of the mapping entry written | Yes |
//! | 7 | Control | 0 disconnect, 1 keep-alive (ignored), 2 shutdown | No |
//!
//! Each end counts the messages that cost it a credit, modulo 65536, and stops at the limit.
//! The receiver raises the limit with every offer, and whenever half of the credits are used.
//!
//! *Shutdown* says that the sender will write no more, and *disconnect* that it will not read either.
//! Either one is the end of the stream. A connection that goes down without one is broken: the reader
//! gets the bytes that arrived, and then an error. The keep-alive probe that is actually sent is an
//! empty RDMA write, or on iWARP a read, which the peer's device answers alone.
//!
//! # Where we differ from rdma-core
//!
//! None of these needs the peer's cooperation.
//!
//! - Control messages need a receive but no credit, and a missing receive is fatal on iWARP. So we post
//!   at least 8 more receives than we give credits, and leave up to 8 of the peer's credits unused.
//! - Credits return when a message arrives, not when it is read, and mapped messages return theirs too.
//!   rdma-core never returns those, so it can take only so many mappings in one connection's life.
//! - The second half of the ring is first offered when data has arrived.
//! - Flag 128 promises a disconnect message even at exit, and on iWARP lets the first byte of the target list be read.
//! - On iWARP, a peer without that flag gets offers and credits only once it has run out. It closes while its TCP
//!   may still hold bytes, and a message that then reaches it would destroy them.
//! - Where mappings overlap, the newest wins.
//!
//! # What a peer must obey
//!
//! Breaking a rule ends the connection with `ErrorKind::Protocol`. Bytes that arrived before stay readable.
//!
//! | Subject | Rule |
//! |---|---|
//! | Private data | At least 40 bytes, version 1, at least one credit, a first buffer that is not empty, and a target list of 2 to 65535 entries |
//! | Ranges | No buffer, table or mapping wraps around the 64-bit addresses or offsets |
//! | Messages | Only the types and control values above; on iWARP exactly 4 bytes |
//! | Data | Not empty, within what is left of the current buffer, and not after a shutdown |
//! | Its credits | No data or mapped message beyond the limit |
//! | Our credits | The limit never moves back, and never leaves us more than we started with; its value is below 2^17 |
//! | Mapped | The index lies within our table |
//!
//! The peer can write to the receive ring and the tables at any time. So an entry is copied out when
//! its message arrives, and only the checked copy is used. No position in local memory comes from a
//! table. A peer that scribbles on the ring changes only the bytes that it is sending. Everything
//! after a disconnect message is ignored.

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
    /// It delivers what it wrote and says goodbye, even as its process exits. On iWARP its target list may be read.
    pub(super) is_ucma: bool,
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

    /// A byte that a probe may read. Only a `ucma` end has one.
    pub fn readable_byte(&self) -> Option<Remote> {
        self.is_ucma.then_some(self.targets.start)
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
            is_ucma: raw.flags & FLAG_UCMA != 0,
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
        let order = if self.order == ByteOrder::Big { FLAG_BIG_ENDIAN } else { 0 };
        let maker = if self.is_ucma { FLAG_UCMA } else { 0 };
        transmute!(RawHello {
            version: VERSION,
            flags: FLAG_IOMAP | order | maker,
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

    #[inline]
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

    #[inline]
    pub fn decode(word: u32) -> Result<Self> {
        if word >> Self::VALUE_BITS == 0 { Ok(Self::Data(word)) } else { Self::decode_control(word) }
    }

    #[inline(never)]
    fn decode_control(word: u32) -> Result<Self> {
        Ok(match (word >> Self::VALUE_BITS, word & ((1 << Self::VALUE_BITS) - 1)) {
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
