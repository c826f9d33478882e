//! Data that shows when it has been lost, moved or left over from an earlier round.

use crate::failure::{Exit, Failure, Result};

/// Letters and a closing zero byte, since rping echoes a C string.
pub fn generate(round: u64, len: usize) -> Vec<u8> {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let letter = |at: u64| {
        let scattered = at.wrapping_mul(GOLDEN_RATIO).rotate_left(32).wrapping_mul(GOLDEN_RATIO) >> 32;
        b'a' + ((scattered + round % 26) % 26) as u8
    };
    (1..len as u64).map(letter).chain([0]).collect()
}

pub fn check(expected: &[u8], received: &[u8]) -> Result {
    if expected == received {
        return Ok(());
    }
    let difference = match expected.iter().zip(received).position(|(ours, theirs)| ours != theirs) {
        Some(at) => format!("byte {at} is {:#04x}, not {:#04x}", received[at], expected[at]),
        None => format!("it has {} bytes, not {}", received.len(), expected.len()),
    };
    Err(Failure::new(Exit::Data, format!("the data came back wrong: {difference}")))
}
