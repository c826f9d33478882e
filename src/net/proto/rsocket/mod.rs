//! The rsocket stream protocol, as a state machine that does no I/O of its own.
//!
//! `wire.rs` has the wire format. A driver owns one RC queue pair and two registered [`Region`]s, and lends them to
//! each call as an [`Io`]. No call blocks.
//!
//! # Setting up
//! 1. A listener checks the request with [`Hello::in_request_from`] and [`Hello::parse`], and rejects it on an error.
//! 2. [`Plan::new`] fits the [`Settings`] to the device, and gives the sizes of the queues and the zeroed regions. If
//!    the device grants another inline size, tell [`Plan::set_inline`].
//! 3. [`Plan::prepare`] posts the receives and returns the private data to accept with, or to connect with after
//!    [`Hello::request_to`]. Ask for RNR retries without end, and on iWARP an initiator depth of 1, as rdma-core does.
//! 4. Make a [`Machine::held`] from the plan and the peer's `Hello`, and [`start`](Machine::start) it once the
//!    connection is established.
//!
//! # Running
//! Hand the machine every completion in order, and call [`Machine::advance`] after each batch. Take them promptly while
//! it [has a backlog](Machine::has_backlog). When the connection ends, take the last ones and only then call
//! [`Machine::fail`]: the peer's goodbye may be among them.
//!
//! # Closing
//! Call [`Machine::shutdown`], and go on until [`Machine::is_flushed`]. That waits for the peer's device, never for its
//! application. When [`Machine::is_closed`], disconnect. On iWARP a completion only says that TCP has the bytes, which
//! a disconnect can still destroy, so the driver must first learn that they have arrived.

#[cfg(any(test, fuzzing))]
mod hostile;
mod inbound;
mod io;
mod iomap;
mod machine;
mod outbound;
mod plan;
mod send_queue;
#[cfg(any(test, fuzzing))]
mod simulation;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(any(test, fuzzing))]
pub use hostile::fuzz;
pub(crate) use io::{Io, Region, Remote, Transport, Verb};
pub(crate) use iomap::MapSlot;
pub use machine::Readiness;
pub(crate) use machine::{MOST_COPIED, Machine};
pub(crate) use plan::Plan;
pub use plan::Settings;
pub(crate) use wire::Hello;

use crate::{Error, ErrorKind};

/// The error for a peer that broke a rule. `what` completes the words "the peer ...".
#[cold]
pub(crate) fn violation(what: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::Protocol, "follow the rsocket protocol", format!("the peer {what}"))
        .with_errno(libc::EPROTO)
}
