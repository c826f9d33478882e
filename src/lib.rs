//! The RDMA connection manager for Rust, for InfiniBand, RoCE and iWARP on Linux.
//!
//! It replaces librdmacm by speaking to the kernel itself. Events need no acknowledgement, so destroying an
//! id never races an event and never waits on your program.
//!
//! | Module | Offers | Feature |
//! |---|---|---|
//! | `net` | Listeners, connections and byte streams. Start here. | `verbs`, on by default |
//! | `net::tokio` | Their async twins | `tokio` |
//! | | Their glue for `futures`, axum and tonic | `futures`, `axum`, `tonic` |
//! | | A `Message` as `Bytes`, with no copy | `bytes` |
//! | `verbs` | Devices, queues and registered memory, on libibverbs loaded at run time | `verbs` |
//! | [`cm`] | Channels, ids and events, for your own event loop or another crate's queue pairs | |
//!
//! With the feature `tracing`, every kernel command and event is traced under the target `ucma`, and a
//! connection that fails is a warning there. To find the counterpart of a C function, search these pages for its name.

#![cfg_attr(docsrs, feature(doc_cfg))]

/// A `tracing` event, or nothing without that feature.
macro_rules! trace {
    ($($fields:tt)*) => {
        #[cfg(feature = "tracing")]
        tracing::trace!(target: "ucma", $($fields)*);
    };
}

/// On a simulated host, returns the value from the function. Without `ucma-sim` it is nothing.
macro_rules! if_simulated {
    ($host:pat => $value:expr) => {
        #[cfg(feature = "_sim")]
        if let Some($host) = crate::simulation::host() {
            return $value;
        }
    };
}

mod address;
pub mod cm;
mod deadline;
mod driver;
mod error;
#[doc(hidden)]
pub mod internal;
#[cfg(feature = "verbs")]
pub mod net;
mod process;
#[cfg(feature = "_sim")]
mod simulation;
mod sync;
mod sysfs;
mod ucma_abi;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use address::Address;
pub use error::{Error, ErrorKind, Result};

/// Compiles the snippets of the manual.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/verbs.md")]
struct Manual;
