//! The private data of a link's handshake.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The last byte is the version.
const MAGIC: [u8; 8] = *b"ucmaxfr\x01";

/// Rejects a client that should ask again shortly.
pub const BUSY: &[u8] = b"busy";
/// Rejects a link whose session has ended, or never was.
pub const NO_SESSION: &[u8] = b"no such session";
/// Rejects a client of another protocol or version.
pub const STRANGER: &[u8] = b"this port speaks ucma-transfer 1";

/// What a client asks with, and a server answers with. The first request of a session has only a domain.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 8],
    pub session: U64,
    /// Chosen by the server. Only who knows it can add a link to the session.
    pub secret: [u8; 16],
    /// Counts the client's dials, so that a delayed request cannot displace a newer link.
    pub attempt: U64,
    /// Names the protection domain of the sender's end of the link. 0 if that has no memory.
    pub domain: U32,
    /// Where the server takes the session's further links.
    pub join_port: U16,
}

impl Greeting {
    pub fn new() -> Self {
        Self { magic: MAGIC, ..Self::new_zeroed() }
    }

    pub fn parse(private_data: &[u8]) -> Option<Self> {
        Self::read_from_prefix(private_data).ok().map(|(greeting, _)| greeting).filter(|it| it.magic == MAGIC)
    }

    /// In one comparison of whole numbers, whose time does not tell where they differ.
    pub fn has_secret_of(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.secret) == u128::from_ne_bytes(other.secret)
    }
}
