//! The bound on the unread and unfinished messages of all connections together.
//!
//! Unfinished messages could fill it and then wait for each other. So one connection at a time may overdraw it, for a
//! message that its program is waiting for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::process::ProcessLocal;

/// Only whole ones of these count, so short messages never wait for other connections, nor touch a shared counter.
pub const GRANULE: usize = 128 << 10;

#[derive(Default)]
struct Pool {
    total: AtomicUsize,
    is_overdrawn: AtomicBool,
}

/// One connection's part.
pub struct HeapShare {
    pool: &'static Pool,
    most: usize,
    held: usize,
    is_overdrawing: bool,
}

impl HeapShare {
    pub fn new(most: usize) -> Self {
        static POOL: ProcessLocal<Pool> = ProcessLocal::new();
        Self { pool: POOL.get(), most, held: 0, is_overdrawing: false }
    }

    #[inline]
    pub fn set(&mut self, len: usize) {
        let held = len / GRANULE * GRANULE;
        if held != self.held {
            self.pool.total.fetch_add(held.wrapping_sub(self.held), Relaxed);
            self.held = held;
        }
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.pool.total.load(Relaxed) > self.most
    }

    /// Tells whether it may go on regardless, until it [repays](Self::repay).
    pub fn overdraw(&mut self) -> bool {
        self.is_overdrawing = self.is_overdrawing || !self.pool.is_overdrawn.swap(true, Relaxed);
        self.is_overdrawing
    }

    pub fn repay(&mut self) {
        if std::mem::take(&mut self.is_overdrawing) {
            self.pool.is_overdrawn.store(false, Relaxed);
        }
    }
}

impl Drop for HeapShare {
    fn drop(&mut self) {
        self.set(0);
        self.repay();
    }
}
