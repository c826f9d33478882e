//! Byte streams: the rsocket machine on a link. The blocking, tokio and C front ends are thin layers on this.

mod backlog;
mod breakage;
mod connecting;
mod memory;
mod socket;
mod traffic;
pub mod unstable;
mod watch;

pub use backlog::Backlog;
#[cfg(feature = "tokio")]
pub use socket::Polling;
pub use socket::Socket;
pub use traffic::Session;

use super::Config;
use crate::cm::ReadDepths;

/// The config as a stream's handshake uses it.
fn for_streams(config: &Config) -> Config {
    // rdma-core's listener answers with the depths that it was offered, and fails if its device has fewer.
    config.clone().read_depths(ReadDepths::new(1, 1))
}
