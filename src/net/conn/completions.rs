//! Taking completions, and asking to be notified of the next.

use std::time::Instant;

use super::probe::{PROBE, Prober};
use super::state::{Notification, State};
use super::traffic::Traffic;
use crate::net::proto::lifecycle::{End, Event};
use crate::net::reactor::Interest;
use crate::verbs::{Completion, CompletionChannel, Opcode, QueuePair};
use crate::{Error, ErrorKind};

impl<T: Traffic> State<T> {
    /// Hands the traffic all that has completed, and tells whether there was any.
    #[inline]
    pub fn drain(&mut self) -> bool {
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.notification != Notification::Broken)
        else {
            return false;
        };
        let (traffic, prober, qp) = (&mut self.traffic, &mut self.prober, &endpoint.queues.qp);
        let mut batch = Batch { traffic, prober, qp, summary: Summary::default() };
        let outcome = match &endpoint.queues.set.share {
            None => endpoint.queues.set.cq.poll_into(&mut batch, usize::MAX),
            Some(share) => share.poll_into(&mut batch),
        };
        if matches!(outcome, Ok(0)) {
            return false;
        }
        let summary = batch.summary;
        self.changed |= summary.changed;
        if summary.has_answer || (summary.has_traffic && self.prober.is_acknowledged()) {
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
        if let Some((is_flushed, end)) = summary.failure {
            let end = if is_flushed { self.removal().unwrap_or(end) } else { end };
            self.apply(Event::Broken(end), now);
        }
        if let Some(error) = breakage {
            return self.break_down(error);
        }
        self.advance();
        self.settle(now);
    }

    /// A removal can flush the queue pair before its event is fetched.
    fn removal(&self) -> Option<End> {
        let device = self.endpoint.as_ref().filter(|_| !self.has_ended())?.queues.qp.device();
        let removed =
            || Error::new(ErrorKind::DeviceRemoved, "use the connection", "the RDMA device was removed");
        (!device.is_present()).then(|| End::Failed(removed().with_errno(libc::ENXIO)))
    }

    /// Lets the traffic post what is due.
    #[inline]
    pub fn advance(&mut self) {
        let (traffic, Some(qp)) = self.parts() else { return };
        match traffic.advance(qp) {
            Ok(changed) => self.changed |= changed,
            Err(error) => self.fail(error),
        }
    }

    /// Does for the peer what a reader would have, and tells whether there was anything to do.
    pub(super) fn relieve(&mut self) -> bool {
        let is_relieved = !self.has_ended() && self.traffic.relieve();
        if is_relieved {
            self.advance();
        }
        is_relieved
    }

    /// Makes the next completion notify the channel. If that took arming, the queue must be drained once more.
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

    pub(super) fn take_notification(&mut self) {
        match self.channel().map(CompletionChannel::try_next) {
            Some(Ok(Some(_))) => self.notification = Notification::Unarmed,
            Some(Err(error)) => self.break_down(error),
            Some(Ok(None)) | None => {}
        }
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
    qp: &'a QueuePair,
    summary: Summary,
}

#[derive(Default)]
struct Summary {
    changed: Interest,
    has_success: bool,
    /// Whether any success was not a probe's, and whether any was of work that the peer has answered or sent.
    has_traffic: bool,
    has_answer: bool,
    /// The best cause so far, and whether it is a mere flush.
    failure: Option<(bool, End)>,
}

impl<T: Traffic> Extend<Completion> for Batch<'_, T> {
    #[inline(always)]
    fn extend<I: IntoIterator<Item = Completion>>(&mut self, completions: I) {
        for completion in completions {
            if completion.is_success() && completion.token() != PROBE {
                self.take_success(completion);
            } else {
                self.take_other(completion);
            }
        }
    }
}

impl<T: Traffic> Batch<'_, T> {
    #[inline(always)]
    fn take_success(&mut self, completion: Completion) {
        self.summary.has_success = true;
        self.summary.has_answer |= !matches!(completion.opcode(), Opcode::Send | Opcode::Write);
        self.summary.has_traffic = true;
        match self.traffic.complete(self.qp, completion) {
            Ok(changed) => self.summary.changed |= changed,
            Err(error) => self.fail(error, false),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_other(&mut self, completion: Completion) {
        let (is_probe, is_flushed) = (completion.token() == PROBE, completion.is_flushed());
        if is_probe {
            self.prober.liveness.complete(completion.is_success());
        }
        match completion.result() {
            Ok(()) => {
                self.summary.has_success = true;
                self.summary.changed |= Interest::FLUSH;
            }
            Err(error) if is_probe => self.fail(error, is_flushed),
            Err(error) => {
                let error = self.traffic.fail(completion, error);
                self.fail(error, is_flushed);
            }
        }
    }

    #[cold]
    fn fail(&mut self, error: Error, is_flushed: bool) {
        self.summary.changed = Interest::ALL;
        if self.summary.failure.as_ref().is_some_and(|&(was_flushed, _)| is_flushed || !was_flushed) {
            return;
        }
        let end = match is_flushed {
            false => End::Failed(error),
            // An iWARP driver flushes the queue pair before the disconnect is reported.
            true if !self.prober.is_acknowledged() => End::Disconnected,
            // No work of ours has failed, so the queue pair failed as a responder.
            true => End::Failed(error.because(
                ErrorKind::ConnectionReset,
                "this end refused an access by the peer: its region is gone or forbids that, or the key is wrong",
            )),
        };
        self.summary.failure = Some((is_flushed, end));
    }
}
