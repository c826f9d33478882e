//! The calls of `<rdma/rsocket.h>`.

use std::ffi::c_int;

/// Programs that use no rsockets poll their ordinary descriptors with this.
#[unsafe(no_mangle)]
unsafe extern "C" fn rpoll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int {
    // SAFETY: the program gives that many entries.
    unsafe { libc::poll(fds, count, timeout) }
}
