//! Connect requests.

use std::fmt;

use super::channel::EventChannel;
use super::event::Event;
use super::id::Identifier;
use super::params::{Params, PeerParams};
use super::queue_pair::QueuePair;
use super::table::{Key, Phase};
use crate::{Error, ErrorKind, Result};

/// A client that waits for an answer. Dropping it rejects the client.
///
/// It does not depend on its listener, which may be dropped first. The kernel does not limit how many
/// fetched requests are unanswered, so a server should.
///
/// It is answered once:
///
/// ```compile_fail,E0382
/// # use ucma::cm::*;
/// fn misuse(request: Request, qp: impl QueuePair) {
///     let _ = request.reject(b"busy");
///     let _ = request.accept(qp, &Params::new());
/// }
/// ```
#[derive(Debug)]
pub struct Request {
    pub(crate) id: Identifier,
    event: Event,
    /// Kept from the event, which needed the id to make sense of it.
    offer: PeerParams,
}

impl Event {
    /// The request, if this is a [`ConnectRequest`](super::EventKind::ConnectRequest).
    /// Any other event is lost, so look at its [`kind`](Self::kind) first.
    #[must_use = "dropping the request rejects the client"]
    pub fn into_request(mut self) -> Option<Request> {
        let offer = self.peer_params().unwrap_or_default();
        Some(Request { id: self.delivery.child.take()?, event: self, offer })
    }
}

impl Request {
    /// The new id, which [`accept`](Self::accept) hands over. Use it to learn the addresses and the
    /// device, to attach a context, and to [`prepare`](Identifier::prepare) a queue pair.
    pub fn id(&self) -> &Identifier {
        &self.id
    }

    /// The listener that the client dialled.
    pub fn listener(&self) -> Key {
        self.event.key()
    }

    /// What the client sent; see [`Event::private_data`].
    pub fn private_data(&self) -> &[u8] {
        self.event.private_data()
    }

    /// What the client offered. A datagram lookup offers nothing.
    pub fn peer_params(&self) -> PeerParams {
        self.offer
    }

    /// Moves the new id to another channel, so that all its events arrive there.
    pub fn migrate(&mut self, channel: &EventChannel) -> Result<()> {
        self.id.migrate(channel)
    }

    /// Makes the queue pair ready to send and accepts the client.
    ///
    /// The outcome is [`Established`](super::EventKind::Established), or an event with an
    /// [`error`](Event::error). A datagram lookup is over with this call.
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, qp: impl QueuePair, params: &Params<'_>) -> Result<Identifier, AnswerError> {
        let outcome = self.id.accept(qp, self.within_offer(params));
        self.finish(outcome)
    }

    /// [`accept`](Self::accept), for a caller who has moved the queue pair to RTS with
    /// [`qp_attributes`](Identifier::qp_attributes).
    pub fn accept_manual(self, qp_number: u32, params: &Params<'_>) -> Result<Identifier, AnswerError> {
        let outcome = self.id.accept_manual(qp_number, self.within_offer(params));
        self.finish(outcome)
    }

    /// Rejects the client, which finds `private_data` in its error.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<(), AnswerError> {
        let outcome = self.id.reject(private_data);
        self.finish(outcome).map(drop)
    }

    /// [`reject`](Self::reject), giving the client's vendor options as the reason.
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(self, private_data: &[u8]) -> Result<(), AnswerError> {
        let outcome = self.id.reject_ece(private_data);
        self.finish(outcome).map(drop)
    }

    fn within_offer<'a>(&self, params: &Params<'a>) -> Params<'a> {
        if self.offer.has_read_depths { params.limited_to(self.offer.read_depths) } else { *params }
    }

    fn finish(self, outcome: Result<()>) -> Result<Identifier, AnswerError> {
        let Err(error) = outcome else { return Ok(self.id) };
        let is_gone = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::DeviceRemoved);
        let request = (self.id.phase() == Phase::Requested && !is_gone).then(|| Box::new(self));
        Err(AnswerError { error, request })
    }
}

/// A failure to accept or reject, with the request if it can still be answered.
///
/// `?` turns it into an [`Error`], and rejects the client.
pub struct AnswerError<R = Request> {
    pub(crate) error: Error,
    pub(crate) request: Option<Box<R>>,
}

impl<R> AnswerError<R> {
    /// Why the answer failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The request, unless the client has left or been answered.
    pub fn into_request(self) -> Option<R> {
        self.request.map(|request| *request)
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn map<S>(self, convert: impl FnOnce(R) -> S) -> AnswerError<S> {
        AnswerError { error: self.error, request: self.request.map(|request| Box::new(convert(*request))) }
    }
}

impl<R> From<AnswerError<R>> for Error {
    fn from(failure: AnswerError<R>) -> Self {
        failure.error
    }
}

impl<R> From<AnswerError<R>> for std::io::Error {
    fn from(failure: AnswerError<R>) -> Self {
        failure.error.into()
    }
}

impl<R> fmt::Display for AnswerError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<R> fmt::Debug for AnswerError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<R> std::error::Error for AnswerError<R> {}
