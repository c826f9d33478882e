//! A model of the kernel's connection manager, and the fuzzers' drivers. `docs/guarantees.md` says
//! what they check.
//!
//! The model knows RoCE over IPv4, here with no delays: handle reuse, a request's id that is silent until it is
//! accepted, the backlog, migration, datagram lookups, multicast and device removal. It fails a test for what the
//! real kernel would forgive: a command on a stale handle, or a descriptor that closes with ids still on it.
//!
//! It serves to explore orders of calls, and is no proof that a feature works. The scenarios in `tests/` run on it
//! and on the real kernel, to keep the two alike.

pub mod fuzz;
mod model;
mod queue_pair;
mod threads;

use ucma::cm::Identifier;
use ucma::internal::{self, abi};

pub use model::{Census, Model};
pub use queue_pair::PaperQp;
pub use threads::{OneThread, Threads};
pub use ucma_sim_kernel::{Fetched, Serial};

/// The kernel's handle of an id, on any kernel.
pub fn handle(id: &Identifier) -> u32 {
    let mut handle = abi::NO_HANDLE;
    let _ = internal::execute(id, |id| {
        handle = id;
        abi::QueryRoute { response: 0, id, option: 0 }
    });
    handle
}
