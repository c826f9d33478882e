//! What the event thread does to a link: events and timers.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::soft_iwarp::Precaution;
use super::state::closed_by_peer;
use super::{LAST_ACKNOWLEDGEMENTS, Link, State, Traffic};
use crate::cm::{Event, EventKind};
use crate::deadline::Deadline;
use crate::net::config::SHORTEST_KEEP_ALIVE;
use crate::net::runtime::{Handler, Lane};
use crate::{Error, ErrorKind, Result};

impl<T: Traffic> Handler for Link<T> {
    fn handle(&self, event: Event) {
        let mut state = self.lock();
        match event.kind() {
            EventKind::Established => {
                (state.is_confirmed, state.has_changed) = (true, true);
                // The kernel ignores a disconnect that comes before the client's confirmation.
                if state.has_ended() {
                    state.tell_peer();
                }
                if !matches!(state.precaution, Precaution::ServerPause) {
                    state.establish();
                    self.set_timer(&mut state);
                }
            }
            EventKind::Disconnected => {
                // A failed completion may know a better cause.
                state.drain();
                state.end(closed_by_peer());
                (state.is_disconnected, state.has_changed) = (event.status() == 0, true);
                state.awaits_answer = false;
                // The queue pair would go on resending, perhaps to the next user of the peer's number.
                if !state.traffic.is_flushed() {
                    self.release_after(&mut state, LAST_ACKNOWLEDGEMENTS);
                }
            }
            // A change of the next hop raises it too. A peer that is really gone fails the next send.
            EventKind::Unreachable if state.is_established => {}
            _ => {
                if let Some(error) = event.error() {
                    state.end(error);
                    (state.awaits_answer, state.has_changed) = (false, true);
                }
            }
        }
        if state.is_orphaned && !state.awaits_answer {
            drop(state);
            self.release(Lane::Quick);
        }
    }

    fn fail(&self, error: Error) {
        self.lock().end(error);
    }
}

impl<T: Traffic> Link<T> {
    /// Replaces the configured interval. `None` stops the probes.
    pub fn set_keep_alive(&self, interval: Option<Duration>) -> Result<()> {
        let mut state = self.enter("set the keep-alive")?;
        state.keep_alive = interval.map(|interval| interval.max(SHORTEST_KEEP_ALIVE));
        if state.is_established {
            self.set_timer(&mut state);
        }
        Ok(())
    }

    pub(super) fn set_timer(&self, state: &mut State<T>) {
        if state.has_ended() {
            return;
        }
        let delay = if state.is_established { state.keep_alive } else { Some(self.config.connect_timeout) };
        state.timer = state.precaution.delay().or(delay).and_then(|delay| {
            self.driver.wake_at(Deadline::after(delay), Waker::from(Arc::new(Alarm(self.this.clone()))))
        });
    }

    fn on_timer(&self) {
        let mut state = self.lock();
        state.drain();
        if state.precaution.delay().is_some() {
            state.take_precaution();
            return self.set_timer(&mut state);
        }
        if !state.is_established {
            let cause =
                format!("the client did not finish its handshake within {:?}", self.config.connect_timeout);
            return state.end(Error::new(ErrorKind::TimedOut, "accept", cause).with_errno(libc::ETIMEDOUT));
        }
        if state.keep_alive.is_some()
            && let Ok(Some((traffic, qp))) = state.sending("probe the peer")
            && let Err(error) = traffic.keep_alive(qp)
        {
            state.end(error);
        }
        self.set_timer(&mut state);
    }
}

impl<T: Traffic> State<T> {
    fn take_precaution(&mut self) {
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| !self.has_ended()) else { return };
        self.precaution.act(&endpoint.queues.qp, !self.traffic.is_flushed());
        // This ends a server's pause. An iWARP connection stands as soon as it is accepted.
        self.establish();
    }
}

struct Alarm<T>(Weak<Link<T>>);

impl<T: Traffic> Wake for Alarm<T> {
    fn wake(self: Arc<Self>) {
        if let Some(link) = self.0.upgrade() {
            link.on_timer();
        }
    }
}
