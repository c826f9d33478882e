//! Simulated threads. They are real ones, of which one runs at a time.
//!
//! Rust's standard library, tokio and `ucma` all start threads, sleep and read the clock through a dozen functions
//! of libc. `stand_ins` takes their place, so none of that code needs to know of the simulation.

mod interfaces;
mod panics;
mod scheduler;
mod seat;
mod stand_ins;
mod turn;
mod whereabouts;

pub use panics::message_of;
pub use scheduler::{Scheduler, Verdict, Wait};
pub use seat::{Core, Seat, current, note_progress, step, watch_for_panics};
