//! What an endpoint's threads share.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::process;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use ucma::cm::{EventChannel, Identifier, Key};
use ucma::{Error, ErrorKind, Result};

use super::peer::{Holder, Peer, Workshop};
use crate::config::Config;
use crate::error::exhausted;
use crate::proto::{Port, session_closed};
use crate::registry::{Domain, Registry};
use crate::signal::{Signal, Waiters, lock};

pub const OPEN: &str = "open the endpoint";

pub struct Listening {
    pub id: Identifier,
    /// Whether it stands in for a loopback address, and so takes only clients of this host.
    pub is_local: bool,
    /// The sessions that have not been accepted.
    pub backlog: VecDeque<u64>,
    pub failure: Option<Error>,
    pub waiters: Waiters,
}

/// A session whose first connection is being dialled.
pub struct Connecting {
    pub deadline: Instant,
    /// Gives the address that has answered.
    pub outcome: Arc<Signal<Result<SocketAddr>>>,
}

#[derive(Default)]
pub struct Engine {
    pub peers: BTreeMap<u64, Peer>,
    pub connecting: BTreeMap<u64, Connecting>,
    last_number: u64,
    pub listeners: BTreeMap<Key, Listening>,
    /// For IPv4 and IPv6, the listener for the further links of all sessions.
    pub joiners: [Option<Identifier>; 2],
    pub domains: Vec<Arc<Domain>>,
    /// The addresses for rails, as of the last scan.
    pub ports: Vec<Port>,
    pub scanned_at: Option<Instant>,
    pub is_scanning: bool,
    /// Whether the caller has dropped every handle that could make a session.
    pub is_abandoned: bool,
    pub shop: Workshop,
}

impl Engine {
    pub fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Changes a session, and then does what that calls for.
    pub fn update<T>(
        &mut self,
        number: u64,
        now: Instant,
        change: impl FnOnce(&mut Peer, &mut Workshop) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(&number)?;
        let output = change(peer, &mut self.shop);
        let (has_changed, has_ended) = (peer.drive(&mut self.shop, now), peer.session.end().is_some());
        if let (Holder::Listener(key), true) = (peer.holder, has_changed)
            && let Some(listening) = self.listeners.get_mut(&key)
        {
            self.shop.to_wake.take(&mut listening.waiters);
            if !peer.session.has_begun() {
                listening.backlog.retain(|&other| other != number);
                peer.holder = Holder::Nobody;
            }
        }
        if has_ended && peer.holder == Holder::Nobody {
            self.peers.remove(&number);
        }
        Some(output)
    }

    /// Closes a session that nobody holds any more, or gives up its dial.
    pub fn release(&mut self, number: u64) {
        let now = Instant::now();
        self.connecting.remove(&number);
        self.update(number, now, |peer, _| {
            peer.holder = Holder::Nobody;
            peer.session.close(now);
        });
    }

    pub fn poll_accept(&mut self, key: Key, cx: &Context<'_>) -> Poll<Result<(u64, SocketAddr)>> {
        let Some(listening) = self.listeners.get_mut(&key) else { return Poll::Pending };
        let has_begun = |number| self.peers.get(number).is_some_and(|peer| peer.session.has_begun());
        let number = listening.backlog.iter().position(has_begun).and_then(|at| listening.backlog.remove(at));
        match (number.and_then(|number| self.peers.get_mut(&number)), &listening.failure) {
            (Some(peer), _) => {
                peer.holder = Holder::Caller;
                Poll::Ready(Ok((peer.number, peer.remote)))
            }
            (None, Some(failure)) => Poll::Ready(Err(failure.clone())),
            (None, None) => listening.waiters.add(cx),
        }
    }

    /// Gives the id, to be dropped outside the lock.
    pub fn stop_listening(&mut self, key: Key) -> Option<Identifier> {
        let Listening { id, backlog, .. } = self.listeners.remove(&key)?;
        backlog.into_iter().for_each(|number| self.release(number));
        Some(id)
    }
}

pub struct Shared {
    engine: Mutex<Engine>,
    pub config: Config,
    pub registry: Arc<Registry>,
    /// For all ids but those that are being dialled.
    pub events: EventChannel,
    pub epoll: Epoll,
    pub bell: EventFd,
    process: u32,
}

impl Shared {
    pub fn new(config: Config) -> Result<Self> {
        let failed = |errno| exhausted(OPEN, errno);
        Ok(Self {
            engine: Mutex::default(),
            config,
            registry: Arc::default(),
            events: EventChannel::open()?,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?,
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(failed)?,
            process: process::id(),
        })
    }

    pub fn check_process(&self) -> Result<()> {
        let cause = "it was made before a fork and belongs to the parent; open a new one";
        let inherited = || Error::new(ErrorKind::ProcessChanged, "use the endpoint", cause);
        (process::id() == self.process).then_some(()).ok_or_else(inherited)
    }

    /// [`locked`](Self::locked), for a caller's thread, which may be in a forked child.
    pub fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        self.check_process().map(|()| self.locked(work))
    }

    /// Runs `work` under the lock, and afterwards wakes those whom it concerns.
    pub fn locked<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = lock(&self.engine);
        let output = work(&mut engine);
        let to_wake = std::mem::take(&mut engine.shop.to_wake);
        drop(engine);
        to_wake.wake();
        output
    }

    pub fn wake_driver(&self) {
        // It fails only if it is already readable.
        let _ = self.bell.write(1);
    }
}

/// Leads to a session, but does not keep it open.
#[derive(Clone)]
pub struct SessionRef {
    pub shared: Arc<Shared>,
    pub number: u64,
}

impl SessionRef {
    /// Changes the session, and then does what that calls for.
    pub fn with<T>(&self, change: impl FnOnce(&mut Peer, Instant) -> T) -> Result<T> {
        let output = self.shared.with(|engine| {
            let now = Instant::now();
            engine.update(self.number, now, |peer, _| change(peer, now))
        });
        output?.ok_or_else(|| session_closed("use the session"))
    }

    /// For what calls for nothing.
    pub fn look<T>(&self, look: impl FnOnce(&mut Peer) -> T) -> Result<T> {
        let output = self.shared.with(|engine| engine.peers.get_mut(&self.number).map(look));
        output?.ok_or_else(|| session_closed("use the session"))
    }
}
