//! The front end for threads.

mod connection;
mod halves;
mod listener;

pub use connection::{Connection, Operation};
pub use halves::{RecvHalf, SendHalf};
pub use listener::{Incoming, Listener};
