//! Data in which every byte shows where it belongs.

use std::ops::Range;

use crate::Rng;

/// That range of the endless run of bytes in which each 8-byte word holds its own offset, plus `salt`.
pub fn offsets(salt: u64, range: Range<usize>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(range.len() + 16);
    for offset in (range.start / 8 * 8..range.end).step_by(8) {
        bytes.extend_from_slice(&(offset as u64).wrapping_add(salt << 40).to_le_bytes());
    }
    bytes.drain(..bytes.len().min(range.start % 8));
    bytes.truncate(range.len());
    bytes
}

/// Fails unless `bytes` are the [`offsets`] from `start` on, and says where they differ.
#[track_caller]
pub fn assert_offsets(salt: u64, start: usize, bytes: &[u8]) {
    let expected = offsets(salt, start..start + bytes.len());
    if bytes != expected {
        let wrong: Vec<_> = (0..bytes.len()).filter(|&index| bytes[index] != expected[index]).collect();
        panic!("{} of {} bytes are wrong, from offset {} on", wrong.len(), bytes.len(), start + wrong[0]);
    }
}

/// Cuts `0..total` into pieces of 1 to `longest` bytes. Each order of magnitude is as likely as the next.
pub fn mixed_pieces(rng: &mut Rng, total: usize, longest: usize) -> Vec<Range<usize>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while start < total {
        let most = longest >> rng.u32(..=longest.ilog2());
        let end = total.min(start + rng.usize(1..=most));
        pieces.push(start..end);
        start = end;
    }
    pieces
}
