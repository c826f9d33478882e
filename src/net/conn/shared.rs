//! A connection as its callers and the reactor share it: the lock, and what happens when that is released.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::endpoint::Endpoint;
use super::handshake::Info;
use super::probe::ProbePlan;
use super::state::State;
use super::traffic::Traffic;
use crate::cm::{self, EventChannel, EventKind};
use crate::net::config::Config;
use crate::net::proto::lifecycle::{self, Event};
use crate::net::proto::messages::Role;
use crate::net::reactor::{
    Descriptor, Executor, Interest, Reactor, Route, Runtime, Source, Waiters, is_exit_a_panic, isolate,
    yield_to_exit,
};
use crate::net::stats::{Accepted, Counted, Stats};
use crate::process::Epoch;
use crate::sync::{Guard, Mutex};
use crate::verbs::{ProtectionDomain, deferral};
use crate::{Address, Error, Result};

/// How long an exit waits for the goodbye of a connection that has delivered all else.
const GOODBYE_AT_EXIT: Duration = Duration::from_millis(250);

pub struct Conn<T> {
    state: Mutex<State<T>>,
    pub(super) waiters: Arc<Waiters>,
    pub(super) descriptor: OnceLock<Descriptor>,
    pub(super) this: Weak<Self>,
    is_exiting: AtomicBool,
    pub(super) epoch: Epoch,
    pub reactor: Reactor,
    pub runtime: Runtime,
    pub config: Arc<Config>,
    pub info: Info,
    pub pd: ProtectionDomain,
}

/// What a handshake has made.
pub struct Parts<T> {
    pub endpoint: Endpoint,
    pub traffic: T,
    pub probe_plan: ProbePlan,
    pub info: Info,
    pub route: Arc<Route>,
    pub reactor: Reactor,
    pub runtime: Runtime,
    pub config: Arc<Config>,
    /// A server's listener counts it.
    pub accepted: Option<Arc<Accepted>>,
}

impl<T: Traffic> Conn<T> {
    /// Takes over from the handshake, which for a server still awaits the client's confirmation.
    pub(super) fn new(parts: Parts<T>) -> Arc<Self> {
        let Parts { endpoint, traffic, probe_plan, info, route, reactor, runtime, config, accepted } = parts;
        let conn = Arc::new_cyclic(|this: &Weak<Self>| {
            let pd = endpoint.queues.set.pd.clone();
            let registration = reactor.register(this.clone());
            let state =
                Mutex::new(State::new(traffic, endpoint, probe_plan, registration, &config, info.role));
            let (waiters, descriptor, is_exiting) = Default::default();
            Self {
                state,
                waiters,
                descriptor,
                this: this.clone(),
                is_exiting,
                epoch: Epoch::current(),
                reactor,
                runtime,
                config,
                info,
                pd,
            }
        });
        let mut state = conn.lock();
        state.entry = accepted.map(|accepted| accepted.insert(conn.this.clone()));
        state.start(conn.this.clone());
        drop(state);
        route.forward_to(&conn);
        conn
    }

    /// The state, unless this came through a fork.
    #[inline]
    pub fn enter(&self, operation: &'static str) -> Result<Locked<'_, T>> {
        if self.epoch.is_inherited() { Err(Error::inherited(operation)) } else { Ok(self.lock()) }
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_, T> {
        let guard = Some(self.state.lock());
        deferral::begin();
        Locked { guard, conn: self, own_waiter: None, will_sleep: false }
    }

    /// The state of an open connection that is in use, for a call's usual case. That must change nothing that a waiter
    /// or the reactor could care about, and free no memory, since unlocking this tells nobody.
    #[inline]
    pub fn enter_quietly(&self) -> Option<Guard<'_, State<T>>> {
        (!self.epoch.is_inherited())
            .then(|| self.state.lock())
            .filter(|state| state.was_called && state.lifecycle.is_open())
    }

    /// An error as a caller gets it. The lock must not be held.
    #[cold]
    pub fn report(&self, error: Error) -> Error {
        yield_to_exit();
        self.info.addressed(error)
    }

    /// The descriptor for the caller's event loop.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.enter("make a descriptor to poll")?;
        Descriptor::get_or_create(&self.descriptor, state.channel().map(AsFd::as_fd))
    }

    pub fn stats(&self) -> Stats {
        Stats { locked_bytes: self.pd.locked_bytes(), ..self.count().0 }
    }

    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name).field("local", &self.info.local).field("peer", &self.info.peer).finish()
    }

    /// Destroys the id and stops the queue pair. Waiters are woken when that is done.
    pub(super) fn release(&self, (endpoint, is_reusable): (Endpoint, bool), executor: &Executor) {
        let Some(conn) = self.this.upgrade() else { return };
        if let Some((descriptor, channel)) = self.descriptor.get().zip(endpoint.queues.set.channel()) {
            descriptor.remove(channel.as_fd());
        }
        executor.spawn(move || {
            // Any other end may be the device's removal.
            if is_reusable && let Ok(port) = endpoint.id.device() {
                conn.reactor.keep_open(port, conn.pd.device());
            }
            endpoint.dismantle(&conn.config, is_reusable, |posted| {
                let mut state = conn.lock();
                state.prober.release();
                state.traffic.release(posted);
            });
            let orphan = conn.lock().finish_release();
            drop(orphan);
        });
    }

    fn has_waiters(&self) -> bool {
        !self.waiters.interest().is_empty()
    }
}

impl<T: Traffic> Source for Conn<T> {
    fn on_event(&self, event: cm::Event) {
        let mut state = self.lock();
        let event = match event.kind() {
            EventKind::Established => return state.handle(Event::Confirmed),
            EventKind::Disconnected => Event::Disconnected { is_mutual: event.status() == 0 },
            // A server that is gone before our confirmation has reached it may have talked to us all the same.
            EventKind::Rejected if self.info.role == Role::Client => Event::Disconnected { is_mutual: false },
            // A change of the next hop raises it too. A peer that is really gone fails the next send.
            EventKind::Unreachable if state.may_post() => return,
            _ => match event.error() {
                Some(error) => Event::Aborted(error),
                None => return,
            },
        };
        // The peer's last words may wait there, or a better cause.
        state.drive();
        state.handle(event);
    }

    fn on_timer(&self) {
        self.lock().on_timer(self.has_waiters());
    }

    fn on_readable(&self) {
        self.lock().on_readable(self.has_waiters());
    }

    fn on_channel(&self, channel: Result<&EventChannel, &Error>) {
        self.lock().migrate(channel);
    }

    fn on_exit(&self) -> bool {
        let mut state = self.lock();
        if !self.is_exiting.swap(true, Ordering::Relaxed) && !state.has_ended() {
            state.drive();
            state.is_abandoned |= is_exit_a_panic();
            let timeout = self.config.close_timeout;
            let timeout = if state.is_busy() || state.undelivered_after(0) > 0 {
                timeout
            } else {
                timeout.min(GOODBYE_AT_EXIT)
            };
            state.close(timeout, true);
            self.this.upgrade().into_iter().for_each(|this| state.orphan(this));
        }
        state.has_ended()
    }
}

impl<T: Traffic> Counted for Conn<T> {
    fn count(&self) -> (Stats, &ProtectionDomain) {
        (self.enter("count").map(|state| state.traffic.stats()).unwrap_or_default(), &self.pd)
    }
}

/// The locked state. Unlocking wakes those whom its changes concern.
pub struct Locked<'a, T: Traffic> {
    /// `None` only in `drop`.
    guard: Option<Guard<'a, State<T>>>,
    conn: &'a Conn<T>,
    /// A waiter that has registered after the last change, and so has seen it.
    pub(super) own_waiter: Option<usize>,
    /// Whether this thread goes on to sleep on the channel, and so stands in for the reactor until it locks again.
    pub(super) will_sleep: bool,
}

impl<T: Traffic> Locked<'_, T> {
    #[inline(never)]
    fn publish(&mut self) {
        let Some(mut state) = self.guard.take() else { return };
        let waiters = &self.conn.waiters;
        loop {
            if self.will_sleep && state.traffic.has_backlog() && state.orphan.is_none() {
                state.unwatch();
            } else if state.needs_watching() {
                state.watch();
            }
            // Whoever has used up the notification must ask for the next, on behalf of those who sleep on.
            if !(state.needs_arming(|| waiters.would_remain(state.changed)) && state.arm()) {
                break;
            }
            state.drive();
        }
        let changed = std::mem::take(&mut state.changed);
        // A caller who is closing releases it, which saves a hand-off.
        let is_awaited = waiters.interest().intersects(Interest::CLOSE);
        let endpoint = if is_awaited { None } else { state.take_endpoint() };
        let is_news = std::mem::take(&mut state.is_end_untraced);
        let failure = is_news.then(|| state.breakage("use the connection", &self.conn.config)).flatten();
        drop(state);
        let _postponed = deferral::end();
        failure.into_iter().for_each(|failure| isolate(|| trace_failure(self.conn.info.peer, &failure)));
        waiters.wake(changed, self.own_waiter, usize::MAX);
        if let Some(endpoint) = endpoint {
            self.conn.release(endpoint, &self.conn.reactor.quick());
        }
    }
}

#[cfg_attr(not(feature = "tracing"), expect(unused_variables))]
fn trace_failure(peer: Address, failure: &Error) {
    #[cfg(feature = "tracing")]
    tracing::warn!(target: "ucma", %peer, kind = ?failure.kind(), cause = %failure.cause(), "a connection failed");
}

impl<T: Traffic> Drop for Locked<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let is_releasing = matches!(self.phase(), lifecycle::State::Releasing { .. });
        let is_untraced = cfg!(feature = "tracing") && self.is_end_untraced;
        if self.conn.has_waiters()
            || is_releasing
            || is_untraced
            || self.needs_arming(|| false)
            || self.needs_watching()
        {
            return self.publish();
        }
        self.changed = Interest::NONE;
        self.guard = None;
        deferral::end();
    }
}

impl<T: Traffic> Deref for Locked<'_, T> {
    type Target = State<T>;

    #[inline]
    fn deref(&self) -> &State<T> {
        self.guard.as_ref().expect("held until drop")
    }
}

impl<T: Traffic> DerefMut for Locked<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State<T> {
        self.guard.as_mut().expect("held until drop")
    }
}
