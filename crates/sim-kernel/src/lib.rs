//! A model of the kernel's connection manager, on any number of hosts.
//!
//! It has no clock and no network of its own. It leaves [`Effect`]s, and its owner brings each packet and
//! alarm back when it sees fit.
//!
//! Its owners are `ucma-sim` and the library's model checker. It is a crate of its own, so that the simulator's
//! stand-ins for libc do not come between the fuzzers and their sanitizer. Its API may change in any release.

#![allow(missing_docs, reason = "it is public only to its two owners")]

mod addressing;
mod attributes;
mod commands;
mod handshake;
mod name;
mod packet;
mod receive;
mod slots;
mod stage;
mod state;

pub use name::{Name, Serial};
pub use packet::{Alarm, Effect, Packet, Stream};
pub use slots::Slots;
pub use stage::Stage;
pub use state::{Device, Fetched, File, State, event};
