//! A `Connection`: messages, and reads and writes of the peer's memory.

mod bulk;
mod calls;
mod inbox;
mod message;
mod operations;
mod pending;
mod send_queue;
mod sending;
mod spares;
mod state;
mod status;
mod traffic;

pub use message::Message;
pub use pending::Pending;
pub use state::Messages;
