//! The protocol between two `ucma` connections: credits, messages of any size, and an orderly end.
//!
//! `docs/protocol.md` has the wire format. The driver owns the buffers. It keeps [`Terms::window`] plus
//! [`UNCREDITED`] receives posted, less those whose contents it still holds, and tells the [`Machine`] of each.

mod frame;
mod machine;
mod offer;
#[cfg(any(test, fuzzing))]
mod simulation;

pub use frame::{LONGEST_TRAILER, TRAILER, Trailer};
pub use machine::{Arrival, FEWEST_RECEIVES, Machine, PeerEnd, SMALLEST_BUFFER, UNCREDITED, WIDE};
pub use offer::{Padding, Role, Terms};
#[cfg(fuzzing)]
pub use simulation::fuzz;
