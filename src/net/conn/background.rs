//! What the reactor does for a connection: its timers, and its completions while the program is away.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Activity, IDLE, State};
use super::traffic::Traffic;
use crate::net::proto::liveness::Verdict;
use crate::net::reactor::Source;
use crate::{Error, ErrorKind};

/// After being idle for this long, a connection gives up the memory of its last burst.
const TRIM: Duration = Duration::from_secs(1);

impl<T: Traffic> State<T> {
    /// Notes a call by the program.
    #[inline]
    pub fn touch(&mut self) {
        match self.activity {
            Activity::Busy { .. } => {}
            Activity::Quiet { check_at } => self.activity = Activity::Busy { check_at },
            Activity::Idle { .. } => self.resume(),
        }
    }

    #[cold]
    fn resume(&mut self) {
        if !self.has_ended() {
            let check_at = Instant::now() + IDLE;
            self.activity = Activity::Quiet { check_at };
            self.registration.wake_by(check_at);
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.activity, Activity::Idle { .. })
    }

    /// `None` stops the probes.
    pub fn set_keep_alive(&mut self, interval: Option<Duration>) {
        let now = Instant::now();
        self.prober.liveness.set_keep_alive(interval, now);
        self.settle(now);
    }

    /// Gives memory to be freed on another thread.
    pub(super) fn on_timer(&mut self, has_waiters: bool) -> Option<Box<dyn Send>> {
        self.registration.cancel_timer();
        if std::mem::take(&mut self.owes_disconnect) {
            drop(self.disconnect());
        }
        self.drain();
        self.relieve();

        let now = Instant::now();
        self.check_liveness(now);
        let mut surplus = None;
        self.activity = match self.activity {
            Activity::Busy { check_at } if check_at <= now => Activity::Quiet { check_at: now + IDLE },
            Activity::Quiet { check_at } if check_at <= now => {
                Activity::Idle { trim_at: self.traffic.has_surplus().then(|| now + TRIM) }
            }
            Activity::Idle { trim_at: Some(trim_at) } if trim_at <= now => {
                surplus = self.traffic.trim();
                Activity::Idle { trim_at: None }
            }
            unchanged => unchanged,
        };
        self.watch_if_unattended(has_waiters);
        self.settle(now);
        surplus
    }

    fn check_liveness(&mut self, now: Instant) {
        let progress = self.traffic.progress();
        let has_spoken = progress.sent > 0 || progress.in_flight_bytes > 0;
        let verdict = self.prober.liveness.poll(now, has_spoken, progress.in_flight_bytes);
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.may_post()) else { return };
        match verdict {
            Verdict::Wait => {}
            Verdict::Probe => self.prober.probe(&endpoint.queues.qp, progress.sent),
            Verdict::FollowUp => self.prober.post(&endpoint.queues.qp, None, progress.sent),
            Verdict::Dead => {
                let cause = "the peer does not answer: it is gone, or the network is down";
                self.fail(Error::new(ErrorKind::ConnectionReset, "probe the peer", cause));
            }
        }
    }

    /// Takes the completions that the reactor was told of.
    pub(super) fn on_readable(&mut self, has_waiters: bool) {
        self.is_watched = false;
        self.serve(has_waiters);
        self.watch_if_unattended(has_waiters);
    }

    /// Takes a notification and its completions, on behalf of whoever waits or is away.
    pub(super) fn serve(&mut self, has_reader: bool) {
        self.take_notification();
        self.drain();
        if !has_reader {
            self.relieve();
        }
        if self.activity == (Activity::Idle { trim_at: None }) && self.traffic.has_surplus() {
            let trim_at = Instant::now() + TRIM;
            self.activity = Activity::Idle { trim_at: Some(trim_at) };
            self.registration.wake_by(trim_at);
        }
    }

    /// Leaves the rest of a close to the reactor.
    pub(super) fn orphan(&mut self, this: Arc<dyn Source>) {
        if self.endpoint.is_some() {
            self.orphan = Some(this);
            self.watch_if_unattended(false);
        }
    }

    fn watch_if_unattended(&mut self, has_waiters: bool) {
        let is_needed = match self.orphan {
            Some(_) => !self.has_ended() || !self.traffic.progress().is_flushed,
            None => !self.has_ended() && self.is_idle() && !has_waiters && self.traffic.needs_service(),
        };
        let Some(channel) = self.channel().filter(|_| is_needed && !self.is_watched).cloned() else { return };
        self.is_watched = self.registration.watch(channel.as_fd()).is_ok();
        if !self.is_watched {
            // Out of epoll's memory, the timer has to do.
            self.registration.wake_by(Instant::now() + IDLE);
        }
    }
}
