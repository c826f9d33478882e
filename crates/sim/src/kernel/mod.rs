//! A model of the kernel's connection manager, on any number of hosts.
//!
//! It has no clock and no network of its own. It leaves [`Effect`]s, and its owner brings each packet and
//! alarm back when it sees fit. The library's model checker compiles these files too.

mod addressing;
mod attributes;
mod commands;
mod handshake;
mod packet;
mod receive;
pub mod slots;
pub mod state;

pub use packet::{Alarm, Effect, Name, Packet, Stream};
