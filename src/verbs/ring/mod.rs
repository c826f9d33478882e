//! A queue pair whose own sends and receives go through two rings in one registration.
//!
//! Each kind completes in order, in memory that never leaves the ring. So a few cursors know what the device has, and
//! the work needs no entry in the ledger, no lock and no allocation. Its ids name the ledger's page 0, which is never
//! leased. Work that does go through the ledger can share the send queue.

mod memory;
mod receive_ring;
mod receiving;
mod rings;
mod send_ring;
mod sending;

pub use memory::{Layout, RingMemory};
pub use receive_ring::Received;
pub use rings::{Outcome, Rings};
pub use sending::{Post, Verb};
