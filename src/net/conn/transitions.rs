//! Driving the lifecycle: it is told what has happened, and what it says is done.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::state::{Activity, Notification, State};
use super::traffic::Traffic;
use crate::cm::{EventChannel, Identifier};
use crate::deadline::later;
use crate::net::proto::lifecycle::{self, Action, Close, Delivery, End, Event};
use crate::net::reactor::{Interest, Source};
use crate::{Error, ErrorKind, Result};

impl<T: Traffic> State<T> {
    pub(super) fn handle(&mut self, event: Event) {
        let now = Instant::now();
        self.apply(event, now);
        self.settle(now);
    }

    /// Ends the connection and tells the peer. A failed completion may know a better cause.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.drain();
        self.handle(Event::Broken(End::Failed(error)));
    }

    /// Begins to close. Unless this `awaits_answer`, it ends as soon as the disconnect is sent.
    pub fn close(&mut self, timeout: Duration, awaits_answer: bool) {
        self.drain();
        self.changed |= Interest::WRITE;
        self.handle(Event::Close(Close { deadline: later(Instant::now(), timeout), awaits_answer }));
    }

    pub(super) fn apply(&mut self, event: Event, now: Instant) {
        let before = self.phase();
        let action = self.lifecycle.handle(event, now);
        self.follow(before, action);
    }

    /// Takes every step that is due, and sets the timer for the next.
    pub(super) fn settle(&mut self, now: Instant) {
        let mut delivery = Delivery::Done;
        while !self.lifecycle.is_open() {
            let before = self.phase();
            delivery = self.delivery();
            let action = self.lifecycle.poll(now, delivery);
            if !self.follow(before, action) {
                break;
            }
        }
        let activity = match self.activity {
            Activity::Busy { check_at } | Activity::Quiet { check_at } => Some(check_at),
            Activity::Idle => None,
        };
        let while_live = [self.prober.liveness.timeout(), activity, self.trim_at];
        let while_live = while_live.map(|time| time.filter(|_| !self.has_ended()));
        let timeouts = [self.lifecycle.timeout(now, delivery), self.owes_disconnect.then_some(now)];
        if let Some(when) = timeouts.into_iter().chain(while_live).flatten().min() {
            self.registration.wake_by(when);
        }
    }

    /// Does what a step of the lifecycle calls for, and tells whether that has changed its state.
    fn follow(&mut self, before: lifecycle::State, action: Option<Action>) -> bool {
        use lifecycle::State::{Ended, Released};
        let after = self.phase();
        if after == before {
            return false;
        }
        let has_just_ended = matches!(after, Ended { .. }) && !matches!(before, Ended { .. });
        self.changed |= if has_just_ended || after == Released { Interest::ALL } else { Interest::CLOSE };
        self.is_end_untraced |= has_just_ended && cfg!(feature = "tracing");
        self.act(action);
        true
    }

    pub(super) fn act(&mut self, action: Option<Action>) {
        let is_abandoned = self.is_abandoned;
        match (action, self.parts()) {
            (Some(Action::StartSending), (traffic, Some(qp))) => {
                traffic.start_sending(qp);
                self.changed |= Interest::WRITE;
                self.advance();
            }
            (Some(Action::Finish), (traffic, Some(qp))) => {
                traffic.finish(qp, is_abandoned);
                self.changed = Interest::ALL;
                self.advance();
            }
            (Some(Action::Disconnect), _) => {
                // On any other failure, destroying the id tells the peer.
                self.owes_disconnect =
                    self.disconnect().is_err_and(|error| error.kind() == ErrorKind::ProcessChanged);
                if self.owes_disconnect {
                    self.registration.reactor.check_credentials();
                }
            }
            _ => {}
        }
    }

    pub(super) fn disconnect(&self) -> Result<()> {
        self.id().map_or(Ok(()), Identifier::disconnect_manual)
    }

    fn delivery(&mut self) -> Delivery {
        let progress = self.traffic.progress();
        match self.phase() {
            _ if !progress.is_flushed => Delivery::InFlight,
            lifecycle::State::Closing { .. } if progress.awaits_peer => Delivery::Lingering,
            lifecycle::State::Closing { .. } => self.verify(progress.sent, true),
            _ => Delivery::Done,
        }
    }

    /// Whether the work up to `mark`, which has completed, has reached the peer or no longer matters.
    pub fn verify(&mut self, mark: u64, is_closing: bool) -> Delivery {
        let progress = self.traffic.progress();
        match self.endpoint.as_ref().filter(|_| !self.has_ended() && !progress.has_peer_closed) {
            Some(endpoint) => self.prober.verify(&endpoint.queues.qp, mark, progress.sent, is_closing),
            None => Delivery::Done,
        }
    }

    /// How much of the work a probe has shown to have arrived.
    pub fn confirmed(&self) -> u64 {
        self.prober.liveness.confirmed()
    }

    /// Whether some of the caller's data is not known to have arrived.
    pub(super) fn has_undelivered_data(&self) -> bool {
        self.has_undelivered_data_after(0)
    }

    /// The same, for data that is unfinished or was sent just now.
    pub(super) fn is_sending(&self) -> bool {
        self.has_undelivered_data_after(self.sent_by_checks[0])
    }

    fn has_undelivered_data_after(&self, mark: u64) -> bool {
        let progress = self.traffic.progress();
        progress.has_unfinished_data || progress.unproven > self.confirmed().max(mark)
    }

    /// The endpoint and whether its queue pair may be reused, once it is to be released.
    #[inline]
    pub(super) fn take_endpoint(&mut self) -> Option<(Endpoint, bool)> {
        let lifecycle::State::Releasing { is_reusable } = self.phase() else { return None };
        let endpoint = self.endpoint.take()?;
        if let Some(channel) = endpoint.queues.set.channel() {
            self.registration.unwatch(channel.as_fd());
        }
        self.registration.cancel_timer();
        self.is_watched = false;
        #[cfg(feature = "tokio")]
        drop(self.tokio.take());
        Some((endpoint, is_reusable && self.notification != Notification::Broken))
    }

    /// Gives the reference by which an orphan has kept itself alive.
    pub(super) fn finish_release(&mut self) -> Option<Arc<dyn Source>> {
        if let Some(entry) = self.entry.take() {
            entry.close(self.traffic.stats());
        }
        self.handle(Event::Released);
        self.orphan.take()
    }

    pub(super) fn release_probe(&mut self) {
        self.prober.release();
    }

    pub(super) fn migrate(&mut self, channel: Result<&EventChannel, &Error>) {
        let Some(endpoint) = &mut self.endpoint else { return };
        match channel.map_err(Error::clone).and_then(|channel| endpoint.id.migrate(channel)) {
            Ok(()) if self.has_ended() => drop(self.disconnect()),
            Ok(()) => {}
            Err(error) => self.handle(Event::Aborted(error)),
        }
    }
}
