//! The verbs layer, on real devices.
#![cfg(feature = "verbs")]

mod datagrams;
mod devices;
mod failures;
mod lifetimes;
mod misuse;
mod operations;
mod pair;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
