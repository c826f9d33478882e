//! The accept queue: the requests that wait for the program, and the connections that were made ahead of it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::client::Client;
use crate::cm::{Event, EventChannel, EventKind, Identifier};
use crate::net::config::Config;
use crate::net::conn::{Handshake, Owner};
use crate::net::reactor::{Interest, Reactor, Registration, Route, Runtime, Source, Waiters, isolate};
use crate::net::stats::{Accepted, ListenerStats};
use crate::sync::{Guard, Mutex};
use crate::{Address, Error, ErrorKind, Result};

pub const ACCEPT: &str = "accept";

/// A program that has left a connection waiting for this long is not accepting.
const STALL: Duration = Duration::from_millis(250);

/// After a failover, the address can reach its new device some time after the news does.
const REBIND_INTERVAL: Duration = Duration::from_millis(250);

pub struct AcceptQueue<T: Handshake> {
    state: Mutex<Queue<T>>,
    pub waiters: Arc<Waiters>,
    pub reactor: Reactor,
    pub runtime: Runtime,
    accepted: Arc<Accepted>,
    /// The address that the id is bound to.
    address: Address,
    is_local_only: bool,
    this: Weak<Self>,
}

pub struct Queue<T: Handshake> {
    pub id: Option<Identifier>,
    /// Whether it has no id, and is to try for one at the next timer.
    must_rebind: bool,
    pub config: Arc<Config>,
    /// How many may be answered ahead of `accept`, and how many of those with all their buffers.
    backlog: (usize, usize),
    pub requests: VecDeque<Client>,
    request_count: u64,
    /// How many calls of `accept` wait for a worker's answer.
    pub demand: usize,
    answering: usize,
    answered: VecDeque<Owner<T>>,
    /// When the oldest of those became the oldest.
    waiting_since: Instant,
    /// Why no more clients will come.
    pub end: Option<Error>,
    registration: Registration,
}

impl<T: Handshake> AcceptQueue<T> {
    /// It takes over `id`, which has yet to listen.
    pub fn new(
        id: Identifier,
        address: Address,
        is_local_only: bool,
        config: &Config,
        reactor: Reactor,
        runtime: Runtime,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let queue = Queue {
                id: Some(id),
                must_rebind: false,
                config: Arc::new(config.clone()),
                backlog: T::backlog(config),
                requests: VecDeque::new(),
                request_count: 0,
                demand: 0,
                answering: 0,
                answered: VecDeque::new(),
                waiting_since: Instant::now(),
                end: None,
                registration: reactor.register(this.clone()),
            };
            Self {
                state: Mutex::new(queue),
                waiters: Arc::default(),
                reactor,
                runtime,
                accepted: Arc::default(),
                address,
                is_local_only,
                this: this.clone(),
            }
        })
    }

    /// The queue, unless this came through a fork.
    pub fn enter(&self) -> Result<Guard<'_, Queue<T>>> {
        if self.reactor.is_inherited() { Err(Error::inherited(ACCEPT)) } else { Ok(self.state.lock()) }
    }

    pub fn stats(&self) -> ListenerStats {
        if self.reactor.is_inherited() {
            return ListenerStats::default();
        }
        let sum = self.accepted.sum();
        let queue = self.state.lock();
        ListenerStats { requests: queue.request_count, pending: queue.requests.len(), ..sum }
    }

    /// Gives another config to the clients that are yet to be answered.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        let mut queue = self.enter()?;
        (queue.config, queue.backlog) = (Arc::new(config.clone()), T::backlog(config));
        drop(queue);
        self.fill();
        Ok(())
    }

    /// Has workers answer as many requests as the backlog or the waiting calls ask for.
    pub fn fill(&self) {
        while let Some((client, config)) = self.next_to_answer()
            && let Some(this) = self.this.upgrade()
        {
            self.reactor.quick().spawn(move || this.deliver(client.serve(config)));
        }
    }

    fn next_to_answer(&self) -> Option<(Client, Arc<Config>)> {
        let mut queue = self.state.lock();
        let ((most, in_full), ahead) = (queue.backlog, queue.answering + queue.answered.len());
        if queue.requests.is_empty() || ahead >= most.max(queue.demand) {
            return None;
        }
        let mut config = Arc::clone(&queue.config);
        if ahead >= in_full.max(queue.demand) {
            // Better to wait for the program, as long as that is coming.
            let stalls_at = queue.waiting_since + STALL;
            if queue.answered.is_empty() || Instant::now() < stalls_at {
                if !queue.answered.is_empty() {
                    queue.registration.wake_by(stalls_at);
                }
                return None;
            }
            config = Arc::new(T::with_least_memory(&config));
        }
        queue.answering += 1;
        queue.next_request().map(|client| (client, config))
    }

    fn deliver(&self, connection: Option<Owner<T>>) {
        let mut queue = self.state.lock();
        queue.answering -= 1;
        if queue.end.is_some() {
            drop(queue);
            return self.discard(connection.into_iter().collect());
        }
        if let Some(connection) = connection {
            if queue.answered.is_empty() {
                queue.waiting_since = Instant::now();
            }
            queue.answered.push_back(connection);
        }
        drop(queue);
        self.waiters.wake_all();
        self.fill();
    }

    /// Closing waits for the client, who may be in this process and need a quick worker.
    fn discard(&self, connections: VecDeque<Owner<T>>) {
        for connection in connections {
            self.reactor.slow().spawn(move || drop(connection));
        }
    }

    /// Rejects all who wait, closes what was not accepted, and fails every call.
    pub fn close(&self, cause: Error) {
        let mut queue = self.state.lock();
        queue.end.get_or_insert(cause);
        let (requests, answered) = (std::mem::take(&mut queue.requests), std::mem::take(&mut queue.answered));
        drop(queue);
        self.waiters.wake_all();
        drop(requests);
        self.discard(answered);
    }

    fn admit(&self, event: Event) {
        let Some(request) = event.into_request() else { return };
        let mut queue = self.state.lock();
        queue.request_count += 1;
        let config = Arc::clone(&queue.config);
        drop(queue);
        // It fails if the request's device has gone, which is no reason to stop listening.
        let client = match Client::new(request, &config, &self.accepted, &self.reactor, self.runtime) {
            Ok(client) => client,
            Err(error) => return self.accepted.count_rejection(None, &error),
        };
        if self.is_local_only && !client.is_from_this_host() {
            return client.turn_away(&Error::new(
                ErrorKind::PermissionDenied,
                ACCEPT,
                "the listener is on localhost",
            ));
        }
        let mut queue = self.state.lock();
        if queue.end.is_some() {
            return drop(queue);
        }
        queue.requests.push_back(client);
        if queue.requests.len() > config.max_pending {
            let surplus = queue.surplus_request();
            drop(queue);
            let full =
                Error::new(ErrorKind::QueueFull, ACCEPT, "too many clients are waiting to be accepted");
            return surplus.into_iter().for_each(|client| client.turn_away(&full));
        }
        let answers_ahead = queue.backlog.0 > 0;
        drop(queue);
        if answers_ahead {
            return self.fill();
        }
        // A thread that is woken is sure to look. A task may never be polled again.
        self.waiters.wake(
            Interest::READ,
            None,
            if self.runtime == Runtime::Blocking { 1 } else { usize::MAX },
        );
        self.waiters.wake(Interest::WRITE, None, usize::MAX);
    }

    /// After a bond has failed over, the id is bound to a device that no longer has the address.
    fn listen_again(&self) {
        self.this.upgrade().into_iter().for_each(|this| self.reactor.quick().spawn(|| this.rebind()));
    }

    /// Like a TCP listener whose address is gone, it waits for as long as that takes.
    fn rebind(self: Arc<Self>) {
        let mut queue = self.state.lock();
        let (old, config) = (queue.id.take(), Arc::clone(&queue.config));
        if queue.end.is_some() || !(std::mem::take(&mut queue.must_rebind) || old.is_some()) {
            return drop(queue);
        }
        drop(queue);
        let is_first_try = old.map(drop).is_some();

        let route = Route::new();
        route.forward_to(&self);
        let listen = |channel: &EventChannel| {
            let id = config.id_builder(channel)?.context(Arc::clone(&route) as _).create()?;
            config.set_bind_options(&id)?;
            id.bind(self.address)?;
            listen::<T>(&id, &config).map(|()| id)
        };
        let outcome = self.reactor.with_channel(listen);
        if is_first_try && let Err(error) = &outcome {
            isolate(|| trace_unbound(self.address, error));
        }
        let mut queue = self.state.lock();
        if queue.end.is_none() {
            queue.must_rebind = outcome.is_err();
            queue.id = outcome.ok();
            queue.registration.wake_by(Instant::now() + REBIND_INTERVAL);
        }
    }
}

#[cfg_attr(not(feature = "tracing"), expect(unused_variables))]
fn trace_unbound(address: Address, error: &Error) {
    #[cfg(feature = "tracing")]
    tracing::warn!(target: "ucma", %address, kind = ?error.kind(), cause = %error.cause(), "a listener waits to bind again");
}

/// Makes a bound id listen.
pub fn listen<T: Handshake>(id: &Identifier, config: &Config) -> Result<()> {
    config.set_path_options(id)?;
    // The kernel's backlog drops or resets what overflows it. Where the setting means ours, that stays at its most.
    id.listen(if T::backlog(config).0 > 0 { 0 } else { config.backlog })
}

impl<T: Handshake> Queue<T> {
    /// The oldest, or the newest once the oldest is stale. Clients that give up ask again, so a server that has
    /// fallen behind would otherwise spend all its time on requests that are already dead.
    pub fn next_request(&mut self) -> Option<Client> {
        if self.requests.front()?.is_stale() { self.requests.pop_back() } else { self.requests.pop_front() }
    }

    /// The one that [`Self::next_request`] would come to last.
    fn surplus_request(&mut self) -> Option<Client> {
        if self.requests.front()?.is_stale() { self.requests.pop_front() } else { self.requests.pop_back() }
    }

    /// The next connection that a worker has made, or why none will come.
    pub fn take_answered(&mut self) -> Option<Result<Owner<T>>> {
        let next = self.answered.pop_front();
        if next.is_some() && !self.answered.is_empty() {
            self.waiting_since = Instant::now();
        }
        next.map(Ok).or_else(|| self.end.clone().map(Err))
    }

    pub fn has_answered(&self) -> bool {
        !self.answered.is_empty() || self.end.is_some()
    }

    pub fn answers_ahead(&self) -> bool {
        self.backlog.0 > 0
    }
}

impl<T: Handshake> Source for AcceptQueue<T> {
    fn on_event(&self, event: Event) {
        match (event.kind(), event.error()) {
            (EventKind::DeviceRemoved, Some(error)) => self.close(error.during(ACCEPT)),
            (EventKind::AddressChanged, _) => self.listen_again(),
            _ => self.admit(event),
        }
    }

    fn on_timer(&self) {
        let mut queue = self.state.lock();
        queue.registration.cancel_timer();
        let must_rebind = queue.must_rebind;
        drop(queue);
        if must_rebind {
            self.listen_again();
        }
        self.fill();
    }

    fn on_channel(&self, channel: Result<&EventChannel, &Error>) {
        let mut guard = self.state.lock();
        let queue = &mut *guard;
        let moved = channel.map_err(Error::clone).and_then(|channel| {
            // One that cannot move fails when it is answered.
            queue.requests.iter_mut().for_each(|client| _ = client.migrate(channel));
            queue.id.as_mut().map_or(Ok(()), |id| id.move_to(channel))
        });
        drop(guard);
        if let Err(error) = moved {
            self.close(error);
        }
    }
}
