//! The front end for threads.

mod connection;
mod halves;
mod listener;
mod stream;
mod stream_halves;
mod stream_listener;

pub use connection::{Connection, Operation};
pub use halves::{RecvHalf, SendHalf};
pub use listener::{Incoming, Listener};
pub use stream::Stream;
pub use stream_halves::{ReadHalf, WriteHalf};
pub use stream_listener::StreamListener;
