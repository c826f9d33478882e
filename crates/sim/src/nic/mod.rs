//! The simulated devices.
//!
//! Like the kernel, they have no clock and no network of their own. They leave [`Effect`]s, and their owner brings
//! each packet and timer back.
//!
//! One number names an object of any kind, and is never reused. It is a queue pair's number too.

mod events;
pub mod memory;
mod objects;
mod packet;
pub mod queue_pair;
pub mod queues;
mod requester;
mod responder;
mod state;
mod tcp;
mod transitions;

pub use packet::{Address, Effect, Event, Operation};
pub use state::{Nic, Object};
