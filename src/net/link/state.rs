//! What a link's lock guards, and how completions change it.

use std::time::Duration;

use super::Traffic;
use super::soft_iwarp::Precaution;
use crate::cm::Identifier;
use crate::net::Config;
use crate::net::queues::Queues;
use crate::net::runtime::Timer;
use crate::verbs::QueuePair;
use crate::{Error, ErrorKind, Result};

/// The kernel's side of a connection.
#[derive(Debug)]
pub struct Endpoint {
    pub id: Identifier,
    pub queues: Queues,
    /// Made at the first wait.
    #[cfg(feature = "tokio")]
    pub(super) registration: Option<tokio::io::unix::AsyncFd<crate::verbs::CompletionChannel>>,
}

impl Endpoint {
    pub fn new(id: Identifier, queues: Queues) -> Self {
        Self {
            id,
            queues,
            #[cfg(feature = "tokio")]
            registration: None,
        }
    }
}

pub struct State<T> {
    pub traffic: T,
    /// Taken out to be released.
    pub(super) endpoint: Option<Endpoint>,
    /// A server may not send until the client has confirmed: its queue pair is not ready before.
    pub(super) is_established: bool,
    /// The kernel has finished the handshake too. Until then it cannot disconnect, only reject.
    pub(super) is_confirmed: bool,
    /// A close has begun, so no more may be sent.
    pub(super) is_closing: bool,
    /// Why the connection has ended.
    pub(super) end: Option<Error>,
    /// This end has disconnected, and the peer has yet to answer.
    pub(super) awaits_answer: bool,
    /// The kernel reported a disconnect that both ends know of.
    pub(super) is_disconnected: bool,
    /// The queue pair has stopped, and its buffers are back.
    pub(super) is_released: bool,
    /// The owner is gone, so the peer's answer releases the link.
    pub(super) is_orphaned: bool,
    /// A close has returned.
    pub(super) is_closed: bool,
    pub(super) is_armed: bool,
    /// The completion queue or its channel failed, as when the device is removed.
    pub(super) is_deaf: bool,
    pub(super) keep_alive: Option<Duration>,
    pub(super) precaution: Precaution,
    /// A precaution's next step or the handshake's deadline, then the next keep-alive, and after the end a release.
    pub(super) timer: Option<Timer>,
    /// Waiters have to look again.
    pub(super) has_changed: bool,
}

impl<T: Traffic> State<T> {
    pub(super) fn new(traffic: T, endpoint: Endpoint, config: &Config, is_client: bool) -> Self {
        Self {
            traffic,
            precaution: Precaution::new(&endpoint.queues.qp, is_client),
            endpoint: Some(endpoint),
            is_established: false,
            is_confirmed: is_client,
            is_closing: false,
            end: None,
            awaits_answer: false,
            is_disconnected: false,
            is_released: false,
            is_orphaned: false,
            is_closed: false,
            is_armed: false,
            is_deaf: false,
            keep_alive: config.keep_alive,
            timer: None,
            has_changed: false,
        }
    }

    /// The traffic and its queue pair, or why the connection has ended.
    pub fn live(&mut self, operation: &'static str) -> Result<(&mut T, &QueuePair)> {
        match (&self.end, &self.endpoint) {
            (None, Some(endpoint)) => Ok((&mut self.traffic, &endpoint.queues.qp)),
            _ => Err(self.end_error(operation)),
        }
    }

    /// The same for sending: `None` until the handshake is over.
    pub fn sending(&mut self, operation: &'static str) -> Result<Option<(&mut T, &QueuePair)>> {
        if self.is_closing {
            return Err(self.end_error(operation));
        }
        let is_established = self.is_established;
        self.live(operation).map(|live| is_established.then_some(live))
    }

    /// The traffic, with its queue pair for as long as the connection lasts.
    pub fn parts(&mut self) -> (&mut T, Option<&QueuePair>) {
        let endpoint = self.endpoint.as_ref().filter(|_| self.end.is_none());
        (&mut self.traffic, endpoint.map(|endpoint| &endpoint.queues.qp))
    }

    /// The id, until it is released.
    pub fn id(&self) -> Option<&Identifier> {
        self.endpoint.as_ref().map(|endpoint| &endpoint.id)
    }

    /// Makes waiters look again, after a change that no completion announces.
    pub fn touch(&mut self) {
        self.has_changed = true;
    }

    pub(super) fn establish(&mut self) {
        if std::mem::replace(&mut self.is_established, true) {
            return;
        }
        self.has_changed = true;
        if let (traffic, Some(qp)) = self.parts()
            && let Err(error) = traffic.start_sending(qp)
        {
            self.end(error);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// Why `operation` cannot be done on a connection that has ended or is closing.
    pub fn end_error(&self, operation: &'static str) -> Error {
        match &self.end {
            Some(error) => error.clone().during(operation),
            None => Error::new(ErrorKind::Disconnected, operation, "the connection was closed at this end"),
        }
    }

    /// Ends the connection and tells the peer. The first cause is the one that is reported.
    pub fn end(&mut self, cause: Error) {
        if self.end.is_some() {
            return;
        }
        (self.end, self.timer, self.has_changed) = (Some(cause), None, true);
        self.tell_peer();
    }

    pub(super) fn tell_peer(&self) {
        if let Some(endpoint) = &self.endpoint {
            // If this fails, dropping the id tells the peer.
            let _ = endpoint.id.disconnect_manual();
        }
    }

    /// Hands the traffic all that has completed.
    pub fn drain(&mut self) {
        while let Some(Endpoint { queues, .. }) = self.endpoint.as_ref().filter(|_| !self.is_deaf) {
            let completion = match queues.cq().poll() {
                Ok(Some(completion)) => completion,
                Ok(None) => return,
                Err(error) => return self.go_deaf(error),
            };
            self.has_changed = true;
            if self.precaution.observe(&completion) {
                continue;
            }
            // The client's first message overtook its confirmation, which may have been lost. The
            // kernel is not told: see `Identifier::notify_established` for the harm that can do.
            let confirms = !self.is_established && completion.is_success();
            // The driver of an iWARP queue pair flushes it before the disconnect is reported.
            let is_peers_close = completion.is_flushed() && queues.is_iwarp();
            match self.traffic.complete(&queues.qp, completion) {
                Ok(()) => {}
                Err(_) if is_peers_close => self.end(closed_by_peer()),
                Err(error) if error.kind() == ErrorKind::Disconnected => {
                    let cause =
                        "the queue pair failed: the network refused a packet, or the peer broke a limit";
                    self.end(error.because(ErrorKind::ConnectionReset, cause));
                }
                Err(error) => self.end(error),
            }
            if confirms {
                self.establish();
            }
        }
    }

    pub(super) fn go_deaf(&mut self, error: Error) {
        (self.is_deaf, self.has_changed) = (true, true);
        self.end(error);
    }
}

pub(super) fn closed_by_peer() -> Error {
    Error::new(ErrorKind::Disconnected, "use the connection", "the peer closed the connection")
}
