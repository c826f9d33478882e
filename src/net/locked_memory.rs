//! The limit on locked memory, and the part of it that peers can make the process spend.

use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::resource::{Resource, getrlimit};

use crate::process::ProcessLocal;

/// The receives of long messages may have this part of the limit, and no more than this many bytes.
const LONG_MESSAGES_SHARE: u64 = 4;
const MOST_FOR_LONG_MESSAGES: u64 = 256 << 20;

/// The limit on locked memory, unless the process is exempt from it.
pub fn limit() -> Option<u64> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    if_simulated!(host => host.locked_memory_limit());
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    let capabilities =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    getrlimit(Resource::RLIMIT_MEMLOCK)
        .ok()
        .filter(|_| capabilities.unwrap_or(0) & CAP_IPC_LOCK == 0)
        .map(|(soft, _)| soft)
}

/// One connection's part of the bytes that all have posted for long messages.
///
/// A receive cannot be taken back, so a peer that stalls in mid-message keeps those. Such peers can then slow
/// other long messages down, but leave the memory for new connections alone.
pub struct Quota {
    /// Of the process.
    total: &'static AtomicUsize,
    most: usize,
    held: usize,
}

impl Quota {
    pub fn new() -> Self {
        static TOTAL: ProcessLocal<AtomicUsize> = ProcessLocal::new();
        let most = limit().map_or(u64::MAX, |limit| limit / LONG_MESSAGES_SHARE).min(MOST_FOR_LONG_MESSAGES);
        Self { total: TOTAL.get(), most: most as usize, held: 0 }
    }

    /// Tells whether there was room for `len` more bytes.
    pub fn take(&mut self, len: usize) -> bool {
        let grow = |total: usize| Some(total + len).filter(|&total| total <= self.most);
        let has_room = self.total.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok();
        self.held += if has_room { len } else { 0 };
        has_room
    }

    pub fn give_back(&mut self, len: usize) {
        self.held -= len;
        self.total.fetch_sub(len, Ordering::Relaxed);
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.give_back(self.held);
    }
}
