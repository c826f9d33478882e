//! The rsocket stream protocol, as a state machine that does no I/O of its own.
//!
//! `wire.rs` has the wire format. A driver owns one RC queue pair, one completion queue and
//! three registered [`Region`]s, and lends them to each call as a [`Io`]. No call blocks, and
//! only set-up, [`Machine::map`] and errors allocate.
//!
//! # Setting up
//! 1. A listener first checks the request with [`Hello::in_request_from`] and [`Hello::parse`], and rejects
//!    it on an error.
//! 2. [`Plan::new`] fits the [`Settings`] to the device. Create the queue pair with
//!    [`Plan::send_depth`], [`Plan::receive_depth`], [`Plan::inline`] and one scatter entry each
//!    way, and a completion queue that holds both depths. If the device grants another inline size,
//!    tell [`Plan::set_inline`].
//! 3. Register each [`Region`], zeroed and [`Plan::region_len`] bytes long.
//! 4. [`Plan::prepare`] posts the receives and returns the private data to accept with, or to connect
//!    with after [`Hello::request_to`].
//!    Ask for RNR retries without end, and on iWARP an initiator depth of 1, as rdma-core does.
//! 5. Make a [`Machine::held`] from the plan and the peer's `Hello`, and [`start`](Machine::start) it
//!    once the connection is established.
//!
//! # Running
//! Hand every successful completion, in order, to [`Machine::complete`], and a failed one to
//! [`Machine::fail`]. After each batch of them, call [`Machine::advance`]. When the connection manager
//! reports a disconnect or the device's removal, **drain the completion queue first** and then call
//! `fail`: the peer's last bytes and its goodbye may be waiting there.
//! `fail` does nothing to a stream that has already closed in good order.
//!
//! Reads and writes return `Ok(None)` when they would block. Only a completion or one of the
//! driver's own calls changes that, so the loop is: try, drain the queue, try, arm the queue, drain,
//! try, sleep. One completion can unblock both directions, and so can `shutdown` and `fail`: wake
//! readers and writers alike. A call that succeeds needs no poll before or after it, but drain
//! before answering with [`Machine::readiness`] or [`Machine::write_mapped`], which go by the
//! messages seen so far.
//!
//! Accepted bytes are already posted, so there is nothing to flush. Control messages that found
//! the send queue full leave from a later `advance`.
//!
//! # Closing
//! Call [`Machine::shutdown`], and keep completing until [`Machine::is_flushed`]; leaving earlier
//! loses bytes. That waits for the peer's device, never for its application. When
//! [`Machine::is_closed`], which a flushed `Shutdown::Both` and any failure imply, disconnect. On
//! iWARP a completion only says that TCP has the bytes, which a disconnect can still destroy, so
//! the driver must first learn that they have arrived. Bytes that have arrived stay readable for as long as the regions live.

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
pub(crate) use io::{Completion, Io, Receive, Region, Remote, Source, Transport, Verb, Work};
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
