//! The one step that moves a connection on, and asking to be told when the next is due.

use std::time::Instant;

use super::probe::{PROBE, Prober};
use super::state::{Notification, State};
use super::traffic::Traffic;
use crate::net::proto::lifecycle::{End, Event};
use crate::net::queues::Queues;
use crate::net::reactor::Interest;
use crate::verbs::ring::{Outcome, Received, Rings};
use crate::verbs::{Completion, CompletionChannel, Opcode, RawCompletion};
use crate::{Error, ErrorKind};

impl<T: Traffic> State<T> {
    /// Takes the completions, feeds them to the traffic, posts what that has due, and notes whom to wake. Tells
    /// whether there were any.
    pub fn drive(&mut self) -> bool {
        let Some(endpoint) = self.endpoint.as_mut().filter(|_| self.notification != Notification::Broken)
        else {
            return false;
        };
        let Queues { rings, set } = &mut endpoint.queues;
        let mut batch =
            Batch { traffic: &mut self.traffic, prober: &mut self.prober, summary: Summary::default() };
        let outcome = set.poll(
            #[inline(always)]
            |raw| match rings.receive(raw) {
                Some(received) => batch.take_received(received),
                None => batch.take_other(rings, raw),
            },
        );
        if matches!(outcome, Ok(0)) {
            return false;
        }

        let summary = batch.summary;
        self.changed |= summary.changed;
        if summary.has_answer || (summary.has_success && self.prober.is_acknowledged()) {
            self.prober.liveness.hear();
        }
        if self.lifecycle.is_open() && summary.failure.is_none() && outcome.is_ok() {
            self.advance();
        } else {
            self.digest(summary, outcome.err());
        }
        true
    }

    #[cold]
    fn digest(&mut self, summary: Summary, breakage: Option<Error>) {
        let now = Instant::now();
        // The client's first message may have overtaken its confirmation, which may have been lost. The
        // kernel is not told: see `Identifier::notify_established` for the harm that can do.
        if summary.has_success {
            self.apply(Event::Heard, now);
        }
        if let Some((error, is_flushed)) = summary.failure {
            let end = if is_flushed { self.explain_flush(error) } else { End::Failed(error) };
            self.apply(Event::Broken(end), now);
        }
        if let Some(error) = breakage {
            return self.break_down(error);
        }
        self.advance();
        self.settle(now);
    }

    /// Why the queue pair has stopped, if no work of ours has failed.
    fn explain_flush(&self, flushed: Error) -> End {
        let Some(pd) = self.domain().filter(|_| !self.has_ended()) else { return End::Disconnected };
        // A removal flushes the queue pair before its event is fetched, and an iWARP driver before a disconnect's.
        if !pd.device().is_present() {
            let removed =
                Error::new(ErrorKind::DeviceRemoved, "use the connection", "the RDMA device was removed");
            return End::Failed(removed.with_errno(libc::ENXIO));
        } else if !self.prober.is_acknowledged() {
            return End::Disconnected;
        }
        let cause = match pd.was_exposed() {
            true => {
                "this end refused an access by the peer: its region is gone or forbids that, or the key is wrong"
            }
            false => {
                "the device stopped the connection: it could not send a packet, or refused an access by the peer"
            }
        };
        End::Failed(flushed.because(ErrorKind::ConnectionReset, cause))
    }

    /// Lets the traffic post what is due.
    #[inline]
    pub fn advance(&mut self) {
        let (traffic, Some(rings)) = self.parts() else { return };
        match traffic.advance(rings) {
            Ok(changed) => self.changed |= changed,
            Err(error) => self.fail(error),
        }
    }

    /// Makes the next completion notify the channel. If that took arming, the connection must be driven once more.
    pub(super) fn arm(&mut self) -> bool {
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.notification == Notification::Unarmed)
        else {
            return false;
        };
        match endpoint.queues.set.cq.arm() {
            Ok(()) => self.notification = Notification::Armed,
            Err(error) => self.break_down(error),
        }
        true
    }

    /// Whether a notification would be missed, with `has_waiters` asked only if it matters.
    #[inline]
    pub(super) fn needs_arming(&self, has_waiters: impl FnOnce() -> bool) -> bool {
        self.notification == Notification::Unarmed && (self.is_watched || has_waiters())
    }

    /// Takes the channel's notification, and the completions that it stands for.
    pub(super) fn on_notified(&mut self) {
        match self.channel().map(CompletionChannel::try_next) {
            Some(Ok(Some(_))) => self.notification = Notification::Unarmed,
            Some(Err(error)) => self.break_down(error),
            Some(Ok(None)) | None => {}
        }
        self.drive();
    }

    fn break_down(&mut self, error: Error) {
        self.notification = Notification::Broken;
        self.changed = Interest::ALL;
        self.handle(Event::Broken(End::Failed(error)));
    }
}

/// One poll of the completion queue, which hands each completion on as it is taken.
struct Batch<'a, T> {
    traffic: &'a mut T,
    prober: &'a mut Prober,
    summary: Summary,
}

#[derive(Default)]
struct Summary {
    changed: Interest,
    has_success: bool,
    /// Whether any was of work that the peer has answered or sent.
    has_answer: bool,
    /// The best cause so far, and whether it is a mere flush.
    failure: Option<(Error, bool)>,
}

impl<T: Traffic> Batch<'_, T> {
    #[inline]
    fn take_received(&mut self, received: Received<'_>) {
        (self.summary.has_success, self.summary.has_answer) = (true, true);
        match self.traffic.on_received(received) {
            Ok(changed) => self.summary.changed |= changed,
            Err(error) => self.fail(error, false),
        }
    }

    #[inline(never)]
    fn take_other(&mut self, rings: &mut Rings, raw: &mut RawCompletion) {
        match rings.complete(raw) {
            Outcome::Sent(tag) => {
                self.summary.has_success = true;
                self.summary.changed |= self.traffic.on_sent(tag);
            }
            Outcome::Failed { opcode, error, is_flushed } => {
                let error = self.traffic.on_failure(opcode, error);
                self.fail(error, is_flushed);
            }
            Outcome::Work(completion) => self.take_work(completion),
            Outcome::Nothing => {}
        }
    }

    fn take_work(&mut self, completion: Completion) {
        let is_success = completion.is_success();
        if let Err(error) = completion.result() {
            self.fail(error, completion.is_flushed());
        }
        if completion.token() != PROBE {
            self.summary.has_success |= is_success;
            self.summary.has_answer |=
                is_success && !matches!(completion.opcode(), Opcode::Send | Opcode::Write);
            self.summary.changed |= self.traffic.on_work(completion);
        } else {
            self.prober.completed += u64::from(is_success);
            self.prober
                .liveness
                .complete(is_success)
                .into_iter()
                .for_each(|end| self.traffic.on_delivered(end));
            self.summary.changed |= Interest::FLUSH;
        }
    }

    #[cold]
    fn fail(&mut self, error: Error, is_flushed: bool) {
        self.summary.changed = Interest::ALL;
        if self.summary.failure.as_ref().is_none_or(|&(_, was_flushed)| was_flushed && !is_flushed) {
            self.summary.failure = Some((error, is_flushed));
        }
    }
}
