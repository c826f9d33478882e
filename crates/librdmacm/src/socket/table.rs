//! Which descriptors are ours.
//!
//! Each is a real descriptor that does nothing but keep its number from being given to a file.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use ucma::internal::Epoch;

use super::epoll::Epoll;
use super::state::Rsocket;
use super::{BAD_DESCRIPTOR, INHERITED};
use crate::entry::{self, Errno, Result};

#[derive(Clone)]
pub enum Descriptor {
    Socket(Arc<Rsocket>),
    Epoll(Arc<Epoll>),
}

type Table = Vec<Option<(Epoch, Descriptor)>>;

static TABLE: RwLock<Table> = RwLock::new(Vec::new());

fn write() -> RwLockWriteGuard<'static, Table> {
    TABLE.write().unwrap_or_else(PoisonError::into_inner)
}

/// Takes over the result of a call that opens a descriptor.
///
/// # Safety
/// `fd` is negative, or open and nobody else's.
pub unsafe fn opened(fd: c_int) -> Result<OwnedFd> {
    // SAFETY: the caller's promise.
    if fd < 0 { Err(Errno::last()) } else { Ok(unsafe { OwnedFd::from_raw_fd(fd) }) }
}

/// A descriptor that stands for nothing yet.
pub struct ReservedFd(OwnedFd);

impl ReservedFd {
    pub fn new() -> Result<Self> {
        hold_across_forks();
        // SAFETY: the call takes no pointer, and its result is new.
        unsafe { opened(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }.map(Self)
    }

    pub fn fill(self, object: Descriptor) -> c_int {
        let (fd, mut table) = (self.0.into_raw_fd(), write());
        let length = table.len().max(fd as usize + 1);
        table.resize_with(length, || None);
        // There is one if the program ended it with `close` instead of `rclose`.
        let previous = table[fd as usize].replace((Epoch::current(), object));
        drop(table);
        previous.into_iter().for_each(end);
        fd
    }
}

/// `None` for an ordinary descriptor, and an error for one that came through a fork.
pub fn find(fd: c_int) -> Result<Option<Descriptor>> {
    let table = TABLE.read().unwrap_or_else(PoisonError::into_inner);
    match usize::try_from(fd).ok().and_then(|fd| table.get(fd)?.as_ref()) {
        Some((epoch, _)) if epoch.is_inherited() => Err(INHERITED),
        found => Ok(found.map(|(_, object)| object.clone())),
    }
}

pub fn socket(fd: c_int) -> Result<Arc<Rsocket>> {
    match find(fd)? {
        Some(Descriptor::Socket(socket)) => Ok(socket),
        _ => Err(BAD_DESCRIPTOR),
    }
}

fn end((epoch, object): (Epoch, Descriptor)) {
    match object {
        // It is the parent's, and its locks may be held by threads that do not exist here.
        _ if epoch.is_inherited() => std::mem::forget(object),
        Descriptor::Socket(socket) => socket.close(),
        Descriptor::Epoll(epoll) => epoll.close(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn rclose(fd: c_int) -> c_int {
    entry::status(|_| {
        let removed = usize::try_from(fd).ok().and_then(|fd| write().get_mut(fd)?.take());
        end(removed.ok_or(BAD_DESCRIPTOR)?);
        // SAFETY: the descriptor was the table's, and only one caller can have removed it.
        unsafe { libc::close(fd) };
        Ok(())
    })
}

/// A child has to find the table whole and unlocked, to close what it inherits and to open more.
fn hold_across_forks() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    thread_local! {
        // With no destructor, it can be reached at any point of a thread's life.
        static HELD: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, Table>>>> = const { Cell::new(None) };
    }
    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(write())));
    }
    extern "C" fn after() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    if !IS_REGISTERED.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers only take and release a lock, and the library is never unloaded.
        let failed = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
        IS_REGISTERED.store(failed == 0, Ordering::Relaxed);
    }
}
