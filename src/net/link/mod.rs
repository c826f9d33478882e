//! A connection's id and queues, whatever is spoken over them: its state, waits and end.

mod close;
mod events;
mod soft_iwarp;
mod wait;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Duration;

pub use close::{LAST_ACKNOWLEDGEMENTS, Owner};
#[cfg(feature = "tokio")]
pub use wait::Spin;
pub use wait::Wait;

use self::soft_iwarp::Precaution;
use super::queues::{Queues, Shape};
use super::runtime::{Driver, Mailbox, Runtime, Timer, Waiters};
use super::{Config, SetupTimes};
use crate::cm::{Identifier, PeerParams};
use crate::sync::Mutex;
use crate::verbs::{Buffer, Completion, Device, ProtectionDomain, QueuePair};
use crate::{Address, Error, ErrorKind, Result};

/// What travels over a link. Every call but `open` is made under the link's lock.
pub trait Traffic: Send + Sized + 'static {
    /// Makes the queues for it, and its own memory.
    fn open(config: &Config, device: &Device) -> Result<(Self, Queues)>;

    /// Posts the first receives, and gives the private data for the handshake.
    fn prepare(&mut self, qp: &QueuePair, config: &Config) -> Result<Vec<u8>>;

    /// Sees what the peer offers, after `prepare` and before this end agrees. An error rejects the peer.
    fn meet(&mut self, qp: &QueuePair, config: &Config, facts: &Facts) -> Result<()>;

    /// The handshake is over, so it may send. An error ends the connection.
    fn start_sending(&mut self, _qp: &QueuePair) -> Result<()> {
        Ok(())
    }

    /// Takes every completion, failed ones too. An error ends the connection.
    fn complete(&mut self, qp: &QueuePair, completion: Completion) -> Result<()>;

    /// Whether all that was posted to the send queue has completed.
    fn is_flushed(&self) -> bool;

    /// Whether something that the caller was told is on its way has failed.
    fn has_lost_data(&self) -> bool;

    /// Whether, though flushed, it cannot tell if the peer has all. A close then lets the peer go first.
    fn is_in_doubt(&self) -> bool {
        false
    }

    /// It is flushed and about to close. Tells whether it has posted work that will end its doubt.
    fn ask_for_receipt(&mut self, _qp: &QueuePair) -> bool {
        false
    }

    /// Called at each keep-alive interval. An error ends the connection.
    fn keep_alive(&mut self, qp: &QueuePair) -> Result<()>;

    /// The queue pair has stopped with `posted` still on it. Gives the buffers that a pool may keep.
    fn reclaim(&mut self, posted: Vec<Buffer>, shape: Shape) -> Vec<Buffer>;
}

/// What the handshake established.
#[derive(Debug)]
pub struct Facts {
    pub local: Address,
    pub peer: Address,
    pub peer_private_data: Box<[u8]>,
    pub peer_params: PeerParams,
    /// A client's only.
    pub setup_times: Option<SetupTimes>,
}

/// The kernel's side of a connection.
#[derive(Debug)]
pub struct Endpoint {
    pub id: Identifier,
    pub queues: Queues,
    /// Made at the first wait.
    #[cfg(feature = "tokio")]
    registration: Option<tokio::io::unix::AsyncFd<crate::verbs::CompletionChannel>>,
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

pub struct Link<T> {
    state: Mutex<State<T>>,
    waiters: Arc<Waiters>,
    this: Weak<Self>,
    driver: Driver,
    pub runtime: Runtime,
    pub config: Config,
    pub facts: Facts,
    pub pd: ProtectionDomain,
}

pub struct State<T> {
    pub traffic: T,
    /// Taken out to be released.
    endpoint: Option<Endpoint>,
    /// A server may not send until the client has confirmed: its queue pair is not ready before.
    is_established: bool,
    /// The kernel has finished the handshake too. Until then it cannot disconnect, only reject.
    is_confirmed: bool,
    /// A close has begun, so no more may be sent.
    is_closing: bool,
    /// Why the connection has ended.
    end: Option<Error>,
    /// This end has disconnected, and the peer has yet to answer.
    awaits_answer: bool,
    /// The kernel reported a disconnect that both ends know of.
    is_disconnected: bool,
    /// The queue pair has stopped, and its buffers are back.
    is_released: bool,
    /// The owner is gone, so the peer's answer releases the link.
    is_orphaned: bool,
    /// A close has returned.
    is_closed: bool,
    is_armed: bool,
    /// The completion queue or its channel failed, as when the device is removed.
    is_deaf: bool,
    keep_alive: Option<Duration>,
    precaution: Precaution,
    /// A precaution's next step or the handshake's deadline, then the next keep-alive, and after the end a release.
    timer: Option<Timer>,
    /// Waiters have to look again.
    has_changed: bool,
}

impl<T: Traffic> Link<T> {
    /// Takes over from the handshake, which for a server still awaits the client's confirmation.
    pub fn adopt(parts: Parts<T>, facts: Facts, is_established: bool) -> Owner<T> {
        let Parts { endpoint, traffic, mailbox, driver, runtime, config } = parts;
        let pd = endpoint.queues.qp.protection_domain().clone();
        let state = Mutex::new(State {
            traffic,
            precaution: Precaution::new(&endpoint.queues.qp, is_established),
            endpoint: Some(endpoint),
            is_established: false,
            is_confirmed: is_established,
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
        });
        let waiters = Arc::default();
        let link = Arc::new_cyclic(|this| Self {
            state,
            waiters,
            this: this.clone(),
            driver,
            runtime,
            config,
            facts,
            pd,
        });
        let mut state = link.lock();
        if is_established {
            state.establish();
        }
        link.set_timer(&mut state);
        drop(state);
        mailbox.forward_to(&link);
        Owner(link)
    }

    /// The state, unless this came through a fork.
    pub fn enter(&self, operation: &'static str) -> Result<Locked<'_, T>> {
        if self.driver.is_inherited() { Err(Error::inherited(operation)) } else { Ok(self.lock()) }
    }

    fn lock(&self) -> Locked<'_, T> {
        Locked { guard: Some(self.state.lock()), waiters: &self.waiters }
    }

    pub fn addressed(&self, error: Error) -> Error {
        error.with_local(self.facts.local).with_peer(self.facts.peer)
    }
}

/// What a handshake hands to [`Link::adopt`].
pub struct Parts<T> {
    pub endpoint: Endpoint,
    pub traffic: T,
    pub mailbox: Arc<Mailbox>,
    pub driver: Driver,
    pub runtime: Runtime,
    pub config: Config,
}

impl<T: Traffic> State<T> {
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

    fn establish(&mut self) {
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

    fn tell_peer(&self) {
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

    fn go_deaf(&mut self, error: Error) {
        (self.is_deaf, self.has_changed) = (true, true);
        self.end(error);
    }
}

fn closed_by_peer() -> Error {
    Error::new(ErrorKind::Disconnected, "use the connection", "the peer closed the connection")
}

/// The locked state. If that has changed, waiters are woken once it is unlocked.
pub struct Locked<'a, T> {
    /// `None` only in `drop`.
    guard: Option<MutexGuard<'a, State<T>>>,
    waiters: &'a Waiters,
}

impl<T> Deref for Locked<'_, T> {
    type Target = State<T>;

    fn deref(&self) -> &State<T> {
        self.guard.as_ref().expect("held until drop")
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut State<T> {
        self.guard.as_mut().expect("held until drop")
    }
}

impl<T> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        let has_changed = std::mem::take(&mut self.has_changed);
        self.guard = None;
        if has_changed {
            self.waiters.wake_all();
        }
    }
}
