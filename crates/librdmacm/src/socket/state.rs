//! A socket, and the stages of its life.

use std::ffi::{c_int, c_short};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM};
use ucma::Address;
use ucma::internal::stream::{Backlog, Bound, Connecting, Mapping, Readiness, Socket, Waiters, Watch};

use super::preferences::Preferences;
use super::wait::PollSet;
use super::{BAD_DESCRIPTOR, NOT_CONNECTED};
use crate::entry::{Errno, INVALID, Result, lock};

pub const READABLE: c_short = POLLIN | POLLRDNORM;
pub const WRITABLE: c_short = POLLOUT | POLLWRNORM;

pub struct Rsocket {
    state: Mutex<SocketState>,
    /// Woken when a call changes the stage or gives up its turn.
    pub waiters: Arc<Waiters>,
}

pub struct SocketState {
    pub stage: Stage,
    /// The family's wildcard, until it is bound or connected.
    pub local: Address,
    pub preferences: Preferences,
    pub status_flags: c_int,
    pub descriptor_flags: c_int,
    /// The threads that are in the middle of a read and of a write, whose bytes must stay together.
    pub turns: [Option<libc::pthread_t>; 2],
    pub mapped: Vec<Mapped>,
    /// `SO_ERROR` tells of a broken stream once.
    has_told_of_breakage: bool,
}

/// A buffer given to `riomap`.
pub struct Mapped {
    /// Its address and length.
    pub buffer: (usize, usize),
    /// `None` if it is only a source: `riowrite` copies, so that needs no registration.
    pub mapping: Option<Mapping>,
}

pub enum Stage {
    Fresh,
    Bound(Bound),
    Listening(Backlog),
    Connecting(Connecting),
    Connected(Socket),
    /// It is good only for closing. The cause stays until a call has reported it.
    Failed(Option<Errno>),
    Closed,
}

impl Rsocket {
    /// `flags` are those of a socket's type.
    pub fn new(stage: Stage, local: Address, preferences: Preferences, flags: c_int) -> Arc<Self> {
        let state = SocketState {
            stage,
            local,
            preferences,
            status_flags: if flags & libc::SOCK_NONBLOCK != 0 { libc::O_NONBLOCK } else { 0 },
            descriptor_flags: if flags & libc::SOCK_CLOEXEC != 0 { libc::FD_CLOEXEC } else { 0 },
            turns: [None; 2],
            mapped: Vec::new(),
            has_told_of_breakage: false,
        };
        Arc::new(Self { state: Mutex::new(state), waiters: Arc::default() })
    }

    /// The state, with the outcome of a connect taken in. It fails once the socket is closed.
    pub fn lock(&self) -> Result<MutexGuard<'_, SocketState>> {
        let mut state = lock(&self.state);
        match &state.stage {
            Stage::Closed => return Err(BAD_DESCRIPTOR),
            Stage::Connecting(connecting) => match connecting.try_finish() {
                Some(Ok(stream)) => state.begin(stream),
                Some(Err(error)) => state.stage = Stage::Failed(Some(error.into())),
                None => {}
            },
            _ => {}
        }
        Ok(state)
    }

    /// Fails the calls that are blocked on it, and waits for what was written to reach the peer.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        let (stage, mapped) = (mem::replace(&mut state.stage, Stage::Closed), mem::take(&mut state.mapped));
        drop(state);
        self.waiters.wake_all();
        // In this order, or a write of the peer's could break the stream before it is flushed.
        drop(stage);
        drop(mapped);
    }

    /// What `poll` reports to a caller who asks for `events`.
    pub fn poll(&self, events: c_short) -> c_short {
        let Ok(state) = self.lock() else { return POLLNVAL };
        let all = match &state.stage {
            Stage::Listening(backlog) if has_client(backlog) => READABLE,
            Stage::Connected(stream) => poll_stream(stream, events).unwrap_or(POLLERR),
            Stage::Failed(_) => READABLE | WRITABLE | POLLERR,
            _ => 0,
        };
        all & (events | POLLERR | POLLHUP)
    }

    /// Ends `sleep` when [`Self::poll`] may have something to report.
    pub fn watch_events(&self, sleep: &mut PollSet, events: c_short) -> Result<()> {
        let is_wanted = |now| events_of(now) & (events | POLLERR | POLLHUP) != 0;
        self.watch(sleep, |state, waker| match state.stage {
            Stage::Listening(_) if events & READABLE == 0 => Ok(None),
            _ => state.watch_stage(waker, is_wanted),
        })
    }

    /// Ends `sleep` when the socket's waiters are woken, or the watch that `more` gives is.
    pub fn watch(
        &self,
        sleep: &mut PollSet,
        more: impl FnOnce(&SocketState, &Waker) -> Result<Option<Watch>>,
    ) -> Result<()> {
        let (state, waker) = (self.lock(), sleep.waker());
        let is_over = state.as_ref().map_or(true, |state| matches!(state.stage, Stage::Failed(_)));
        sleep.add(Watch::unless(is_over, &self.waiters, &waker));
        if let Ok(state) = state
            && let Some(watch) = more(&state, &waker)?
        {
            sleep.add(watch);
        }
        Ok(())
    }
}

impl SocketState {
    fn begin(&mut self, stream: Socket) {
        // It may have been set during the handshake. This fails only in a forked child.
        let _ = stream.set_keep_alive(self.preferences.keep_alive_interval());
        (self.local, self.stage) = (stream.local_addr(), Stage::Connected(stream));
    }

    pub fn is_nonblocking(&self) -> bool {
        self.status_flags & libc::O_NONBLOCK != 0
    }

    /// The stream, or `None` while it is connecting.
    pub fn stream(&mut self) -> Result<Option<&Socket>> {
        match &mut self.stage {
            Stage::Connected(stream) => Ok(Some(stream)),
            Stage::Connecting(_) => Ok(None),
            Stage::Failed(cause) => Err(cause.take().unwrap_or(NOT_CONNECTED)),
            _ => Err(NOT_CONNECTED),
        }
    }

    /// Takes the address of a socket that is about to listen or connect, if it has one.
    pub fn take_bound(&mut self) -> Result<Option<Bound>> {
        match mem::replace(&mut self.stage, Stage::Fresh) {
            Stage::Fresh => Ok(None),
            Stage::Bound(bound) => Ok(Some(bound)),
            other => {
                self.stage = other;
                Err(INVALID)
            }
        }
    }

    /// `SO_ERROR`.
    pub fn take_error(&mut self) -> Option<Errno> {
        match &mut self.stage {
            Stage::Failed(cause) => cause.take(),
            Stage::Connected(stream) => {
                let error = stream.error()?;
                (!mem::replace(&mut self.has_told_of_breakage, true)).then(|| error.into())
            }
            _ => None,
        }
    }

    /// Watches for a client, for the end of a connect, or for a readiness of the stream that `is_wanted`.
    pub fn watch_stage(&self, waker: &Waker, is_wanted: impl Fn(Readiness) -> bool) -> Result<Option<Watch>> {
        Ok(match &self.stage {
            Stage::Listening(backlog) => Some(backlog.watch(waker)?),
            Stage::Connecting(connecting) => Some(connecting.watch(waker)?),
            Stage::Connected(stream) => Some(stream.watch(waker, is_wanted)?),
            _ => None,
        })
    }
}

/// Whether an accept has an outcome at once.
pub fn has_client(backlog: &Backlog) -> bool {
    backlog.watch(Waker::noop()).map_or(true, |watch| watch.is_ready())
}

fn poll_stream(stream: &Socket, asked: c_short) -> Result<c_short> {
    let mut events = events_of(stream.readiness()?);
    if events & POLLERR != 0 && stream.is_disconnected() {
        events &= !POLLERR;
    }
    // Programs give up at a hang-up, so it waits until they have read the peer's last bytes.
    if events & POLLHUP != 0 && asked & READABLE != 0 && stream.available()? > 0 {
        events &= !POLLHUP;
    }
    Ok(events)
}

fn events_of(now: Readiness) -> c_short {
    let conditions = [
        (now.readable, READABLE),
        (now.writable, WRITABLE),
        (now.read_closed, POLLRDHUP),
        (now.read_closed && now.write_closed, POLLHUP),
        (now.failed, POLLERR),
    ];
    conditions.into_iter().filter(|&(holds, _)| holds).fold(0, |all, (_, events)| all | events)
}
