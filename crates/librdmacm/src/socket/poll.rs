//! `rpoll` and `rselect`, over rsockets and ordinary descriptors.

use std::cell::RefCell;
use std::ffi::{c_int, c_short, c_ulong};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, fd_set, pollfd};

use super::state::Rsocket;
use super::table::{self, Descriptor};
use super::wait::{self, Limit, PollSet, cancellable_poll};
use super::{BAD_DESCRIPTOR, BAD_POINTER};
use crate::entry::{self, Caller, INVALID, Result, keeping};

/// The kernel's default ceiling for a process's descriptors.
const MAX_ENTRIES: usize = 1 << 20;

/// What an entry stood for when the call began. A number that is closed and reused meanwhile is not followed.
enum Target {
    Socket(Arc<Rsocket>),
    /// The next of [`Targets::ordinary`].
    Ordinary,
    /// A repoll set, or a socket that came through a fork.
    Unusable,
}

struct Targets {
    all: Vec<Target>,
    ordinary: RefCell<Vec<pollfd>>,
}

impl Targets {
    fn of(fds: &[pollfd]) -> Self {
        let mut ordinary = Vec::new();
        let target = |entry: &pollfd| match table::find(entry.fd) {
            Ok(Some(Descriptor::Socket(socket))) => Target::Socket(socket),
            Ok(Some(Descriptor::Epoll(_))) | Err(_) => Target::Unusable,
            Ok(None) => {
                ordinary.push(*entry);
                Target::Ordinary
            }
        };
        Self { all: fds.iter().map(target).collect(), ordinary: RefCell::new(ordinary) }
    }

    /// Fills in `revents`, and counts the entries that have any.
    fn look(&self, caller: Caller, fds: &mut [pollfd]) -> Result<usize> {
        let ordinary = ptr::from_mut(self.ordinary.borrow_mut().as_mut_slice());
        if !ordinary.is_empty() {
            // SAFETY: nothing else touches the entries meanwhile.
            unsafe { cancellable_poll(caller, ordinary, Some(Duration::ZERO), None) }?;
        }
        let ordinary = self.ordinary.borrow();
        let mut ordinary = ordinary.iter();
        for (entry, target) in fds.iter_mut().zip(&self.all) {
            entry.revents = match target {
                Target::Socket(socket) => socket.poll(entry.events),
                Target::Ordinary => ordinary.next().map_or(0, |polled| polled.revents),
                Target::Unusable => POLLNVAL,
            };
        }
        Ok(fds.iter().filter(|entry| entry.revents != 0).count())
    }

    fn watch(&self, sleep: &mut PollSet, fds: &[pollfd]) -> Result<()> {
        for (entry, target) in fds.iter().zip(&self.all) {
            match target {
                Target::Socket(socket) => socket.watch_events(sleep, entry.events)?,
                _ => drop(sleep.add_descriptor(entry.fd, entry.events)),
            }
        }
        Ok(())
    }
}

/// # Safety
/// `fds` can be read and written, and nothing else touches it meanwhile.
unsafe fn poll(caller: Caller, fds: *mut [pollfd], limit: Limit) -> Result<usize> {
    // SAFETY: the caller's promise. The closures below run one at a time.
    let entries = || unsafe { &mut *fds };
    if entries().iter().all(|entry| matches!(table::find(entry.fd), Ok(None))) {
        // SAFETY: the caller's promise.
        return unsafe { cancellable_poll(caller, fds, limit.timeout(), None) };
    }
    #[expect(clippy::arc_with_non_send_sync, reason = "it is what `keeping` takes")]
    let targets = Arc::new(Targets::of(entries()));
    keeping(targets, |targets| {
        let look = || Ok(Some(targets.look(caller, entries())?).filter(|&ready| ready > 0));
        Ok(wait::until(caller, limit, look, |sleep| targets.watch(sleep, entries()))?.unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rpoll(fds: *mut pollfd, count: libc::nfds_t, timeout: c_int) -> c_int {
    entry::returning(-1, |caller| {
        let fds = match count as usize {
            0 => ptr::from_mut::<[pollfd]>(&mut []),
            count if count > MAX_ENTRIES => return Err(INVALID),
            _ if fds.is_null() => return Err(BAD_POINTER),
            count => ptr::slice_from_raw_parts_mut(fds, count),
        };
        // SAFETY: the program gives that many entries.
        Ok(unsafe { poll(caller, fds, Limit::milliseconds(timeout)) }? as c_int)
    })
}

/// One of `select`'s sets. It has as many words as the program needs, whatever `FD_SETSIZE` is.
#[derive(Clone, Copy)]
struct Set {
    words: *mut c_ulong,
    event: c_short,
}

impl Set {
    /// # Safety
    /// The set is null, or reaches as far as `fd`.
    unsafe fn bit<'a>(self, fd: c_int) -> Option<(&'a mut c_ulong, c_ulong)> {
        let (word, bit) = (fd as usize / c_ulong::BITS as usize, fd as u32 % c_ulong::BITS);
        // SAFETY: the caller's promise.
        (!self.words.is_null()).then(|| (unsafe { &mut *self.words.add(word) }, 1 << bit))
    }
}

fn duration_of(timeout: &libc::timeval) -> Result<Duration> {
    let (Ok(seconds), Ok(microseconds)) = (timeout.tv_sec.try_into(), timeout.tv_usec.try_into()) else {
        return Err(INVALID);
    };
    Ok(Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rselect(
    count: c_int,
    readable: *mut fd_set,
    writable: *mut fd_set,
    exceptional: *mut fd_set,
    timeout: Option<&libc::timeval>,
) -> c_int {
    let sets = [(readable, POLLIN), (writable, POLLOUT), (exceptional, POLLPRI)]
        .map(|(set, event)| Set { words: set.cast(), event });
    // SAFETY: the program's sets reach up to `count`, and each word is let go before the next is taken.
    let bit = |set: &Set, fd| unsafe { set.bit(fd) };
    entry::returning(-1, |caller| {
        if !(0..=MAX_ENTRIES as c_int).contains(&count) {
            return Err(INVALID);
        }
        let limit = Limit::Interruptible(timeout.map(duration_of).transpose()?);
        let entry_for = |fd| {
            let asking = sets.iter().filter(|set| bit(set, fd).is_some_and(|(word, mask)| *word & mask != 0));
            pollfd { fd, events: asking.fold(0, |events, set| events | set.event), revents: 0 }
        };
        let entries: Vec<_> = (0..count).map(entry_for).filter(|entry| entry.events != 0).collect();
        #[expect(clippy::arc_with_non_send_sync, reason = "it is what `keeping` takes")]
        let entries = Arc::new(RefCell::new(entries));
        keeping(entries, |entries| {
            let fds = ptr::from_mut(entries.borrow_mut().as_mut_slice());
            // SAFETY: nothing else touches the entries meanwhile.
            unsafe { poll(caller, fds, limit) }?;
            let entries = entries.borrow();
            if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) {
                return Err(BAD_DESCRIPTOR);
            }
            let mut ready = 0;
            for entry in entries.iter() {
                for set in sets.iter().filter(|set| entry.events & set.event != 0) {
                    if entry.revents & (set.event | POLLERR | POLLHUP) != 0 {
                        ready += 1;
                    } else if let Some((word, mask)) = bit(set, entry.fd) {
                        *word &= !mask;
                    }
                }
            }
            Ok(ready)
        })
    })
}
