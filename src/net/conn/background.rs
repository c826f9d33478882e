//! What the reactor does for a connection: its timers, and its completions while the program is away.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Activity, IDLE, State};
use super::traffic::Traffic;
use crate::net::proto::liveness::Verdict;
use crate::net::reactor::{Interest, Source};
use crate::{Error, ErrorKind};

/// A connection gives up the memory of a burst once that has lain unused for one to two of these.
const TRIM: Duration = Duration::from_millis(500);

impl<T: Traffic> State<T> {
    /// Notes a call by the program.
    #[inline]
    pub fn touch(&mut self) {
        match self.activity {
            Activity::Busy { .. } => {}
            Activity::Quiet { check_at } => self.activity = Activity::Busy { check_at },
            Activity::Idle => self.resume(),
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
        self.check_activity(now);
        let surplus = self.trim_at.take_if(|trim_at| *trim_at <= now).and_then(|_| self.traffic.trim());
        self.plan_trim();
        self.watch_if_unattended(has_waiters);
        self.settle(now);
        surplus
    }

    fn check_activity(&mut self, now: Instant) {
        let sent = self.traffic.progress().unproven;
        (self.activity, self.sent_by_checks) = match self.activity {
            Activity::Busy { check_at } if check_at <= now => {
                (Activity::Quiet { check_at: now + IDLE }, [self.sent_by_checks[1], sent])
            }
            Activity::Quiet { check_at } if check_at <= now => (Activity::Idle, [sent; 2]),
            _ => return,
        };
    }

    fn plan_trim(&mut self) {
        if self.trim_at.is_none() && !self.has_ended() && self.traffic.has_surplus() {
            self.registration.wake_by(*self.trim_at.insert(Instant::now() + TRIM));
        }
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
    pub(super) fn on_readable(&mut self, awaited: Interest) {
        self.is_watched = false;
        self.serve(awaited.intersects(Interest::READ));
        self.watch_if_unattended(!awaited.is_empty());
    }

    /// Takes a notification and its completions, on behalf of whoever waits or is away.
    pub(super) fn serve(&mut self, has_reader: bool) {
        self.take_notification();
        self.drain();
        if !has_reader {
            self.relieve();
        }
        if self.activity == Activity::Idle {
            self.plan_trim();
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
            None => {
                !self.has_ended()
                    && self.activity == Activity::Idle
                    && !has_waiters
                    && self.traffic.needs_service()
            }
        };
        let Some(channel) = self.channel().filter(|_| is_needed && !self.is_watched).cloned() else { return };
        self.is_watched = self.registration.watch(channel.as_fd()).is_ok();
        if !self.is_watched {
            // Out of epoll's memory, the timer has to do.
            self.registration.wake_by(Instant::now() + IDLE);
        }
    }
}
