//! The trailer that ends each send.

use std::fmt;
use std::ops::Deref;

use crate::{Error, ErrorKind, Result};

/// The bytes of a trailer with no fields.
pub const TRAILER: usize = 4;
pub const FIELD: usize = size_of::<u32>();
pub const LONGEST_TRAILER: usize = TRAILER + 2 * FIELD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message.
    Whole,
    /// The start of a message of `total` bytes.
    First {
        total: u32,
    },
    More,
    /// The next send has no trailer. It is a message if it has `len` bytes, and else void.
    RawFollows {
        len: u32,
    },
    /// No more messages will come.
    Shutdown,
    /// It only carries credits, and says which receives are large.
    Credit {
        large_start: u32,
        large_end: u32,
    },
    /// Nothing more will come, and nothing more is read. So many receives had completed, wrapping.
    Close {
        received: u32,
    },
    /// The next bytes of the sender's queue of short messages. So many more were `queued`. From version 2 on.
    Packed {
        queued: u32,
    },
}

/// What every frame tells its reader about sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub credits: u16,
    /// Whether it may queue messages beyond its credits, since they are sure to be taken.
    pub may_queue: bool,
}

/// An encoded frame.
#[derive(Clone, Copy, Debug)]
pub struct Trailer {
    bytes: [u8; LONGEST_TRAILER],
    start: usize,
}

impl Deref for Trailer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl Frame {
    #[inline]
    pub fn encode(self, Grant { credits, may_queue }: Grant) -> Trailer {
        let (kind, fields, field_count) = match self {
            Self::Whole => (1, [0, 0], 0),
            Self::First { total } => (2, [0, total], 1),
            Self::More => (3, [0, 0], 0),
            Self::RawFollows { len } => (4, [0, len], 1),
            Self::Shutdown => (5, [0, 0], 0),
            Self::Credit { large_start, large_end } => (6, [large_start, large_end], 2),
            Self::Close { received } => (7, [0, received], 1),
            Self::Packed { queued } => (8, [0, queued], 1),
        };
        let mut bytes = [0; LONGEST_TRAILER];
        bytes[..4].copy_from_slice(&fields[0].to_be_bytes());
        bytes[4..8].copy_from_slice(&fields[1].to_be_bytes());
        bytes[8..10].copy_from_slice(&credits.to_be_bytes());
        (bytes[10], bytes[11]) = (may_queue.into(), kind);
        Trailer { bytes, start: 8 - 4 * field_count }
    }

    /// The frame, its grant, and the length of the payload in front of it.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Result<(Self, Grant, usize)> {
        let too_short = || violation(format_args!("sent a frame of only {} bytes", bytes.len()));
        let (mut payload, &[high, low, flags, kind]) = bytes.split_last_chunk().ok_or_else(too_short)?;
        let mut field = || {
            let (rest, &field) = payload.split_last_chunk().ok_or_else(too_short)?;
            payload = rest;
            Ok::<_, Error>(u32::from_be_bytes(field))
        };
        let frame = match kind {
            1 => Self::Whole,
            2 => Self::First { total: field()? },
            3 => Self::More,
            4 => Self::RawFollows { len: field()? },
            5 => Self::Shutdown,
            6 => Self::Credit { large_end: field()?, large_start: field()? },
            7 => Self::Close { received: field()? },
            8 => Self::Packed { queued: field()? },
            _ => return Err(violation(format_args!("sent a frame of the unknown kind {kind}"))),
        };
        Ok((
            frame,
            Grant { credits: u16::from_be_bytes([high, low]), may_queue: flags & 1 != 0 },
            payload.len(),
        ))
    }
}

/// The error for a peer that broke a rule. `what` completes the words "the peer ...".
#[cold]
pub fn violation(what: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::Protocol, "follow the message protocol", format!("the peer {what}"))
        .with_errno(libc::EPROTO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_have_the_documented_bytes() {
        let frames: [(Frame, &[u8]); 8] = [
            (Frame::Whole, &[1, 2, 0, 1]),
            (Frame::First { total: 0x0A0B }, &[0, 0, 10, 11, 1, 2, 0, 2]),
            (Frame::More, &[1, 2, 0, 3]),
            (Frame::RawFollows { len: 5 }, &[0, 0, 0, 5, 1, 2, 0, 4]),
            (Frame::Shutdown, &[1, 2, 0, 5]),
            (Frame::Credit { large_start: 8, large_end: 9 }, &[0, 0, 0, 8, 0, 0, 0, 9, 1, 2, 0, 6]),
            (Frame::Close { received: 3 }, &[0, 0, 0, 3, 1, 2, 0, 7]),
            (Frame::Packed { queued: 6 }, &[0, 0, 0, 6, 1, 2, 0, 8]),
        ];
        let grant = Grant { credits: 0x0102, may_queue: false };
        assert_eq!(*Frame::Whole.encode(Grant { may_queue: true, ..grant }), [1, 2, 1, 1]);
        for (frame, bytes) in frames {
            assert_eq!(&*frame.encode(grant), bytes);
            assert_eq!(Frame::decode(&[b"abc", bytes].concat()).unwrap(), (frame, grant, 3));
            assert!(Frame::decode(&bytes[1..]).is_err());
        }
    }
}
