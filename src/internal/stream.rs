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
//! cancellation. It takes a [`Watch`] on each object with one waker, such as a [`Parker`]'s, and sleeps on
//! that waker's descriptor, those of the watches, and any others. Wake-ups can be spurious. Watch again after
//! each, since a watch serves one sleep.
//!
//! ```no_run
//! use std::io::IoSliceMut;
//! use ucma::internal::stream::{Parker, Socket};
//! # fn poll(_: [Option<std::os::fd::BorrowedFd<'_>>; 2]) -> [bool; 2] { [true; 2] }
//!
//! fn read(socket: &Socket, into: &mut [u8]) -> ucma::Result<usize> {
//!     loop {
//!         if let Some(len) = socket.try_read(&mut [IoSliceMut::new(into)])? {
//!             return Ok(len);
//!         }
//!         let parker = Parker::of_this_thread();
//!         let watch = socket.watch(&parker.waker(), |now| now.readable)?;
//!         if !watch.is_ready() {
//!             let [was_woken, was_notified] = poll([parker.fd(), watch.fd()]);
//!             if was_woken {
//!                 parker.reset();
//!             }
//!             if was_notified {
//!                 watch.notified();
//!             }
//!         }
//!     }
//! }
//! ```

use crate::net::Config;
pub use crate::net::bound::Bound;
pub use crate::net::conn::Watch;
pub use crate::net::proto::rsocket::{Readiness, Settings};
pub use crate::net::reactor::{Parker, Waiters};
pub use crate::net::stream::{Backlog, Connecting, Mapping, Socket};

/// The config with these sizes, and with no keep-alive unless it has one, as for a new socket.
/// [`Settings::normalized`] tells what the sizes come to, short of a device's limits.
pub fn with_settings(config: Config, settings: Settings) -> Config {
    config.for_sockets(settings)
}

/// The config, with a connect that fails as soon as the kernel gives up on its request.
pub fn giving_up_with_the_kernel(config: Config) -> Config {
    config.giving_up_with_the_kernel()
}
