//! Moves blocks of memory between two hosts over all their RDMA adapters at once. A transfer survives a failed link,
//! and when you have its blocks back it has really stopped.
//!
//! ```no_run
//! use ucma_transfer::{Endpoint, Listener, Memory, Session};
//!
//! fn sender() -> ucma::Result<()> {
//!     let endpoint = Endpoint::new()?;
//!     let mut block = Memory::new(&endpoint, 1 << 30)?.block(..)?;
//!     block.fill(7);
//!     Session::connect(&endpoint, "decode-3:7471")?.send(b"layer 0", vec![block]).wait()?;
//!     Ok(())
//! }
//!
//! fn receiver() -> ucma::Result<()> {
//!     let endpoint = Endpoint::new()?;
//!     let memory = Memory::new(&endpoint, 1 << 30)?;
//!     let session = Listener::bind(&endpoint, "0.0.0.0:7471")?.accept()?;
//!     while let Some(request) = session.next_request()? {
//!         let block = memory.block(..request.len())?;
//!         let blocks = request.receive(vec![block]).wait()?;
//!         assert!(blocks[0].iter().all(|&byte| byte == 7));
//!     }
//!     Ok(())
//! }
//! ```
//!
//! | Type | Is |
//! |---|---|
//! | [`Endpoint`] | This host's adapters, and the threads that serve them |
//! | [`Memory`], [`Block`] | Bytes that are registered with all of those, and a range of them that has one owner |
//! | [`Session`] | All *rails* to one peer. A rail is a pair of ports that reach each other. |
//! | [`Request`] | The peer's wish to send or to fetch some bytes |
//! | [`Transfer`] | Blocks on their way |
//!
//! [`tokio`] has the `async` twins of `Listener` and `Session`. The manual's page `transfer.md`, which is this
//! crate's readme, states the guarantees and the limits.

#[macro_use]
mod log;

mod blocking;
mod config;
mod endpoint;
mod engine;
mod error;
mod memory;
mod proto;
mod registry;
mod signal;
pub mod tokio;
mod transfer;

pub use blocking::{Listener, Session};
pub use config::{Config, parse_rails};
pub use endpoint::Endpoint;
pub use error::ErrorWith;
pub use memory::{Block, Memory};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use proto::hostile::fuzz;
pub use proto::{Direction, MAX_TAG_LEN, RailState, RailStats};
pub use transfer::{Request, Transfer};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/transfer.md")]
struct Manual;
