//! Waiting on the nonblocking descriptors that carry events.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};

use super::{diagnosis, sys};
use crate::deadline::{self, Deadline};
use crate::{Error, Result};

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), i32> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).map_err(|errno| errno as i32)
}

/// Calls `fetch` each time `fd` is readable, until it gives a value or the time is up.
pub fn fetch_within<T>(
    operation: &'static str,
    fd: BorrowedFd<'_>,
    timeout: Duration,
    mut fetch: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let deadline = Deadline::after(timeout);
    loop {
        deadline::poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], deadline.remaining())
            .map_err(|errno| diagnosis::explain(operation, errno))?;
        if let Some(fetched) = fetch()? {
            return Ok(fetched);
        }
        if deadline.has_passed() {
            return Err(Error::none_within(operation, timeout));
        }
    }
}

/// Whether a fetch that returned `code` took an event.
pub fn fetched(operation: &'static str, code: std::ffi::c_int) -> Result<bool> {
    match sys::check(code) {
        Ok(()) => Ok(true),
        Err(libc::EAGAIN | libc::EINTR) => Ok(false),
        Err(errno) => Err(diagnosis::explain(operation, errno)),
    }
}
