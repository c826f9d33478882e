//! Counting heap allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};

thread_local! {
    static MADE: Cell<Allocations> = const { Cell::new(Allocations { count: 0, bytes: 0 }) };
}
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The system's allocator, counted. A test binary installs it with `#[global_allocator]`.
#[derive(Debug)]
pub struct CountingAllocator;

/// What a thread allocated. Growing a block counts as allocating a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allocations {
    /// The number of blocks.
    pub count: usize,
    /// Their total size.
    pub bytes: usize,
}

impl CountingAllocator {
    /// Runs `work`, and returns its result with what it allocated on this thread.
    #[track_caller]
    pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Allocations) {
        assert_installed();
        let before = MADE.get();
        let result = work();
        let after = MADE.get();
        (result, Allocations { count: after.count - before.count, bytes: after.bytes - before.bytes })
    }

    /// The bytes that all threads have allocated and not freed.
    #[track_caller]
    pub fn live_bytes() -> usize {
        assert_installed();
        LIVE_BYTES.load(Ordering::Relaxed)
    }
}

/// Otherwise every count would be zero, and every test of them would pass.
#[track_caller]
fn assert_installed() {
    let before = MADE.get();
    drop(black_box(Box::new(0_u8)));
    assert!(MADE.get() != before, "CountingAllocator is not this test binary's #[global_allocator]");
}

fn count(size: usize) {
    let made = MADE.get();
    MADE.set(Allocations { count: made.count + 1, bytes: made.bytes + size });
    LIVE_BYTES.fetch_add(size, Ordering::Relaxed);
}

// SAFETY: every request goes to the system's allocator unchanged, and the counting allocates nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are the same.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() {
            count(layout.size());
        }
        block
    }

    // Left to the trait, growing a block would always copy it.
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's duties are the same.
        let block = unsafe { System.realloc(block, layout, size) };
        if !block.is_null() {
            count(size);
            LIVE_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the block came from `System.alloc` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
