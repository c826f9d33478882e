//! How two ends recognise each other: by an offer and an answer behind the caller's private data.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::cm::Transport;

/// The newest version. An answer names the lower of the offer's and its own.
pub const VERSION: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    /// They differ, so that a server that repeats its client's bytes has not answered.
    fn magic(self) -> [u8; 5] {
        if self == Self::Client { *b"ucma?" } else { *b"ucma!" }
    }
}

/// How the transport carries private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// InfiniBand and RoCE fill it up with zeros.
    Zeros,
    /// iWARP delivers the exact length.
    None,
}

impl Padding {
    pub fn of(transport: Transport) -> Self {
        if transport == Transport::Iwarp { Self::None } else { Self::Zeros }
    }

    fn room(self, sender: Role) -> usize {
        match (self, sender) {
            (Self::Zeros, Role::Client) => 56,
            (Self::Zeros, Role::Server) => 196,
            (Self::None, _) => 251,
        }
    }

    /// The most private data that leaves room for the terms, whatever its bytes are.
    pub fn most_private_data(self, sender: Role) -> usize {
        self.room(sender) - self.terms_len()
    }

    fn terms_len(self) -> usize {
        size_of::<RawTerms>() + if self == Self::None { size_of::<RawProbeTarget>() } else { 0 }
    }
}

/// What an end says of its receiving side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The longest message that it takes.
    pub max_message: u32,
    /// The bytes in each of its receive buffers.
    pub buffer_size: u32,
    /// The credits that the other end starts with.
    pub window: u16,
    pub version: u8,
    /// On iWARP, the address and key of a byte that probes may read.
    pub probe_target: Option<(u64, u32)>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawTerms {
    max_message: U32,
    buffer_size: U32,
    window: U16,
    version: u8,
    magic: [u8; 5],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawProbeTarget {
    address: U64,
    key: U32,
}

impl Terms {
    /// The caller's private data with these terms behind it, if there is room.
    pub fn append(&self, private_data: &[u8], sender: Role, padding: Padding) -> Option<Vec<u8>> {
        let start = padding.most_private_data(sender);
        let mut bytes = private_data.to_vec();
        if padding == Padding::Zeros {
            // Zeros at its end are no different from padding.
            let is_free =
                |rest: &[u8]| rest.len() <= size_of::<RawTerms>() && rest.iter().all(|&byte| byte == 0);
            private_data.get(start..).is_none_or(is_free).then_some(())?;
            bytes.resize(start, 0);
        } else {
            (private_data.len() <= start).then_some(())?;
            let (address, key) = self.probe_target.unwrap_or_default();
            bytes.extend_from_slice(RawProbeTarget { address: address.into(), key: key.into() }.as_bytes());
        }
        let raw = RawTerms {
            max_message: self.max_message.into(),
            buffer_size: self.buffer_size.into(),
            window: self.window.into(),
            version: self.version,
            magic: sender.magic(),
        };
        bytes.extend_from_slice(raw.as_bytes());
        Some(bytes)
    }

    /// Takes the terms out of a peer's private data, which is then as if there had been none.
    pub fn extract(private_data: &mut Vec<u8>, sender: Role, padding: Padding) -> Option<Self> {
        let end = if padding == Padding::Zeros { padding.room(sender) } else { private_data.len() };
        let start = end.checked_sub(padding.terms_len())?;
        let (target, raw) = RawTerms::ref_from_suffix(private_data.get(start..end)?).ok()?;
        let is_known = raw.version > 0 && (sender == Role::Client || raw.version <= VERSION);
        if raw.magic != sender.magic() || !is_known {
            return None;
        }
        let target = RawProbeTarget::ref_from_bytes(target).ok().filter(|target| target.address != 0);
        let terms = Self {
            max_message: raw.max_message.get(),
            buffer_size: raw.buffer_size.get(),
            window: raw.window.get(),
            version: raw.version.min(VERSION),
            probe_target: target.map(|target| (target.address.get(), target.key.get())),
        };
        match padding {
            Padding::Zeros => private_data[start..end].fill(0),
            Padding::None => private_data.truncate(start),
        }
        Some(terms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERMS: Terms =
        Terms { max_message: 1 << 30, buffer_size: 4100, window: 14, version: VERSION, probe_target: None };

    #[test]
    fn the_offer_has_the_documented_bytes() {
        let bytes = TERMS.append(b"v2", Role::Client, Padding::Zeros).unwrap();
        assert_eq!(bytes, [&b"v2"[..], &[0; 38], &[64, 0, 0, 0, 0, 0, 16, 4, 0, 14, 2], b"ucma?"].concat());
    }

    #[test]
    fn the_callers_bytes_come_out_as_they_went_in_or_there_is_no_offer() {
        let on_iwarp = Terms { probe_target: Some((7, 9)), ..TERMS };
        for (sender, padding, terms, most) in [
            (Role::Client, Padding::Zeros, TERMS, 40),
            (Role::Server, Padding::Zeros, TERMS, 180),
            (Role::Client, Padding::None, on_iwarp, 223),
            (Role::Server, Padding::None, on_iwarp, 223),
        ] {
            for len in 0..=255 {
                let mut expected = vec![0xAA; len];
                let bytes = terms.append(&expected, sender, padding);
                assert_eq!(bytes.is_some(), len <= most);
                assert_eq!(Terms::extract(&mut expected, sender, padding), None);
                let Some(mut bytes) = bytes else { continue };
                let other = if sender == Role::Client { Role::Server } else { Role::Client };
                assert_eq!(Terms::extract(&mut bytes, other, padding), None);
                assert_eq!(Terms::extract(&mut bytes, sender, padding), Some(terms));
                if padding == Padding::Zeros {
                    expected.resize(padding.room(sender), 0);
                }
                assert_eq!(bytes, expected);
            }
        }
    }

    #[test]
    fn padding_that_is_passed_on_leaves_room() {
        let padded = [&b"token"[..], &[0; 51]].concat();
        assert!(TERMS.append(&padded, Role::Client, Padding::Zeros).is_some());
        assert!(TERMS.append(&[0; 57], Role::Client, Padding::Zeros).is_none());
    }
}
