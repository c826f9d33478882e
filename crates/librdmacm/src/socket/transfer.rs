//! Sending and receiving.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::task::Waker;

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t, ssize_t};
use ucma::internal::stream::{Readiness, Socket, Watch};

use super::buffers::{Buffers, vector};
use super::connection::{peer_of, store_address};
use super::state::{Rsocket, SocketState};
use super::wait::{self, Limit, PollSet};
use super::{BAD_POINTER, UNSUPPORTED, WOULD_BLOCK, table};
use crate::entry::{self, Caller, Errno, INVALID, Result, keeping};

#[derive(Clone, Copy)]
enum Transfer {
    Read,
    Write,
    WriteMapped { offset: u64 },
}

impl Transfer {
    /// Its place in [`SocketState::turns`].
    fn direction(self) -> usize {
        usize::from(!matches!(self, Self::Read))
    }

    fn can_go_on(self, now: Readiness) -> bool {
        match self {
            Self::Read => now.readable,
            Self::Write => now.writable,
            Self::WriteMapped { .. } => now.mapped_writable,
        }
    }

    fn step(self, stream: &Socket, buffers: &mut Buffers<'_>, flags: c_int) -> Result<bool> {
        match self {
            Self::Read if flags & libc::MSG_PEEK != 0 => buffers.peek(stream),
            Self::Read => buffers.read(stream, flags & libc::MSG_WAITALL != 0),
            Self::Write => buffers.write(stream),
            Self::WriteMapped { offset } => buffers.write_mapped(stream, offset),
        }
    }

    fn must_yield(self, state: &SocketState) -> bool {
        state.turns[self.direction()].is_some_and(|holder| holder != this_thread())
    }

    /// Gives `Some` once the call is complete, and `None` if it is to wait.
    fn attempt(self, socket: &Rsocket, buffers: &mut Buffers<'_>, flags: c_int) -> Result<Option<()>> {
        let mut state = socket.lock()?;
        if !self.must_yield(&state)
            && let Some(stream) = state.stream()?
            && self.step(stream, buffers, flags)?
        {
            return Ok(Some(()));
        }
        if state.is_nonblocking() || flags & libc::MSG_DONTWAIT != 0 {
            return Err(WOULD_BLOCK);
        }
        if buffers.done() > 0 {
            state.turns[self.direction()] = Some(this_thread());
        }
        Ok(None)
    }

    /// The end of another thread's turn needs no watch: it wakes the socket's waiters.
    fn watch(self, state: &SocketState, waker: &Waker) -> Result<Option<Watch>> {
        if self.must_yield(state) { Ok(None) } else { state.watch_stage(waker, |now| self.can_go_on(now)) }
    }

    fn complete(self, caller: Caller, fd: c_int, buffers: &mut Buffers<'_>, flags: c_int) -> Result<()> {
        let socket = table::socket(fd)?;
        if self.attempt(&socket, buffers, flags)?.is_some() {
            return Ok(());
        }
        keeping(Arc::new(Blocked { socket, transfer: self }), |Blocked { socket, .. }| {
            let watch = |sleep: &mut PollSet| socket.watch(sleep, |state, waker| self.watch(state, waker));
            wait::until(caller, Limit::Restartable, || self.attempt(socket, buffers, flags), watch).map(drop)
        })
    }

    /// Bytes that were moved are reported rather than the error that followed them.
    fn run(self, caller: Caller, fd: c_int, mut buffers: Buffers<'_>, flags: c_int) -> Result<usize> {
        match self.complete(caller, fd, &mut buffers, flags) {
            Err(errno) if buffers.done() == 0 => Err(errno),
            _ => Ok(buffers.done()),
        }
    }

    /// The body of an exported function.
    ///
    /// # Safety
    /// As for [`Buffers::new`].
    unsafe fn call(
        self,
        fd: c_int,
        vectors: *const iovec,
        count: impl TryInto<usize>,
        flags: c_int,
    ) -> ssize_t {
        entry::returning(-1, |caller| {
            // SAFETY: the caller's promise.
            let buffers = unsafe { Buffers::new(vectors, count) }?;
            self.run(caller, fd, buffers, flags).map(usize::cast_signed)
        })
    }
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

/// A call that waits. It gives up its turn when it ends, also by cancellation.
struct Blocked {
    socket: Arc<Rsocket>,
    transfer: Transfer,
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let release = |state: &mut SocketState| {
            state.turns[self.transfer.direction()].take_if(|holder| *holder == this_thread()).is_some()
        };
        if self.socket.lock().is_ok_and(|mut state| release(&mut state)) {
            self.socket.waiters.wake_all();
        }
    }
}

fn refuse(errno: Errno) -> ssize_t {
    errno.set();
    -1
}

fn has_control(message: &msghdr) -> bool {
    !message.msg_control.is_null() && message.msg_controllen != 0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rrecv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> ssize_t {
    // SAFETY: the program gives that much room.
    unsafe { Transfer::Read.call(fd, &vector(buffer, length), 1, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rread(fd: c_int, buffer: *mut c_void, length: usize) -> ssize_t {
    // SAFETY: the program gives that much room.
    unsafe { Transfer::Read.call(fd, &vector(buffer, length), 1, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rreadv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t {
    // SAFETY: the program describes its buffers truly.
    unsafe { Transfer::Read.call(fd, vectors, count, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rrecvfrom(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    flags: c_int,
    source: *mut sockaddr,
    source_length: Option<&mut socklen_t>,
) -> ssize_t {
    // SAFETY: the program gives that much room.
    let received = unsafe { Transfer::Read.call(fd, &vector(buffer, length), 1, flags) };
    if received > 0 && !source.is_null() {
        // The bytes are gone from the stream, so this must not fail the call.
        // SAFETY: the same.
        let _ = entry::status(|_| unsafe { store_address(peer_of(fd)?, source, source_length) });
    }
    received
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rrecvmsg(fd: c_int, message: Option<&mut msghdr>, flags: c_int) -> ssize_t {
    match message {
        None => refuse(BAD_POINTER),
        Some(message) if has_control(message) => refuse(UNSUPPORTED),
        Some(message) => {
            // SAFETY: the program describes its buffers truly.
            let received = unsafe { Transfer::Read.call(fd, message.msg_iov, message.msg_iovlen, flags) };
            if received >= 0 {
                (message.msg_namelen, message.msg_controllen, message.msg_flags) = (0, 0, 0);
            }
            received
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsend(fd: c_int, buffer: *const c_void, length: usize, flags: c_int) -> ssize_t {
    // SAFETY: the program gives that many bytes.
    unsafe { Transfer::Write.call(fd, &vector(buffer, length), 1, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rwrite(fd: c_int, buffer: *const c_void, length: usize) -> ssize_t {
    // SAFETY: the program gives that many bytes.
    unsafe { Transfer::Write.call(fd, &vector(buffer, length), 1, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rwritev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t {
    // SAFETY: the program describes its buffers truly.
    unsafe { Transfer::Write.call(fd, vectors, count, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsendto(
    fd: c_int,
    buffer: *const c_void,
    length: usize,
    flags: c_int,
    peer: *const sockaddr,
    peer_length: socklen_t,
) -> ssize_t {
    if !peer.is_null() || peer_length != 0 {
        return entry::returning(-1, |_| table::socket(fd).and(Err(Errno(libc::EISCONN))));
    }
    // SAFETY: the program gives that many bytes.
    unsafe { Transfer::Write.call(fd, &vector(buffer, length), 1, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsendmsg(fd: c_int, message: Option<&msghdr>, flags: c_int) -> ssize_t {
    match message {
        None => refuse(BAD_POINTER),
        Some(message) if has_control(message) => refuse(UNSUPPORTED),
        // SAFETY: the program describes its buffers truly.
        Some(message) => unsafe { Transfer::Write.call(fd, message.msg_iov, message.msg_iovlen, flags) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn riowrite(
    fd: c_int,
    buffer: *const c_void,
    length: usize,
    offset: off_t,
    flags: c_int,
) -> usize {
    entry::returning(usize::MAX, |caller| {
        let source = vector(buffer, length);
        // SAFETY: the program gives that many bytes.
        let buffers = unsafe { Buffers::new(&source, 1) }?;
        match (Transfer::WriteMapped { offset: offset as u64 }).run(caller, fd, buffers, flags) {
            // Nothing is mapped there. To programs that is a write of no bytes, not a failure.
            Err(INVALID) => {
                INVALID.set();
                Ok(0)
            }
            outcome => outcome,
        }
    })
}
