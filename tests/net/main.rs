//! `Listener` and `Connection` on a real kernel.

#[path = "cases/mod.rs"]
#[expect(clippy::duplicate_mod, reason = "the same cases run on both front ends")]
mod blocking_cases;
mod cancel;
mod event_loop;
mod hazards;
mod negotiation;
mod overload;
mod process;
mod programs;
mod runtime;
mod scale;
mod settings;
mod support;
mod tasks;

use ucma::net as front_end;

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;
