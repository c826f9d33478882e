//! Byte streams: the rsocket machine on a connection. The blocking, tokio and C front ends are thin layers on this.

mod backlog;
mod breakage;
mod connecting;
mod handshake;
mod memory;
mod socket;
mod traffic;

pub use backlog::Backlog;
pub use connecting::Connecting;
pub use socket::{Mapping, Socket};
pub use traffic::Session;
