//! Streams in pieces, for the C library's `r*` calls. Not stable.
//!
//! Each state of a socket is a type. Options collect in a [`Config`] until the socket binds, listens or
//! connects. All types are `Send + Sync`, and fail with `ProcessChanged` in a forked child.
//!
//! | Call | Here |
//! |---|---|
//! | `rbind`, `rgetsockname` | [`Bound::new`], and `local_addr` of each type |
//! | `rlisten`, `raccept` | [`Backlog::listen`] with [`Config::backlog`], [`Backlog::try_accept`] |
//! | `rconnect` | [`Connecting::start`], [`Connecting::try_finish`] |
//! | `rrecv`, `MSG_PEEK`, `rsend` | [`Socket::try_read`], [`Socket::try_peek`], [`Socket::try_write`] |
//! | `rshutdown`, `rclose` | [`Socket::shutdown`], and [`Socket::close`] or a drop |
//! | `rpoll` | [`Socket::readiness`], and `watch` of each type |
//! | `SO_ERROR` | the outcome of `try_finish`, then [`Socket::error`] |
//! | `SO_SNDBUF`, `SO_RCVBUF`, `RDMA_*` sizes | [`with_settings`] before, [`Socket::settings`] after |
//! | `SO_KEEPALIVE` | [`Config::keep_alive`] before, [`Socket::set_keep_alive`] after |
//! | `SO_REUSEADDR`, `IPV6_V6ONLY`, `RDMA_ROUTE` | [`Config::reuse_address`], [`Config::only_v6`], [`Config::path`] |
//! | `riomap` with `PROT_WRITE`, `riounmap` | [`Socket::map`], [`Socket::unmap`] |
//! | `riowrite` | [`Socket::try_write_mapped`]. It copies, so its source needs no mapping. |
//!
//! # Errors
//! A write after a shutdown has the errno `EPIPE`, and one after the peer's close `ECONNRESET`. A broken stream
//! has `ECONNRESET`, or `EPROTO` if the peer broke a rule. Where an error has no errno, go by its kind.
//!
//! # Blocking
//! Only closing blocks. A caller waits in its own `poll`, and so decides about signals, timeouts and
//! cancellation. It takes a [`Watch`] on each object with one waker, such as a [`Sleeper`]'s, and sleeps on
//! that waker's descriptor, those of the watches, and any others. Wake-ups can be spurious. Watch again after
//! each, since a watch serves one sleep.
//!
//! ```no_run
//! use std::io::IoSliceMut;
//! use ucma::internal::stream::{Sleeper, Socket};
//! # fn poll(_: [Option<std::os::fd::BorrowedFd<'_>>; 2]) -> [bool; 2] { [true; 2] }
//!
//! fn read(socket: &Socket, into: &mut [u8]) -> ucma::Result<usize> {
//!     loop {
//!         if let Some(len) = socket.try_read(&mut [IoSliceMut::new(into)])? {
//!             return Ok(len);
//!         }
//!         let sleeper = Sleeper::of_this_thread();
//!         let watch = socket.watch(&sleeper.waker(), |now| now.readable)?;
//!         if !watch.is_ready() {
//!             let [was_woken, was_notified] = poll([sleeper.fd(), watch.fd()]);
//!             if was_woken {
//!                 sleeper.reset();
//!             }
//!             if was_notified {
//!                 watch.notified();
//!             }
//!         }
//!     }
//! }
//! ```

pub use super::backlog::Backlog;
pub use super::connecting::Connecting;
pub use super::socket::{Mapping, Socket};
pub use super::watch::Watch;
use crate::net::Config;
pub use crate::net::bound::Bound;
pub use crate::net::rsocket::{Readiness, Settings};
pub use crate::net::runtime::{Sleeper, Waiters};

/// The config with these sizes. [`Settings::normalized`] tells what they come to, short of a device's limits.
pub fn with_settings(mut config: Config, settings: Settings) -> Config {
    config.stream = settings;
    config.max_inline(settings.inline)
}
