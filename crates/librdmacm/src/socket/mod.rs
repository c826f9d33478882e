//! The calls of `<rdma/rsocket.h>`, on the streams of [`ucma::internal::stream`]. See `docs/c-sockets.md`.
//!
//! A call looks its descriptor up in [`table`], and tries its work under the socket's lock, which is never
//! held while waiting. All waiting is in [`wait`], where the thread owns nothing and may be cancelled.
//!
//! A repoll set's lock comes before a socket's. The table's is taken alone.

mod buffers;
mod connection;
mod epoll;
mod mapping;
mod options;
mod poll;
mod preferences;
mod preload;
mod repoll;
mod signals;
mod state;
mod table;
mod transfer;
mod wait;

use crate::entry::Errno;

const BAD_DESCRIPTOR: Errno = Errno(libc::EBADF);
const BAD_POINTER: Errno = Errno(libc::EFAULT);
const INHERITED: Errno = Errno(libc::EACCES);
const NOT_CONNECTED: Errno = Errno(libc::ENOTCONN);
const UNSUPPORTED: Errno = Errno(libc::ENOTSUP);
const WOULD_BLOCK: Errno = Errno(libc::EAGAIN);
