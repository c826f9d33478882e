//! The protocol between two `ucma` connections: credits, messages of any size, packing, and an orderly end.
//!
//! `docs/protocol.md` has the wire format. The driver owns the buffers. It keeps [`Terms::window`] plus
//! [`UNCREDITED`] receives posted, less those that it withholds, and tells the [`Machine`] of each. The machine decides
//! what is sent, and puts that on the driver's [`Link`].

mod frame;
mod line;
mod machine;
mod offer;
mod receiving;
mod records;
mod sending;
#[cfg(any(test, fuzzing))]
mod simulation;

pub use frame::TRAILER;
pub use line::Ticket;
pub use machine::{FEWEST_RECEIVES, LARGE_BUFFER, Machine, PeerEnd, SMALLEST_BUFFER, UNCREDITED};
pub use offer::{Padding, Role, Terms, VERSION};
pub use receiving::Arrival;
pub use records::{HEADER, LONGEST_RECORD, MOST_QUEUED, Packed, Records};
pub use sending::{Link, Outgoing, Purpose};
#[cfg(fuzzing)]
pub use simulation::fuzz;
