//! The verbs layer, on real devices.
#![cfg(feature = "verbs")]

mod batches;
mod datagrams;
mod devices;
mod failures;
mod lifetimes;
mod memory;
mod misuse;
mod operations;
mod pair;
mod regions;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
