//! A model of the kernel's connection manager, and the fuzzers' drivers. `docs/guarantees.md` says
//! what they check.
//!
//! The model knows RoCE over IPv4. It serves to explore orders of calls, and is no proof that a
//! feature works. The scenarios in `tests/` run on it and on the real kernel, to keep the two alike.

pub mod fuzz;
mod kernel;
mod queue_pair;
mod threads;

use ucma::cm::Identifier;
use ucma::internal::{self, abi};

pub use kernel::{Census, Fetched, Model, Serial};
pub use queue_pair::PaperQp;
pub use threads::{OneThread, Threads};

/// The kernel's handle of an id, on any kernel.
pub fn handle(id: &Identifier) -> u32 {
    let mut handle = abi::NO_HANDLE;
    let _ = internal::execute(id, |id| {
        handle = id;
        abi::QueryRoute { response: 0, id, option: 0 }
    });
    handle
}
