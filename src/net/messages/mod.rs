//! A `Connection`: messages, and reads and writes of the peer's memory.

mod bulk;
mod calls;
mod handshake;
mod heap;
mod inbox;
mod message;
mod one_sided;
mod operations;
mod pending;
mod sending;
mod state;
mod status;
mod traffic;
mod wire;

pub use inbox::Inbox;
pub use message::Message;
pub use pending::Pending;
pub use state::Messages;
