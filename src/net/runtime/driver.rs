//! The process's event thread.
//!
//! It fetches the connection manager's events for every listener and connection, and keeps their
//! timers. So a disconnect is answered even if the application is busy, and a connection needs no
//! channel of its own. Data never passes through it. It ends a second after its last user.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};

use super::park::Wakeup;
use super::{Handler, Mailbox};
use crate::cm::{EventChannel, Events, Identifier};
use crate::deadline::{self, Deadline};
use crate::process::{Epoch, ProcessLocal};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

const START: &str = "start the event thread";

/// Long enough that a client who connects again and again keeps one thread.
const LINGER: Duration = Duration::from_secs(1);

/// Keeps the thread running.
#[derive(Debug)]
pub struct Driver(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    channel: EventChannel,
    wakeup: Wakeup,
    epoch: Epoch,
    agenda: Mutex<Agenda>,
}

#[derive(Debug, Default)]
struct Agenda {
    users: usize,
    idle_since: Option<Instant>,
    /// It takes no new users.
    is_retired: bool,
    timers: BTreeMap<(Instant, u64), Waker>,
    timers_set: u64,
    /// When the thread will next look at this, even if no event comes.
    wakes_at: Option<Instant>,
    /// They have no deadline, so they are told if the channel breaks.
    listeners: Vec<Weak<dyn Handler>>,
}

impl Driver {
    /// Runs `create` on the channel of the current thread of events, starting one if need be.
    pub fn create_id(create: impl Fn(&EventChannel) -> Result<Identifier>) -> Result<(Self, Identifier)> {
        let driver = Self::current()?;
        match create(&driver.0.channel) {
            // After a setuid, a channel opened now works.
            Err(error) if error.kind() == ErrorKind::ProcessChanged => {
                driver.0.agenda.lock().is_retired = true;
                let driver = Self::current()?;
                create(&driver.0.channel).map(|id| (driver, id))
            }
            outcome => outcome.map(|id| (driver, id)),
        }
    }

    pub fn current() -> Result<Self> {
        static CURRENT: ProcessLocal<Mutex<Weak<Shared>>> = ProcessLocal::new();
        let mut current = CURRENT.get().lock();
        if let Some(shared) = current.upgrade() {
            let mut agenda = shared.agenda.lock();
            if !agenda.is_retired {
                (agenda.users, agenda.idle_since) = (agenda.users + 1, None);
                return Ok(Self(Arc::clone(&shared)));
            }
        }
        let shared = Arc::new(Shared {
            channel: EventChannel::open()?,
            wakeup: Wakeup::new().map_err(|errno| Error::os(START, errno as i32))?,
            epoch: Epoch::current(),
            agenda: Mutex::new(Agenda { users: 1, ..Agenda::default() }),
        });
        let for_thread = Arc::clone(&shared);
        super::spawn("ucma-events", move || for_thread.run()).map_err(|error| {
            Error::io(START, error).because(ErrorKind::ResourceExhausted, "the process cannot start a thread")
        })?;
        *current = Arc::downgrade(&shared);
        Ok(Self(shared))
    }

    /// Whether this came through a fork, which the thread did not.
    pub fn is_inherited(&self) -> bool {
        self.0.epoch.is_inherited()
    }

    /// Wakes `waker` on the event thread at the deadline, unless the timer is dropped first.
    pub fn wake_at(&self, deadline: Deadline, waker: Waker) -> Option<Timer> {
        let mut agenda = self.0.agenda.lock();
        agenda.timers_set += 1;
        let key = (deadline.0?, agenda.timers_set);
        agenda.timers.insert(key, waker.clone());
        self.0.look_again_by(&mut agenda, key.0);
        Some(Timer { driver: Arc::clone(&self.0), key, waker })
    }

    pub fn watch_over(&self, listener: Weak<dyn Handler>) {
        let listeners = &mut self.0.agenda.lock().listeners;
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }
}

impl Clone for Driver {
    fn clone(&self) -> Self {
        self.0.agenda.lock().users += 1;
        Self(Arc::clone(&self.0))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let mut agenda = self.0.agenda.lock();
        agenda.users -= 1;
        if agenda.users == 0 {
            let now = *agenda.idle_since.insert(Instant::now());
            self.0.look_again_by(&mut agenda, now + LINGER);
        }
    }
}

impl Shared {
    fn look_again_by(&self, agenda: &mut Agenda, when: Instant) {
        if agenda.wakes_at.is_none_or(|planned| when < planned) {
            agenda.wakes_at = Some(when);
            self.wakeup.ring();
        }
    }

    fn run(&self) {
        let (mut events, mut due) = (Events::new(), Vec::new());
        let mut channel_works = true;
        while let Some(deadline) = self.plan(&mut due) {
            due.drain(..).for_each(super::wake);
            let mut fds =
                [self.wakeup.as_fd(), self.channel.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            // A failure is a passing lack of memory, and the same as a spurious wake-up.
            let _ = deadline::poll(&mut fds[..1 + usize::from(channel_works)], deadline.remaining());
            let [was_rung, has_events] = fds.map(|fd| fd.any() == Some(true));
            if was_rung {
                self.wakeup.reset();
            }
            if has_events && let Err(error) = self.channel.fetch(&mut events, Some(Duration::ZERO)) {
                channel_works = false;
                self.give_up(&error);
            }
            events.by_ref().for_each(Mailbox::dispatch);
        }
    }

    /// Collects the timers that are due, and says how long to sleep; `None` ends the thread.
    fn plan(&self, due: &mut Vec<Waker>) -> Option<Deadline> {
        let (now, mut agenda) = (Instant::now(), self.agenda.lock());
        while let Some(timer) = agenda.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            due.push(timer.remove());
        }
        let retires_at = agenda.idle_since.map(|since| since + LINGER);
        if retires_at.is_some_and(|when| when <= now) {
            agenda.is_retired = true;
            return None;
        }
        // Keeping the plan of a cancelled timer saves the next one from having to wake this thread.
        let planned = agenda.wakes_at.filter(|&when| when > now);
        let first_timer = agenda.timers.first_key_value().map(|((when, _), _)| *when);
        agenda.wakes_at = [planned, first_timer, retires_at].into_iter().flatten().min();
        Some(Deadline(agenda.wakes_at))
    }

    fn give_up(&self, error: &Error) {
        let listeners = {
            let mut agenda = self.agenda.lock();
            agenda.is_retired = true;
            std::mem::take(&mut agenda.listeners)
        };
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.fail(error.clone()));
    }
}

/// A pending wake-up. Dropping it cancels that.
#[derive(Debug)]
pub struct Timer {
    driver: Arc<Shared>,
    key: (Instant, u64),
    waker: Waker,
}

impl Timer {
    pub fn wakes(&self, waker: &Waker) -> bool {
        self.waker.will_wake(waker)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if !self.driver.epoch.is_inherited() {
            self.driver.agenda.lock().timers.remove(&self.key);
        }
    }
}
