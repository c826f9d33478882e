//! The one place where a socket call sleeps, is interrupted or is cancelled.

use std::cell::RefCell;
use std::ffi::{c_int, c_short};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use libc::pollfd;
use ucma::internal::stream::{Parker, Watch};

use super::preferences::Defaults;
use super::signals::{self, Mask};
use crate::entry::{Caller, Errno, Result, keeping};

/// With no descriptor to spare, a thread cannot be woken, and looks this often instead.
const NAP: Duration = Duration::from_millis(5);

/// What ends a wait, other than its outcome.
#[derive(Clone, Copy)]
pub enum Limit {
    /// A signal whose handler does not restart calls, as for `read`.
    Restartable,
    /// Any handled signal, or the timeout, as for `poll`.
    Interruptible(Option<Duration>),
    /// Only the timeout.
    Uninterruptible(Duration),
}

impl Limit {
    /// A negative timeout is none.
    pub fn milliseconds(timeout: c_int) -> Self {
        Self::Interruptible(u64::try_from(timeout).ok().map(Duration::from_millis))
    }

    pub fn timeout(self) -> Option<Duration> {
        match self {
            Self::Restartable => None,
            Self::Interruptible(timeout) => timeout,
            Self::Uninterruptible(timeout) => Some(timeout),
        }
    }

    fn survives_a_signal(self, mask: &Mask) -> bool {
        match self {
            Self::Restartable => mask.all_handlers_restart(),
            Self::Interruptible(_) => false,
            Self::Uninterruptible(_) => true,
        }
    }
}

/// Repeats `look` until it gives a value, or gives `None` at the timeout. Before each sleep, `watch` names
/// what may change the answer.
///
/// The thread may be cancelled in here, so the closures and their callers must own nothing.
pub fn until<T: Copy>(
    caller: Caller,
    limit: Limit,
    mut look: impl FnMut() -> Result<Option<T>>,
    mut watch: impl FnMut(&mut PollSet) -> Result<()>,
) -> Result<Option<T>> {
    let first = look()?;
    if first.is_some() || limit.timeout() == Some(Duration::ZERO) {
        return Ok(first);
    }
    let start = Instant::now();
    let time_left = || limit.timeout().map(|timeout| timeout.saturating_sub(start.elapsed()));
    let polling_time = Defaults::get().polling_time.min(limit.timeout().unwrap_or(Duration::MAX));
    while start.elapsed() < polling_time {
        if let Some(value) = look()? {
            return Ok(Some(value));
        }
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "it is what `keeping` takes")]
    let sleep = Arc::new(RefCell::new(PollSet::new()));
    let mut sleep_until_done = |sleep: &RefCell<PollSet>, mask: &Mask| {
        let poll = |fds, timeout| {
            // SAFETY: the entries are none, or the sleep's, which nothing touches meanwhile.
            match unsafe { cancellable_poll(caller, fds, timeout, Some(mask)) } {
                Err(Errno(libc::EINTR)) if limit.survives_a_signal(mask) => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        loop {
            watch(&mut sleep.borrow_mut())?;
            let plan = sleep.borrow_mut().plan(time_left());
            let slept = plan.map_or(Ok(()), |(fds, timeout)| poll(fds, timeout));
            sleep.borrow_mut().finish();
            slept?;
            let value = look()?;
            if value.is_some() || time_left() == Some(Duration::ZERO) {
                return Ok(value);
            }
            // A poll lets signals in only if nothing is ready, which a busy peer can put off indefinitely.
            poll(ptr::from_mut::<[pollfd]>(&mut []), Some(Duration::ZERO))?;
        }
    };
    signals::held(|mask| keeping(sleep, |sleep| sleep_until_done(sleep, mask)))
}

/// What ends one sleep.
pub struct PollSet {
    parker: Parker,
    /// Each with the place of its descriptor in `fds`.
    watches: Vec<(Watch, Option<usize>)>,
    fds: Vec<pollfd>,
}

impl PollSet {
    fn new() -> Self {
        Self { parker: Parker::of_this_thread(), watches: Vec::new(), fds: Vec::new() }
    }

    pub fn waker(&self) -> Waker {
        self.parker.waker()
    }

    pub fn add(&mut self, watch: Watch) {
        let place = watch.fd().map(|fd| self.add_descriptor(fd.as_raw_fd(), libc::POLLIN));
        self.watches.push((watch, place));
    }

    pub fn add_descriptor(&mut self, fd: c_int, events: c_short) -> usize {
        self.fds.push(pollfd { fd, events, revents: 0 });
        self.fds.len() - 1
    }

    /// What to poll and for how long, unless something is ready already.
    fn plan(&mut self, timeout: Option<Duration>) -> Option<(*mut [pollfd], Option<Duration>)> {
        let wakeup = self.parker.fd().map(|fd| fd.as_raw_fd());
        self.add_descriptor(wakeup.unwrap_or(-1), libc::POLLIN);
        let timeout = if wakeup.is_some() { timeout } else { Some(timeout.unwrap_or(NAP).min(NAP)) };
        let is_ready = self.watches.iter().any(|(watch, _)| watch.is_ready());
        (!is_ready).then_some((ptr::from_mut(self.fds.as_mut_slice()), timeout))
    }

    fn finish(&mut self) {
        if self.fds.last().is_some_and(|wakeup| wakeup.revents != 0) {
            self.parker.reset();
        }
        for (watch, place) in self.watches.drain(..) {
            if place.is_some_and(|place| self.fds[place].revents != 0) {
                watch.notified();
            }
        }
        self.fds.clear();
    }
}

/// `ppoll`, which unlike `poll` is not intercepted by `librspreload.so`.
///
/// # Safety
/// `fds` can be read and written.
pub unsafe fn cancellable_poll(
    caller: Caller,
    fds: *mut [pollfd],
    timeout: Option<Duration>,
    mask: Option<&Mask>,
) -> Result<usize> {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mask = mask.map_or(ptr::null(), |mask| &raw const mask.0);
    caller.cancellable(|| {
        // SAFETY: the caller's promise, and the timeout and the mask outlive the call.
        let ready = unsafe { libc::ppoll(fds.cast(), fds.len() as libc::nfds_t, timeout, mask) };
        usize::try_from(ready).map_err(|_| Errno::last())
    })
}
