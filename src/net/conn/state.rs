//! What a connection's lock guards.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::probe::{ProbePlan, Prober};
use super::traffic::{Progress, Traffic};
use crate::cm::Identifier;
use crate::deadline::later;
use crate::net::config::Config;
use crate::net::proto::lifecycle::{self, Action, End, Lifecycle};
use crate::net::proto::messages::Role;
use crate::net::reactor::{Interest, Registration, Source};
use crate::net::stats::Entry;
use crate::verbs::ring::Rings;
use crate::verbs::{CompletionChannel, ProtectionDomain};
use crate::{Error, ErrorKind};

/// A Soft-iWARP client fails its handshake if data follows the server's reply too closely.
const SERVER_PAUSE: Duration = Duration::from_millis(100);

/// A connection that sees no call for a whole one of these is served by the reactor.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// Whether the next completion will make the channel readable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Notification {
    Unarmed,
    /// A shared queue always is.
    Armed,
    /// The completion queue or its channel has failed, as when the device is removed.
    Broken,
}

pub struct State<T> {
    pub traffic: T,
    /// Taken out to be released.
    pub(super) endpoint: Option<Endpoint>,
    pub(super) lifecycle: Lifecycle,
    pub(super) prober: Prober,
    pub(super) notification: Notification,
    /// Whether the program has made a call since the last tick, and whether it made none in the tick before.
    pub(super) was_called: bool,
    pub(super) is_idle: bool,
    pub(super) tick_at: Option<Instant>,
    /// How much of the caller's data was sent by the last tick but one, and by the last.
    pub(super) promised_by_ticks: [u64; 2],
    pub(super) close_timeout: Duration,
    pub(super) registration: Registration,
    /// Whether the reactor will hear of the next notification.
    pub(super) is_watched: bool,
    /// Once the owner is gone, the connection keeps itself alive until it is released.
    pub(super) orphan: Option<Arc<dyn Source>>,
    /// Whether an owner was dropped by a panic. It may not have finished, so no goodbye is said.
    pub(super) is_abandoned: bool,
    /// The caller's thread may not disconnect, so the reactor's has to.
    pub(super) owes_disconnect: bool,
    /// Whether a call has returned the cause of the end.
    is_end_reported: bool,
    pub(super) is_end_untraced: bool,
    /// A server's place in its listener's statistics, until it is released.
    pub(super) entry: Option<Entry>,
    /// Who has to look again.
    pub(super) changed: Interest,
    #[cfg(feature = "tokio")]
    pub(super) tokio: Option<(tokio::io::unix::AsyncFd<CompletionChannel>, std::task::Waker)>,
}

impl<T: Traffic> State<T> {
    pub(super) fn new(
        traffic: T,
        endpoint: Endpoint,
        plan: ProbePlan,
        registration: Registration,
        config: &Config,
        role: Role,
    ) -> Self {
        let (now, device) = (Instant::now(), endpoint.queues.qp().device());
        let has_races = device.capabilities().has_handshake_races;
        let mut prober = Prober::new(device, plan, config, now);
        let lifecycle = if role == Role::Client {
            if has_races {
                prober.liveness.follow_up(now);
            }
            Lifecycle::connected()
        } else {
            let pause = if has_races { SERVER_PAUSE } else { Duration::ZERO };
            Lifecycle::accepted(later(now, config.connect_timeout), pause)
        };
        let is_idle = endpoint.queues.rings.receive_slots() == 0;
        let is_shared = endpoint.queues.set.share.is_some();
        Self {
            traffic,
            endpoint: Some(endpoint),
            lifecycle,
            prober,
            notification: if is_shared { Notification::Armed } else { Notification::Unarmed },
            was_called: false,
            is_idle,
            tick_at: (!is_idle).then(|| now + TICK),
            promised_by_ticks: [0; 2],
            close_timeout: config.close_timeout,
            registration,
            is_watched: is_shared,
            orphan: None,
            is_abandoned: false,
            owes_disconnect: false,
            is_end_reported: false,
            is_end_untraced: false,
            entry: None,
            changed: Interest::NONE,
            #[cfg(feature = "tokio")]
            tokio: None,
        }
    }

    /// Call it once the connection can be reached through its registration.
    pub(super) fn start(&mut self, this: Weak<dyn Source>) {
        self.act(self.lifecycle.may_post().then_some(Action::StartSending));
        if let Some(share) = self.endpoint.as_ref().and_then(|endpoint| endpoint.queues.set.share.as_ref()) {
            share.notify(this);
            self.serve();
        }
        self.settle(Instant::now());
    }

    /// The traffic, with its rings for as long as the connection lasts.
    #[inline]
    pub fn parts(&mut self) -> (&mut T, Option<&mut Rings>) {
        let endpoint = self.endpoint.as_mut().filter(|_| self.lifecycle.end().is_none());
        (&mut self.traffic, endpoint.map(|endpoint| &mut endpoint.queues.rings))
    }

    /// The same, between the handshake and the start of a close.
    #[inline]
    pub fn parts_if_open(&mut self) -> Option<(&mut T, &mut Rings)> {
        let is_open = self.lifecycle.may_post() && !self.lifecycle.is_close_requested();
        Some((&mut self.traffic, &mut self.endpoint.as_mut().filter(|_| is_open)?.queues.rings))
    }

    /// The same, whatever its state.
    #[inline]
    pub fn parts_unchecked(&mut self) -> Option<(&mut T, &mut Rings)> {
        Some((&mut self.traffic, &mut self.endpoint.as_mut()?.queues.rings))
    }

    pub(super) fn domain(&self) -> Option<&ProtectionDomain> {
        self.endpoint.as_ref().map(|endpoint| &endpoint.queues.set.pd)
    }

    /// Whether the handshake lets this end send.
    #[inline]
    pub fn may_post(&self) -> bool {
        self.lifecycle.may_post()
    }

    /// Whether the connection has ended, or a close has begun.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.lifecycle.is_close_requested() || self.has_ended()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.lifecycle.end().is_some()
    }

    pub fn end(&self) -> Option<&End> {
        self.lifecycle.end()
    }

    pub(super) fn phase(&self) -> lifecycle::State {
        self.lifecycle.state()
    }

    /// The id, until it is released.
    pub fn id(&self) -> Option<&Identifier> {
        self.endpoint.as_ref().map(|endpoint| &endpoint.id)
    }

    pub(super) fn channel(&self) -> Option<&CompletionChannel> {
        let endpoint = self.endpoint.as_ref().filter(|_| self.notification != Notification::Broken)?;
        endpoint.queues.set.channel()
    }

    /// Makes waiters look again, after a change that no completion announces.
    pub fn notify(&mut self, changed: Interest) {
        self.changed |= changed;
    }
}

/// Errors.
impl<T: Traffic> State<T> {
    /// Why `operation` cannot be done on a connection that has ended or is closing.
    #[cold]
    pub fn end_error(&mut self, operation: &'static str) -> Error {
        self.is_end_reported |= self.has_ended();
        self.cause(operation)
    }

    fn cause(&self, operation: &'static str) -> Error {
        let end = self.lifecycle.end().unwrap_or(&End::Closed);
        let error = self.traffic.explain(end).unwrap_or_else(|| match end {
            End::Closed | End::GaveUp if self.is_abandoned => Error::new(
                ErrorKind::ConnectionAborted,
                operation,
                "the thread that was sending on it has panicked",
            ),
            End::Closed | End::GaveUp => {
                Error::new(ErrorKind::Disconnected, operation, "the connection was closed at this end")
            }
            End::Disconnected => {
                Error::new(ErrorKind::Disconnected, operation, "the peer closed the connection")
            }
            End::Unconfirmed => {
                let cause = "the client did not finish its handshake within the connect timeout";
                Error::new(ErrorKind::TimedOut, operation, cause).with_errno(libc::ETIMEDOUT)
            }
            End::Failed(error) => error.clone(),
        });
        error.during(operation)
    }

    /// What has broken the connection or made its close give up, if anything has.
    pub fn breakage(&self, operation: &'static str, config: &Config) -> Option<Error> {
        if !matches!(self.end()?, End::GaveUp) {
            return Some(self.cause(operation)).filter(|error| !is_orderly_end(error));
        }
        let cause = format!("the peer did not take all that was sent within {:?}", config.close_timeout);
        Some(Error::new(ErrorKind::TimedOut, operation, cause).with_errno(libc::ETIMEDOUT))
    }

    /// The failure that a flush or a close has to report, if any.
    pub fn delivery_error(&mut self, operation: &'static str) -> Option<Error> {
        let Progress { delivered, promised, is_peers_turn, .. } = self.traffic.progress();
        // It has waited for all that could be known.
        if matches!(self.end()?, End::Closed) && !is_peers_turn && !self.is_abandoned {
            return None;
        }
        let is_news = !self.is_end_reported;
        let error = self.end_error(operation);
        let is_fault = error.kind() != ErrorKind::Disconnected && (is_news || promised > delivered);
        (is_fault || self.traffic.has_lost_data()).then_some(error)
    }
}

/// An overflow is the sign of a plain connection's end that may have been a loss.
pub fn is_orderly_end(error: &Error) -> bool {
    error.kind() == ErrorKind::Disconnected && error.raw_os_error() != Some(libc::EOVERFLOW)
}
