//! Keeping the rest of the program from changing what tokio does in a run.
//!
//! tokio's seeds, for `select!` and for stealing work, hash a global counter with keys from `getrandom`. Its tasks'
//! numbers, which decide the order of their drops at a shutdown, come from another. It has no stable way to set
//! either, so they are found by their symbols. A program with no such symbols is left alone.

use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};

use ucma::internal::lock;

use crate::symbols::{self, Static};

/// The most shards that a runtime spreads its tasks over, by their numbers.
const SHARDS: u64 = 1 << 16;

struct Counters {
    seeds: Vec<&'static AtomicU32>,
    tasks: Vec<&'static AtomicU64>,
}

static COUNTERS: OnceLock<Counters> = OnceLock::new();

/// `T` must be the type of tokio's static whose mangled name has `path`.
unsafe fn find<T>(statics: &[Static], path: &str) -> Vec<&'static T> {
    let is_it =
        |it: &&Static| it.name.contains("5tokio") && it.name.contains(path) && it.len == size_of::<T>();
    // SAFETY: the caller's promise.
    statics.iter().filter(is_it).map(|it| unsafe { &*ptr::with_exposed_provenance(it.address) }).collect()
}

/// Keeps other runs from the counters, since nothing tells when a thread is about to use one.
pub fn reserve() -> Option<MutexGuard<'static, ()>> {
    static RUN: Mutex<()> = Mutex::new(());
    let counters = COUNTERS.get_or_init(|| {
        let statics = symbols::statics().unwrap_or_default();
        // SAFETY: both are atomics.
        unsafe {
            Counters { seeds: find(&statics, "4rand7COUNTER"), tasks: find(&statics, "2Id4next7NEXT_ID") }
        }
    });
    (!counters.seeds.is_empty()).then(|| lock(&RUN))
}

/// Undoes whatever has moved them. It is called often, because threads outside all runs may use tokio too.
pub fn level() {
    let Some(Counters { seeds, tasks }) = COUNTERS.get() else { return };
    // The seeds still differ, since the keys do.
    seeds.iter().for_each(|counter| counter.store(1, Relaxed));
    for counter in tasks {
        let _ = counter.fetch_update(Relaxed, Relaxed, |next| Some(next.next_multiple_of(SHARDS)));
    }
}
