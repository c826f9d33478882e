//! The RDMA connection manager for Rust, for InfiniBand, RoCE and iWARP on Linux.
//!
//! It replaces librdmacm by speaking to the kernel itself. Events need no acknowledgement, so destroying an
//! id never races an event and never waits on your program.
//!
//! | Module | Offers | Feature |
//! |---|---|---|
//! | `net` | Listeners, connections and byte streams. Start here. | `verbs`, on by default |
//! | `net::tokio` | Their async twins | `tokio` |
//! | `verbs` | Devices, queues and registered memory, on libibverbs loaded at run time | `verbs` |
//! | [`cm`] | Channels, ids and events, for your own event loop or another crate's queue pairs | |
//!
//! With the feature `tracing`, every kernel command and event is traced under the target `ucma`. To find
//! the counterpart of a C function, search these pages for its name.

/// A `tracing` event, or nothing without that feature.
macro_rules! trace {
    ($($fields:tt)*) => {
        #[cfg(feature = "tracing")]
        tracing::trace!(target: "ucma", $($fields)*);
    };
}

mod address;
pub mod cm;
mod deadline;
#[cfg(feature = "verbs")]
mod driver;
mod error;
#[cfg(feature = "verbs")]
pub mod net;
mod process;
mod sync;
mod sysfs;
mod ucma_abi;
#[cfg(feature = "verbs")]
pub mod verbs;

pub use address::Address;
pub use error::{Error, ErrorKind, Result};

/// For this project's other crates only. Anything here may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::cm::unstable::*;
    #[cfg(all(fuzzing, feature = "verbs"))]
    pub use crate::net::rsocket::fuzz as fuzz_stream;
    #[cfg(feature = "verbs")]
    pub use crate::net::stream::unstable as stream;
    pub use crate::process::{Epoch, ProcessLocal};
    pub use crate::sync::{LockHook, lock, set_lock_hook};
    #[cfg(feature = "verbs")]
    pub use crate::verbs::attributes::{
        address_to_raw, ece_to_raw, query_ece, to_raw as qp_attributes_to_raw,
    };

    /// The types of libibverbs.
    #[cfg(feature = "verbs")]
    pub mod sys {
        pub use crate::verbs::sys::*;
    }

    pub mod sysfs {
        pub use crate::sysfs::*;
    }

    /// Loads libibverbs, and nothing else: listing its devices can make the kernel load a module.
    #[cfg(feature = "verbs")]
    pub fn load_libibverbs() -> crate::Result<()> {
        sys::Library::get().map(drop)
    }

    pub mod abi {
        pub use crate::ucma_abi::*;
    }
}

/// Compiles the snippets of the manual.
#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/stream.md")]
#[doc = include_str!("../docs/verbs.md")]
struct Manual;
