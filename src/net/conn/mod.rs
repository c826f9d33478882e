//! One protocol on one queue pair: its lock, its completions, its waits and its end.
//!
//! [`Conn`] is the same for messages and for streams, which differ in their [`Traffic`].

mod background;
mod close;
mod completions;
mod endpoint;
mod handshake;
mod inspection;
mod probe;
mod shared;
mod state;
mod traffic;
mod transitions;
mod wait;
#[cfg(feature = "tokio")]
mod wait_tokio;

pub use close::Owner;
pub use endpoint::{Endpoint, open_queues, shared_domain};
pub use handshake::{Handshake, Info};
pub use probe::{PROBE_SLOTS, ProbePlan};
pub use shared::{Conn, Parts};
pub use state::{State, is_orderly_end};
pub use traffic::{Progress, Traffic};
pub use wait::{Wait, Watch};
#[cfg(feature = "tokio")]
pub use wait_tokio::Polling;
