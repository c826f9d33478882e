//! What the reactor does for a connection: its timers, and its completions while the program is away.

use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{State, TICK};
use super::traffic::{Progress, Traffic};
use crate::net::proto::liveness::Verdict;
use crate::net::reactor::Source;
use crate::{Error, ErrorKind};

impl<T: Traffic> State<T> {
    /// Notes a call by the program.
    #[inline]
    pub fn touch(&mut self) {
        if !self.was_called {
            self.resume();
        }
    }

    #[cold]
    fn resume(&mut self) {
        // The first call after a pause starts a whole tick, at whose end it no longer counts.
        self.was_called = !mem::take(&mut self.is_idle);
        self.tick_at.take_if(|_| !self.was_called);
        self.plan_tick();
    }

    fn plan_tick(&mut self) {
        if self.tick_at.is_none() && !self.has_ended() && (!self.is_idle || self.traffic.needs_ticks()) {
            self.registration.wake_by(*self.tick_at.insert(Instant::now() + TICK));
        }
    }

    pub fn set_keep_alive(&mut self, interval: Option<Duration>) {
        let now = Instant::now();
        self.prober.set_keep_alive(interval, now);
        self.settle(now);
    }

    pub(super) fn on_timer(&mut self, has_waiters: bool) {
        self.registration.cancel_timer();
        if mem::take(&mut self.owes_disconnect) {
            drop(self.disconnect());
        }
        self.drive();
        let now = Instant::now();
        self.check_liveness(now);
        if self.tick_at.take_if(|tick_at| *tick_at <= now).is_some() {
            self.tick();
        }
        self.plan_tick();
        self.watch_if_unattended(has_waiters);
        self.settle(now);
    }

    fn tick(&mut self) {
        self.is_idle = !mem::take(&mut self.was_called);
        let promised = self.traffic.progress().promised;
        self.promised_by_ticks = [if self.is_idle { promised } else { self.promised_by_ticks[1] }, promised];
        if let (traffic, Some(rings)) = self.parts() {
            match traffic.tick(rings) {
                Ok(()) => self.advance(),
                Err(error) => self.fail(error),
            }
        }
    }

    fn check_liveness(&mut self, now: Instant) {
        let Progress { sent, settled, delivered, .. } = self.traffic.progress();
        let verdict = self.prober.liveness.poll(now, sent > 0, sent - settled);
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.may_post()) else { return };
        match verdict {
            Verdict::Wait => {}
            Verdict::Probe if self.prober.spares_idle && delivered >= sent => {}
            // A failure to post is no sign of a dead peer.
            Verdict::Probe => drop(self.prober.probe(endpoint.queues.qp(), settled)),
            Verdict::FollowUp => drop(self.prober.post(endpoint.queues.qp(), None, settled)),
            Verdict::Dead => {
                let cause = "the peer does not answer: it is gone, or the network is down";
                self.fail(Error::new(ErrorKind::ConnectionReset, "probe the peer", cause));
            }
        }
    }

    /// Takes the completions that the reactor was told of.
    pub(super) fn on_readable(&mut self, has_waiters: bool) {
        // A shared queue has no channel, and is always watched.
        self.is_watched = self.channel().is_none();
        self.serve();
        self.watch_if_unattended(has_waiters);
    }

    /// Takes a notification and its completions, on behalf of whoever waits or is away.
    pub(super) fn serve(&mut self) {
        self.on_notified();
        self.plan_tick();
    }

    /// Leaves the rest of a close to the reactor.
    pub(super) fn orphan(&mut self, this: Arc<dyn Source>) {
        if self.endpoint.is_some() {
            self.orphan = Some(this);
            self.watch_if_unattended(false);
        }
    }

    fn watch_if_unattended(&mut self, has_waiters: bool) {
        let receives =
            self.endpoint.as_ref().is_some_and(|endpoint| endpoint.queues.rings.receive_slots() > 0);
        let is_needed = match self.orphan {
            Some(_) => !self.has_ended() || self.is_busy(),
            None => !self.has_ended() && self.is_idle && !has_waiters && receives,
        };
        if is_needed {
            self.watch();
        }
    }

    /// Whether the reactor has to take over, since the caller may not come back for what it has left to be sent.
    #[inline]
    pub(super) fn needs_watching(&self) -> bool {
        !self.is_watched && self.traffic.has_backlog() && !self.has_ended()
    }

    pub(super) fn unwatch(&mut self) {
        if let Some(channel) = self.channel().filter(|_| self.is_watched).cloned() {
            self.registration.unwatch(channel.as_fd());
            self.is_watched = false;
        }
    }

    pub(super) fn watch(&mut self) {
        let Some(channel) = self.channel().filter(|_| !self.is_watched).cloned() else { return };
        self.is_watched = self.registration.watch(channel.as_fd()).is_ok();
        if !self.is_watched {
            // Out of epoll's memory, the timer has to do.
            self.registration.wake_by(Instant::now() + TICK);
        }
    }
}
