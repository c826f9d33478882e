//! The sending half of the TCP connection under iWARP.
//!
//! A socket outlives its queue pair and its process, and goes on sending what it was given. But it resets if data
//! arrives after its close, and then only what was on the wire arrives.

use std::time::Duration;

/// How long Linux resends data that is not acknowledged, on an open socket and on a closed one.
pub const PATIENCE: Duration = Duration::from_secs(924);
pub const ORPHAN_PATIENCE: Duration = Duration::from_secs(102);
/// The least that an idle connection has on the wire at once: ten segments of Ethernet.
const WINDOW: u64 = 10 * 1448;
/// iWARP's shortest header, and its checksum.
const FRAMING: u64 = 20;

/// Its numbers are places in the stream of bytes.
#[derive(Default)]
pub struct Socket {
    written: u64,
    delivered: u64,
    /// Once it has aborted, nothing beyond this arrives.
    limit: Option<u64>,
}

impl Socket {
    /// Takes a message, and tells where that ends.
    pub fn write(&mut self, len: usize) -> u64 {
        self.written += FRAMING + len as u64;
        self.written
    }

    /// Tells whether the message that ends there arrives.
    pub fn deliver(&mut self, end: u64) -> bool {
        let arrives = self.limit.is_none_or(|limit| end <= limit);
        if arrives {
            self.delivered = end;
        }
        arrives
    }

    pub fn holds_bytes(&self) -> bool {
        self.delivered < self.limit.unwrap_or(u64::MAX).min(self.written)
    }

    /// Drops what it has not sent, and resends nothing. So on a link that is cut, all is lost.
    pub fn abort(&mut self, is_cut: bool) {
        let limit = self.delivered + if is_cut { 0 } else { WINDOW };
        self.limit = Some(limit.min(self.limit.unwrap_or(limit)));
    }
}
