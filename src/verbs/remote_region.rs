//! Memory of a peer.

use std::ops::RangeBounds;

use super::bounds::within;
use crate::{Error, ErrorKind, Result};

/// Where a peer's memory is, and the key to it. The peer's device checks every access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "rkey")]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: u32,
}

impl RemoteRegion {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 20;

    /// `len` bytes at `address` in the peer, under its remote key.
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The remote key.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// A range of it.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within("slice the remote region", range, self.len.try_into().unwrap_or(usize::MAX))?;
        // The numbers may be a peer's. An address that wraps is refused by that peer's device.
        Ok(Self::new(self.address.wrapping_add(range.start as u64), range.len() as u64, self.key))
    }

    /// The address, the length and the key, in that order and big-endian, to send to a peer.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Bytes after it, such as the padding of private
    /// data, are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let decode = || {
            let (address, rest) = bytes.split_first_chunk()?;
            let (len, rest) = rest.split_first_chunk()?;
            let key = rest.first_chunk()?;
            Some(Self::new(u64::from_be_bytes(*address), u64::from_be_bytes(*len), u32::from_be_bytes(*key)))
        };
        decode().ok_or_else(|| {
            let cause = format!("it takes {} bytes, and there are {}", Self::ENCODED_LEN, bytes.len());
            Error::new(ErrorKind::InvalidInput, "decode a remote region", cause)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_big_endian_and_tolerates_padding() {
        let region = RemoteRegion::new(0x0102, 0x0304, 0x0506);
        let bytes = region.to_bytes();
        assert_eq!(bytes, [0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0, 0, 3, 4, 0, 0, 5, 6]);
        assert_eq!(RemoteRegion::from_bytes(&[&bytes[..], &[0; 36]].concat()).unwrap(), region);
        assert_eq!(RemoteRegion::from_bytes(&bytes[..19]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    #[test]
    fn slices_stay_within_bounds() {
        let region = RemoteRegion::new(1000, 10, 7);
        assert_eq!(region.slice(2..=4).unwrap(), RemoteRegion::new(1002, 3, 7));
        assert!(region.slice(10..).unwrap().is_empty());
        assert!(region.slice(11..).is_err());
        assert!(region.slice(..11).is_err());
        assert!(region.slice(..=usize::MAX).is_err());
        assert_eq!(RemoteRegion::new(u64::MAX, 10, 7).slice(1..).unwrap().address(), 0);
    }
}
