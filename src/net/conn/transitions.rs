//! Driving the lifecycle: it is told what has happened, and what it says is done.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::state::{Notification, State};
use super::traffic::{Progress, Traffic};
use crate::cm::{EventChannel, Identifier};
use crate::deadline::later;
use crate::net::proto::lifecycle::{self, Action, Close, Delivery, End, Event};
use crate::net::reactor::{Interest, Source};
use crate::verbs::PortState;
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
        self.drive();
        self.handle(Event::Broken(End::Failed(error)));
    }

    /// Begins to close. Unless this `awaits_answer`, it ends as soon as the disconnect is sent.
    pub fn close(&mut self, timeout: Duration, awaits_answer: bool) {
        self.drive();
        self.changed |= Interest::WRITE;
        self.handle(Event::Close(Close { deadline: later(Instant::now(), timeout), awaits_answer }));
    }

    /// Puts an end down to this end's port, if that is down. An iWARP driver may report that as a disconnect.
    fn blame_port(&self, event: Event) -> Event {
        let is_suspect = match &event {
            Event::Broken(End::Failed(error)) => error.kind() == ErrorKind::ConnectionReset,
            Event::Broken(End::Disconnected) | Event::Disconnected { .. } => !self.prober.is_acknowledged(),
            _ => false,
        };
        match (is_suspect && !self.has_ended()).then(|| self.dead_port()).flatten() {
            Some(error) if matches!(event, Event::Disconnected { .. }) => Event::Aborted(error),
            Some(error) => Event::Broken(End::Failed(error)),
            None => event,
        }
    }

    /// The device's events would say so too, but the process has one queue of those, and that is the program's.
    #[cold]
    fn dead_port(&self) -> Option<Error> {
        let reset = |cause| Error::new(ErrorKind::ConnectionReset, "use the connection", cause);
        // The query can wait for a lock in the kernel, which an end that follows the peer's goodbye is spared.
        if self.traffic.explain(&End::Failed(reset(String::new()))).is_some() {
            return None;
        }
        let (port, device) = (self.id()?.device().ok()?.port(), self.domain()?.device());
        (device.port(port).ok()?.state == PortState::Down)
            .then(|| reset(format!("port {port} of {} is down", device.name())).with_errno(libc::ECONNRESET))
    }

    pub(super) fn apply(&mut self, event: Event, now: Instant) {
        let (before, event) = (self.phase(), self.blame_port(event));
        let action = self.lifecycle.handle(event, now);
        self.follow(before, action);
    }

    /// Takes every step that is due, and sets the timer for the next.
    pub(super) fn settle(&mut self, now: Instant) {
        while !self.lifecycle.is_open() {
            let (before, delivery) = (self.phase(), self.delivery());
            let action = self.lifecycle.poll(now, delivery);
            if !self.follow(before, action) {
                break;
            }
        }
        let while_live = [self.prober.liveness.timeout(), self.tick_at];
        let while_live = while_live.map(|time| time.filter(|_| !self.has_ended()));
        let timeouts = [self.lifecycle.timeout(now), self.owes_disconnect.then_some(now)];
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
            (Some(Action::StartSending), (traffic, Some(rings))) => {
                traffic.start_sending(rings);
                self.changed |= Interest::WRITE;
                self.advance();
            }
            (Some(Action::Finish), (traffic, Some(rings))) => {
                if !is_abandoned {
                    traffic.finish(rings);
                }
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
                // A disconnect stops no packet. The others in a shared domain may register memory at any time.
                // A fence would also flush the work whose acknowledgement the peer's disconnect has overtaken.
                let is_overtaken = matches!(self.end(), Some(End::Disconnected)) && self.is_busy();
                if let Some(Endpoint { queues, .. }) = &self.endpoint
                    && (queues.set.is_domain_shared || queues.set.pd.is_exposed())
                    && !(is_overtaken && self.revoke_access())
                {
                    queues.qp().fence();
                }
            }
            _ => {}
        }
    }

    pub(super) fn disconnect(&self) -> Result<()> {
        self.id().map_or(Ok(()), Identifier::disconnect_manual)
    }

    /// Whether a call may say that the connection is over. If the peer can still reach the program's memory, this
    /// closes it first.
    #[cold]
    pub fn may_report_end(&mut self) -> bool {
        let is_exposed = self.domain().is_some_and(|pd| pd.is_exposed());
        if is_exposed && !self.is_closed() {
            self.close(self.close_timeout, true);
        }
        !is_exposed || self.has_ended()
    }

    fn delivery(&mut self) -> Delivery {
        let Progress { sent, settled, is_peers_turn, .. } = self.traffic.progress();
        match self.phase() {
            _ if settled < sent => Delivery::InFlight,
            lifecycle::State::Closing { .. } if is_peers_turn => Delivery::PeersTurn,
            lifecycle::State::Closing { .. } => self.verify(sent, true).unwrap_or(Delivery::Lingering),

            _ => Delivery::Done,
        }
    }

    /// Whether all up to the position `mark` has reached the peer, or no longer matters. It asks if need be.
    pub fn verify(&mut self, mark: u64, is_closing: bool) -> Result<Delivery> {
        let Progress { settled, delivered, .. } = self.traffic.progress();
        match self.endpoint.as_ref().filter(|_| !self.has_ended()) {
            Some(_) if settled < mark => Ok(Delivery::InFlight),
            Some(endpoint) if delivered < mark => {
                self.prober.verify(endpoint.queues.qp(), settled, is_closing)
            }
            _ => Ok(Delivery::Done),
        }
    }

    /// Whether anything has yet to be posted or to complete.
    pub fn is_busy(&self) -> bool {
        let progress = self.traffic.progress();
        progress.settled < progress.sent
    }

    /// How many of the caller's bytes after the position `mark` are not known to have arrived.
    pub(super) fn undelivered_after(&self, mark: u64) -> u64 {
        let Progress { delivered, promised, .. } = self.traffic.progress();
        promised.saturating_sub(delivered.max(mark))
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

    pub(super) fn migrate(&mut self, channel: Result<&EventChannel, &Error>) {
        let Some(endpoint) = &mut self.endpoint else { return };
        match channel.map_err(Error::clone).and_then(|channel| endpoint.id.migrate(channel)) {
            Ok(()) if self.has_ended() => drop(self.disconnect()),
            Ok(()) => {}
            Err(error) => self.handle(Event::Aborted(error)),
        }
    }
}
