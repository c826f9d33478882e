//! The front end for threads.

mod connection;
pub(crate) mod inspection;
mod listener;
mod stream;
mod stream_listener;

pub use connection::{Connection, Operation, RecvHalf, SendHalf};
pub use listener::{Incoming, Listener};
pub use stream::{ReadHalf, Stream, WriteHalf};
pub use stream_listener::StreamListener;
