//! Opening sockets, connecting them and shutting them down, and their addresses.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown};
use std::task::Waker;
use std::time::Duration;

use libc::{sockaddr, socklen_t};
use ucma::Address;
use ucma::internal::abi::{decode_sockaddr, encode_sockaddr};
use ucma::internal::stream::{Backlog, Bound, Connecting, Watch};

use super::preferences::Defaults;
use super::state::{Rsocket, SocketState, Stage, has_client};
use super::table::{self, Descriptor, ReservedFd};
use super::wait::{self, Limit, PollSet};
use super::{BAD_POINTER, NOT_CONNECTED, UNSUPPORTED, WOULD_BLOCK, preload};
use crate::abi::AF_IB;
use crate::device;
use crate::entry::{self, Errno, INVALID, Result, keeping};

const BAD_FAMILY: Errno = Errno(libc::EAFNOSUPPORT);

/// rdma-core connects every client ahead of `raccept`, so programs get by with a backlog of 1.
const MIN_BACKLOG: c_int = 128;

/// As long as a close waits.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[unsafe(no_mangle)]
extern "C" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    entry::returning(-1, |_| {
        let wildcard = match domain {
            libc::AF_INET => Address::from((Ipv4Addr::UNSPECIFIED, 0)),
            libc::AF_INET6 => Address::from((Ipv6Addr::UNSPECIFIED, 0)),
            AF_IB => return Err(BAD_FAMILY),
            _ => return Err(UNSUPPORTED),
        };
        let flags = kind & (libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        if flags != 0 && preload::needs_flags_refused() {
            return Err(UNSUPPORTED);
        }
        match (kind & !flags, protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {}
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => return Err(Errno(libc::ESOCKTNOSUPPORT)),
            _ => return Err(UNSUPPORTED),
        }
        // The preload library falls back to TCP when this fails.
        device::require_any()?;
        let socket = Rsocket::new(Stage::Fresh, wildcard, Defaults::get().preferences.clone(), flags);
        Ok(ReservedFd::new()?.fill(Descriptor::Socket(socket)))
    })
}

impl SocketState {
    fn bind(&mut self, address: Address) -> Result<()> {
        if !matches!(self.stage, Stage::Fresh) {
            return Err(INVALID);
        }
        let bound = Bound::new(address, &self.preferences.config())?;
        (self.local, self.stage) = (bound.local_addr(), Stage::Bound(bound));
        Ok(())
    }

    fn listen(&mut self, backlog: c_int) -> Result<()> {
        self.preferences.backlog = backlog.max(MIN_BACKLOG).cast_unsigned();
        match &self.stage {
            Stage::Listening(listener) => return Ok(listener.reconfigure(&self.preferences.config())?),
            Stage::Fresh => self.bind(self.local)?,
            _ => {}
        }
        match Backlog::listen(self.take_bound()?.ok_or(INVALID)?, &self.preferences.config()) {
            Ok(listener) => self.stage = Stage::Listening(listener),
            Err(error) => {
                // The failure cost it its address. If that is gone for now, the next listen asks again.
                let _ = self.bind(self.local);
                return Err(error.into());
            }
        }
        Ok(())
    }

    fn check_route(&self, peer: Address) -> Result<()> {
        // Binding to an interface's address has chosen the device.
        let has_device = self.local.as_socket_addr().is_some_and(|local| !preload::is_loopback(local));
        if has_device {
            return Ok(());
        }
        preload::check_loopback(peer)?;
        if self.is_nonblocking() { preload::check_route(peer) } else { Ok(()) }
    }

    fn watch_flush(&self, waker: &Waker) -> Result<Option<Watch>> {
        match &self.stage {
            Stage::Connected(stream) => Ok(Some(stream.watch_flush(waker)?)),
            _ => Ok(None),
        }
    }

    /// The next client's descriptor and address.
    fn accept(&self) -> Result<Option<(c_int, Address)>> {
        let Stage::Listening(backlog) = &self.stage else { return Err(INVALID) };
        if !has_client(backlog) {
            return Ok(None);
        }
        // First, so that the client stays in the queue if there is no descriptor for it.
        let reserved = ReservedFd::new()?;
        let Some(stream) = backlog.try_accept()? else { return Ok(None) };
        let (local, peer) = (stream.local_addr(), stream.peer_addr());
        stream.set_keep_alive(self.preferences.keep_alive_interval())?;
        let socket = Rsocket::new(Stage::Connected(stream), local, self.preferences.clone(), 0);
        Ok(Some((reserved.fill(Descriptor::Socket(socket)), peer)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rbind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: the program gives that many bytes.
    entry::status(|_| table::socket(fd)?.lock()?.bind(unsafe { load_address(address, length) }?))
}

#[unsafe(no_mangle)]
extern "C" fn rlisten(fd: c_int, backlog: c_int) -> c_int {
    entry::status(|_| {
        let socket = table::socket(fd)?;
        socket.lock()?.listen(backlog)?;
        socket.waiters.wake_all();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn raccept(fd: c_int, address: *mut sockaddr, length: Option<&mut socklen_t>) -> c_int {
    entry::returning(-1, |caller| {
        let (client, peer) = keeping(table::socket(fd)?, |socket| {
            let look = || {
                let state = socket.lock()?;
                match state.accept()? {
                    None if state.is_nonblocking() => Err(WOULD_BLOCK),
                    outcome => Ok(outcome),
                }
            };
            let watch = |sleep: &mut PollSet| socket.watch_events(sleep, libc::POLLIN);
            wait::until(caller, Limit::Restartable, look, watch)?.ok_or(WOULD_BLOCK)
        })?;
        // SAFETY: the program gives that much room. It need not ask for the address.
        let _ = unsafe { store_address(peer, address, length) };
        Ok(client)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rconnect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    const IN_PROGRESS: Errno = Errno(libc::EINPROGRESS);
    entry::status(|caller| {
        keeping(table::socket(fd)?, |socket| {
            // SAFETY: the program gives that many bytes.
            let peer = unsafe { load_address(address, length) }?;
            if socket.start_connecting(peer)? && socket.lock()?.is_nonblocking() {
                return Err(IN_PROGRESS);
            }
            let look = || {
                let mut state = socket.lock()?;
                match state.stream()?.map(drop) {
                    None if state.is_nonblocking() => Err(IN_PROGRESS),
                    outcome => Ok(outcome),
                }
            };
            let watch =
                |sleep: &mut PollSet| socket.watch(sleep, |state, waker| state.watch_stage(waker, |_| true));
            wait::until(caller, Limit::Restartable, look, watch)?.ok_or(IN_PROGRESS)
        })
    })
}

impl Rsocket {
    /// Tells whether this is the first attempt. Programs repeat the call to learn the outcome of that.
    fn start_connecting(&self, peer: Address) -> Result<bool> {
        let mut state = self.lock()?;
        if matches!(state.stage, Stage::Connecting(_) | Stage::Connected(_) | Stage::Failed(_)) {
            return Ok(false);
        }
        let from = state.take_bound()?;
        let checked = state.check_route(peer);
        state.stage = match checked {
            Ok(()) => Stage::Connecting(Connecting::start(from, peer, &state.preferences.config())),
            Err(_) => Stage::Failed(None),
        };
        drop(state);
        self.waiters.wake_all();
        checked.map(|()| true)
    }
}

#[unsafe(no_mangle)]
extern "C" fn rshutdown(fd: c_int, how: c_int) -> c_int {
    entry::status(|caller| {
        keeping(table::socket(fd)?, |socket| {
            let how = match how {
                libc::SHUT_RD => Shutdown::Read,
                libc::SHUT_WR => Shutdown::Write,
                libc::SHUT_RDWR => Shutdown::Both,
                _ => return Err(INVALID),
            };
            match &socket.lock()?.stage {
                Stage::Connected(stream) => stream.shutdown(how)?,
                _ => return Ok(()),
            }
            if how == Shutdown::Read {
                return Ok(());
            }
            // Programs exit straight after this, and nothing sends for a process that is gone.
            let look = || {
                let Ok(state) = socket.lock() else { return Ok(Some(())) };
                Ok(state.watch_flush(Waker::noop())?.is_none_or(|watch| watch.is_ready()).then_some(()))
            };
            let watch = |sleep: &mut PollSet| socket.watch(sleep, SocketState::watch_flush);
            wait::until(caller, Limit::Uninterruptible(FLUSH_TIMEOUT), look, watch).map(drop)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetsockname(
    fd: c_int,
    address: *mut sockaddr,
    length: Option<&mut socklen_t>,
) -> c_int {
    // SAFETY: the program gives that much room.
    entry::status(|_| unsafe { store_address(table::socket(fd)?.lock()?.local, address, length) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rgetpeername(
    fd: c_int,
    address: *mut sockaddr,
    length: Option<&mut socklen_t>,
) -> c_int {
    // SAFETY: the program gives that much room.
    entry::status(|_| unsafe { store_address(peer_of(fd)?, address, length) })
}

pub fn peer_of(fd: c_int) -> Result<Address> {
    match &table::socket(fd)?.lock()?.stage {
        Stage::Connected(stream) => Ok(stream.peer_addr()),
        _ => Err(NOT_CONNECTED),
    }
}

/// # Safety
/// `address` is null or leads to `length` bytes.
unsafe fn load_address(address: *const sockaddr, length: socklen_t) -> Result<Address> {
    if address.is_null() {
        return Err(BAD_POINTER);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { entry::bytes(address, (length as usize).min(size_of::<libc::sockaddr_in6>())) };
    match libc::sa_family_t::from_ne_bytes(*bytes.first_chunk().ok_or(INVALID)?).into() {
        libc::AF_INET | libc::AF_INET6 => decode_sockaddr(bytes).ok_or(INVALID),
        _ => Err(BAD_FAMILY),
    }
}

/// Stores as much as fits, and the whole length.
///
/// # Safety
/// `to` is null or has room for `length` bytes.
pub unsafe fn store_address(
    address: Address,
    to: *mut sockaddr,
    length: Option<&mut socklen_t>,
) -> Result<()> {
    let length = length.filter(|length| **length == 0 || !to.is_null()).ok_or(BAD_POINTER)?;
    let (bytes, whole) = encode_sockaddr(address);
    // SAFETY: the caller's promise. Copying nothing is fine with any pointer.
    unsafe { to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), (*length).min(whole.into()) as usize) };
    *length = whole.into();
    Ok(())
}
