//! Byte streams, on real devices.
#![cfg(feature = "verbs")]

mod endings;
mod failures;
mod hostile;
mod impaired;
mod like_tcp;
mod listener;
mod long;
mod pair;
mod pieces;
mod seeded;
mod stock;
#[cfg(feature = "tokio")]
mod with_tls;
mod with_tokio;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
