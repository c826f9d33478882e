//! The table through which events reach ids.
//!
//! The kernel echoes a cookie in every event. Ours is a [`Key`], never a pointer and never reused, so
//! an event for an id that is gone finds nothing and is discarded. That is why no event needs an
//! acknowledgement and no drop waits.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::record::Record;
use crate::process::ProcessLocal;
use crate::sync::Mutex;

/// The name of an id in its events. No two ids of a process ever have the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(super) u64);

impl Key {
    /// The key as a number, which is never 0.
    pub fn as_u64(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One table serves all channels, because an event can be fetched while its id migrates.
///
/// The lock covers one map operation: never a system call, a destructor or user code.
#[derive(Debug, Default)]
pub struct Table {
    /// The kernel raises no events for cookie 0, so the first key is 1.
    last_key: AtomicU64,
    records: Mutex<HashMap<Key, Arc<Record>, BuildHasherDefault<KeyHasher>>>,
}

impl Table {
    pub(super) fn of_process() -> Arc<Self> {
        static TABLE: ProcessLocal<Arc<Table>> = ProcessLocal::new();
        Arc::clone(TABLE.get())
    }

    /// How many ids and multicast joins are listed.
    pub fn listed(&self) -> usize {
        self.records.lock().len()
    }

    pub(super) fn next_key(&self) -> Key {
        Key(self.last_key.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Must come before the command that can raise the first event for `key`.
    pub(super) fn list(&self, key: Key, record: &Arc<Record>) {
        self.records.lock().insert(key, Arc::clone(record));
    }

    pub(super) fn unlist(&self, key: Key) {
        let record = self.records.lock().remove(&key);
        // Only now, unlocked: it may hold the last reference to the user's context.
        drop(record);
    }

    pub(super) fn trim(&self) {
        let records = &mut self.records.lock();
        if records.is_empty() {
            records.shrink_to_fit();
        }
    }

    pub(super) fn find(&self, key: Key) -> Option<Arc<Record>> {
        self.records.lock().get(&key).cloned()
    }
}

/// Keys are ours and consecutive, so one multiplication spreads them well enough.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write_u64(&mut self, key: u64) {
        self.0 = (self.0 ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
