//! The `repoll_*` calls.
//!
//! Newer versions of `librspreload.so` turn `epoll_create1`, `epoll_ctl` and `epoll_wait` into these calls,
//! so the kernel is reached in other ways.

use std::ffi::{c_int, c_long};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};

use super::epoll::Epoll;
use super::table::{self, Descriptor, ReservedFd};
use super::wait::{self, Limit};
use super::{BAD_DESCRIPTOR, BAD_POINTER};
use crate::entry::{self, Errno, INVALID, Result, keeping};

fn find(fd: c_int) -> Result<Arc<Epoll>> {
    match table::find(fd)? {
        Some(Descriptor::Epoll(epoll)) => Ok(epoll),
        _ => Err(if fd < 0 { BAD_DESCRIPTOR } else { INVALID }),
    }
}

/// Programs pass flags or a size here, and neither matters.
#[unsafe(no_mangle)]
extern "C" fn repoll_create(_flags: c_int) -> c_int {
    entry::returning(-1, |_| {
        let reserved = ReservedFd::new()?;
        let flags = c_long::from(libc::EPOLL_CLOEXEC);
        // SAFETY: the call takes no pointer, and its result is new.
        let kernel = unsafe { table::opened(libc::syscall(libc::SYS_epoll_create1, flags) as c_int) }?;
        Ok(reserved.fill(Descriptor::Epoll(Arc::new(Epoll::new(kernel)))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn repoll_ctl(set: c_int, operation: c_int, fd: c_int, interest: Option<&epoll_event>) -> c_int {
    entry::status(|_| {
        let epoll = find(set)?;
        let mut interest = match operation {
            EPOLL_CTL_ADD | EPOLL_CTL_MOD => Some(*interest.ok_or(BAD_POINTER)?),
            EPOLL_CTL_DEL => None,
            _ => return Err(INVALID),
        };
        match table::find(fd)? {
            Some(Descriptor::Socket(socket)) => epoll.control(operation, socket, interest),
            Some(Descriptor::Epoll(_)) => Err(INVALID),
            None => {
                let interest = interest.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
                let [set, operation, fd] = [epoll.kernel.as_raw_fd(), operation, fd].map(c_long::from);
                // SAFETY: the event outlives the call, and a removal needs none.
                let status = unsafe { libc::syscall(libc::SYS_epoll_ctl, set, operation, fd, interest) };
                if status == 0 { Ok(()) } else { Err(Errno::last()) }
            }
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn repoll_wait(
    set: c_int,
    events: *mut MaybeUninit<epoll_event>,
    room: c_int,
    timeout: c_int,
) -> c_int {
    const MAX_EVENTS: c_int = c_int::MAX / size_of::<epoll_event>() as c_int;
    entry::returning(-1, |caller| {
        keeping(find(set)?, |epoll| {
            let events = match room {
                1..=MAX_EVENTS if events.is_null() => return Err(BAD_POINTER),
                // SAFETY: the program gives that much room.
                1..=MAX_EVENTS => unsafe { std::slice::from_raw_parts_mut(events, room as usize) },
                _ => return Err(INVALID),
            };
            let look = || Ok(Some(epoll.collect(events)?).filter(|&count| count > 0));
            let count = wait::until(caller, Limit::milliseconds(timeout), look, |sleep| epoll.watch(sleep))?;
            Ok(count.unwrap_or(0) as c_int)
        })
    })
}
