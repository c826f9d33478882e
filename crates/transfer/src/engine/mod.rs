//! The I/O around the state machines, on `ucma::cm` and `ucma::verbs`.
//!
//! One lock guards an endpoint's sessions. Whoever changes one also posts what that calls for, so a request leaves on
//! its caller's thread. The driver's thread takes the completions and the connection events, and keeps the time.

pub mod accept;
mod devices;
pub mod dial;
pub mod driver;
mod link;
mod peer;
mod reaper;
mod state;

pub use peer::{Cargo, Peer};
pub use state::{SessionRef, Shared};
