//! What events carry in place of a pointer to their queue.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Names a completion queue or a shared receive queue in notifications and events. No two queues of a
/// process ever have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueKey(usize);

impl QueueKey {
    /// The key as a number, for a poller's token or a log.
    pub fn as_u64(self) -> u64 {
        self.0 as u64
    }

    pub(super) fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// A key travels as its queue's C context.
    pub(super) fn to_context(self) -> *mut c_void {
        ptr::without_provenance_mut(self.0)
    }

    pub(super) fn from_context(context: *mut c_void) -> Self {
        Self(context.addr())
    }
}
