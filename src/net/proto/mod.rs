//! The protocols, as state machines. They do no I/O, take no lock and read no clock.

#![forbid(unsafe_code)]

pub mod lifecycle;
pub mod liveness;
pub mod messages;
pub mod rsocket;
pub mod unsent;
