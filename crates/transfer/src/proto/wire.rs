//! Frames, and the messages in them.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The longest frame. It is one packet at the usual RoCE path MTU.
pub const FRAME_LEN: usize = 1024;

/// The longest tag.
pub const MAX_TAG_LEN: usize = 255;

/// What the peer did wrong. It completes the words "the peer ...".
pub type Violation = &'static str;

/// Which way a transfer's bytes go, as seen from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

impl Direction {
    /// Completes the words "cannot ...".
    pub(crate) fn operation(self) -> &'static str {
        if self == Self::Send { "send the blocks" } else { "receive the blocks" }
    }
}

/// An end's last word on a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// From the sink: all has landed. From the source, in answer: and I stood by it until now.
    Done,
    Cancelled,
    TimedOut,
    Refused,
    Mismatched,
    Closed,
    Failed,
}

impl Verdict {
    fn from_code(code: u8) -> Self {
        use Verdict::*;
        [Done, Cancelled, TimedOut, Refused, Mismatched, Closed]
            .get(usize::from(code))
            .copied()
            .unwrap_or(Failed)
    }
}

/// The start of every frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// The receives that were posted anew on this link.
    pub credits: u8,
    /// Not 0 once the receiver of this frame may post reads on this link.
    pub may_read: u8,
    /// The body's place in the session's sequence.
    pub number: U64,
    /// How many bodies have arrived in sequence.
    pub ack: U64,
    /// What the sender of this frame has read on this link.
    pub bytes_read: U64,
}

/// The start of every message.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Head {
    kind: u8,
    code: u8,
    list_len: U16,
    id: U64,
    value: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PortEntry {
    /// IPv4 is mapped into IPv6.
    pub ip: [u8; 16],
    pub prefix_len: u8,
    pub number: u8,
    pub is_iwarp: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ExtentEntry {
    pub memory: U16,
    pub address: U64,
    pub len: U64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message<'a> {
    /// The server's addresses.
    Ports(&'a [PortEntry]),
    /// `is_offer` if the bytes come from the end that says this.
    Request {
        id: u64,
        is_offer: bool,
        len: u64,
        tag: &'a [u8],
    },
    /// The keys of the source's next memories, on one of its devices.
    Keys {
        id: u64,
        domain: u32,
        keys: &'a [U32],
    },
    /// The source's next extents. The first of these also accepts a request.
    Extents {
        id: u64,
        extents: &'a [ExtentEntry],
    },
    /// From the sink. The first of these also accepts an offer.
    Progress {
        id: u64,
        moved: u64,
    },
    End {
        id: u64,
        verdict: Verdict,
    },
    Close,
}

impl<'a> Message<'a> {
    /// Takes the first message out of `body`.
    pub fn parse(body: &mut &'a [u8]) -> Result<Self, Violation> {
        const CUT: Violation = "sent a message that is cut short";
        fn list<T: FromBytes + Immutable>(bytes: &[u8]) -> Result<&[T], Violation> {
            <[T]>::ref_from_bytes(bytes).map_err(|_| CUT)
        }

        let (head, rest) = Head::ref_from_prefix(body).map_err(|_| CUT)?;
        let (bytes, rest) = rest.split_at_checked(head.list_len.get().into()).ok_or(CUT)?;
        *body = rest;
        let (id, value) = (head.id.get(), head.value.get());
        Ok(match head.kind {
            1 => Self::Ports(list(bytes)?),
            2 if bytes.len() > MAX_TAG_LEN => return Err("sent a tag that is too long"),
            2 => Self::Request { id, is_offer: head.code != 0, len: value, tag: bytes },
            3 => Self::Keys { id, domain: value as u32, keys: list(bytes)? },
            4 => Self::Extents { id, extents: list(bytes)? },
            5 => Self::Progress { id, moved: value },
            6 => Self::End { id, verdict: Verdict::from_code(head.code) },
            7 => Self::Close,
            _ => return Err("sent a message of an unknown kind"),
        })
    }
}

/// The messages of one frame.
#[derive(Debug, Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    /// How many entries a further message can have, if it fits at all.
    pub fn room_for<T>(&self) -> Option<usize> {
        let room = (FRAME_LEN - size_of::<Header>()).checked_sub(self.0.len() + size_of::<Head>())?;
        Some(room / size_of::<T>())
    }

    /// The caller has made sure of the room.
    pub fn push(&mut self, message: Message<'_>) {
        let (kind, code, id, value, list) = match message {
            Message::Ports(ports) => (1, 0, 0, 0, ports.as_bytes()),
            Message::Request { id, is_offer, len, tag } => (2, is_offer.into(), id, len, tag),
            Message::Keys { id, domain, keys } => (3, 0, id, domain.into(), keys.as_bytes()),
            Message::Extents { id, extents } => (4, 0, id, 0, extents.as_bytes()),
            Message::Progress { id, moved } => (5, 0, id, moved, &[][..]),
            Message::End { id, verdict } => (6, verdict as u8, id, 0, &[][..]),
            Message::Close => (7, 0, 0, 0, &[][..]),
        };
        debug_assert!(self.room_for::<u8>() >= Some(list.len()));
        let head =
            Head { kind, code, list_len: (list.len() as u16).into(), id: id.into(), value: value.into() };
        self.0.extend_from_slice(head.as_bytes());
        self.0.extend_from_slice(list);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_has_the_documented_bytes_and_no_prefix_of_it_parses() {
        let message = Message::Request { id: 0x0102, is_offer: true, len: 0x030405, tag: b"kv" };
        let mut body = Body::default();
        body.push(message);
        assert_eq!(body.0, b"\x02\x01\0\x02\0\0\0\0\0\0\x01\x02\0\0\0\0\0\x03\x04\x05kv");
        assert_eq!(Message::parse(&mut &body.0[..]), Ok(message));
        assert!((0..body.0.len()).all(|len| Message::parse(&mut &body.0[..len]).is_err()));
        assert_eq!([size_of::<Header>(), size_of::<PortEntry>(), size_of::<ExtentEntry>()], [26, 19, 18]);
    }
}
