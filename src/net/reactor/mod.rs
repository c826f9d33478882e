//! Events, timers and threads for all of `net`.
//!
//! The logic above is written once, as futures. A blocking call runs its future on the caller's thread, and a
//! tokio call is awaited. The [`Reactor`] brings each of them the events, completions and timeouts that it asks for.

mod descriptor;
mod exit;
mod park;
mod route;
mod task;
mod thread;
mod timers;
mod waiters;
mod workers;

pub use descriptor::{Call, Descriptor};
pub use exit::{is_exit_a_panic, yield_to_exit};
pub use park::{Parker, block_on};
pub use route::{Route, Source};
pub use task::spawn_task;
pub use thread::{Reactor, Registration, Runtime};
#[cfg(feature = "tokio")]
pub use timers::Timer;
pub use waiters::{Interest, Waiter, Waiters};
pub use workers::{Executor, Offload, isolate};
