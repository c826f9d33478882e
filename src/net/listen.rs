//! A server's side: the queue of requests, and answering one.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::Config;
use super::bound::Bound;
use super::link::{Endpoint, Facts, Link, Owner, Parts, Traffic};
use super::queues::Queues;
use super::runtime::{Disposal, Driver, Handler, Lane, Mailbox, Runtime, Ticket, Waiters, within};
use super::target::Target;
use crate::cm::{AnswerError, DevicePort, Event, EventKind, Identifier, Request};
use crate::deadline::Deadline;
use crate::sync::Mutex;
use crate::verbs::Device;
use crate::{Address, Error, ErrorKind, Result};

pub const ACCEPT: &str = "accept";

#[derive(Debug)]
pub struct Acceptor {
    /// Dropped by the caller, not a worker, so that the port is free when the drop returns.
    _id: Identifier,
    lobby: Disposal<Arc<Lobby>>,
    driver: Driver,
    runtime: Runtime,
    config: Arc<Config>,
    pub local: Address,
}

#[derive(Debug)]
struct Lobby {
    limit: usize,
    waiting: Mutex<Waiting>,
    waiters: Arc<Waiters>,
}

#[derive(Debug, Default)]
struct Waiting {
    requests: VecDeque<Request>,
    end: Option<Error>,
}

impl Acceptor {
    /// Listens on the first of the target's addresses that works.
    pub async fn bind(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        let lane = if runtime == Runtime::Blocking { Lane::Inline } else { Lane::Slow };
        let mut addresses = target?.resolve(lane).await?.into_iter();
        let first = addresses.next().ok_or_else(|| Error::os("bind", libc::EADDRNOTAVAIL))?;
        Self::bind_to(first, config, runtime).or_else(|error| {
            addresses.find_map(|other| Self::bind_to(other, config, runtime).ok()).ok_or(error)
        })
    }

    fn bind_to(address: Address, config: &Config, runtime: Runtime) -> Result<Self> {
        Self::listen(Bound::new(address, config)?, config, runtime)
    }

    pub fn listen(bound: Bound, config: &Config, runtime: Runtime) -> Result<Self> {
        let Bound { id, mailbox, driver, local } = bound;
        let lobby =
            Arc::new(Lobby { limit: config.max_pending, waiting: Mutex::default(), waiters: Arc::default() });
        mailbox.forward_to(&lobby);
        driver.watch_over(Arc::downgrade(&lobby) as _);
        config.set_path_options(&id)?;
        id.listen(config.backlog)?;
        let config = Arc::new(config.clone());
        Ok(Self { _id: id, lobby: Disposal::new(lobby, runtime.lane()), driver, runtime, config, local })
    }

    /// Cancel-safe: a request leaves the queue only in the poll that returns it.
    pub async fn next(&self, timeout: Option<Duration>) -> Result<Caller> {
        if self.driver.is_inherited() {
            return Err(Error::inherited(ACCEPT));
        }
        let mut ticket = Ticket::default();
        let next = std::future::poll_fn(|cx| self.poll_next(&mut ticket, cx.waker()));
        let outcome = within(&self.driver, Deadline::after(timeout), next).await;
        outcome.unwrap_or_else(|| Err(no_client_in_time())).map_err(|error| error.with_local(self.local))
    }

    pub fn poll_next(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<Caller>> {
        loop {
            let mut waiting = self.lobby.waiting.lock();
            let request = match (waiting.requests.pop_front(), &waiting.end) {
                (Some(request), _) => request,
                (None, Some(error)) => return Poll::Ready(Err(error.clone())),
                (None, None) => {
                    ticket.enlist(&self.lobby.waiters, waker);
                    return Poll::Pending;
                }
            };
            drop(waiting);
            // It fails if the request's device has gone, which is no reason to stop listening.
            if let Ok(caller) = self.greet(request) {
                return Poll::Ready(Ok(caller));
            }
        }
    }

    /// The next client that can be accepted. Those that have left are passed over.
    ///
    /// An answer in progress waits in `unclaimed` if this is cancelled, and another call takes it up.
    pub async fn accept<T: Traffic>(&self, unclaimed: &Unclaimed<T>) -> Result<Owner<T>> {
        loop {
            let answer = self.next_answer(unclaimed).await?;
            let mut claim = Claim { answer: Some(answer), unclaimed, waiters: &self.lobby.waiters };
            match std::future::poll_fn(|cx| claim.poll(cx)).await.map_err(Error::from) {
                Err(error) if is_the_clients_doing(&error) => {}
                outcome => return outcome,
            }
        }
    }

    async fn next_answer<T: Traffic>(&self, unclaimed: &Unclaimed<T>) -> Result<Answer<T>> {
        if self.driver.is_inherited() {
            return Err(Error::inherited(ACCEPT));
        }
        let (mut ticket, resume) = (Ticket::default(), || unclaimed.0.lock().pop().map(Ok));
        let next = std::future::poll_fn(|cx| {
            let answer = resume().or_else(|| match self.poll_next(&mut ticket, cx.waker()) {
                Poll::Ready(caller) => Some(caller.map(|caller| Box::pin(caller.accept(None)) as _)),
                // One that was left before this call enlisted has woken nobody.
                Poll::Pending => resume(),
            });
            answer.map_or(Poll::Pending, Poll::Ready)
        });
        next.await.map_err(|error| error.with_local(self.local))
    }

    fn greet(&self, request: Request) -> Result<Caller> {
        let request = Disposal::new(request, self.runtime.lane());
        let id = request.id();
        let (local, peer, device) = (id.local_addr()?, id.peer_addr()?, id.device()?);
        let (driver, config) = (self.driver.clone(), Arc::clone(&self.config));
        Ok(Caller { request, local, peer, device, driver, config, runtime: self.runtime })
    }

    pub fn shutdown(&self) {
        if !self.driver.is_inherited() {
            drop(Disposal::new(self.lobby.close(shut_down()), self.runtime.lane()));
        }
    }
}

pub fn no_client_in_time() -> Error {
    Error::new(ErrorKind::TimedOut, ACCEPT, "no client came in time").with_errno(libc::ETIMEDOUT)
}

pub fn shut_down() -> Error {
    Error::new(ErrorKind::Shutdown, ACCEPT, "the listener was shut down")
}

/// Such as a client that has left, or whose request cannot be put into a queue pair.
fn is_the_clients_doing(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        ConnectionAborted | ConnectionReset | InvalidState | Protocol | TimedOut | Unreachable
    )
}

type Answer<T> = Pin<Box<dyn Future<Output = Result<Owner<T>, AnswerError<Caller>>> + Send>>;

/// Answers that were in progress when their `accept` was cancelled.
pub struct Unclaimed<T: Traffic>(Mutex<Vec<Answer<T>>>);

impl<T: Traffic> Default for Unclaimed<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct Claim<'a, T: Traffic> {
    answer: Option<Answer<T>>,
    unclaimed: &'a Unclaimed<T>,
    waiters: &'a Waiters,
}

impl<T: Traffic> Claim<'_, T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Owner<T>, AnswerError<Caller>>> {
        let outcome = ready!(self.answer.as_mut().map_or(Poll::Pending, |answer| answer.as_mut().poll(cx)));
        self.answer = None;
        Poll::Ready(outcome)
    }
}

impl<T: Traffic> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        if let Some(answer) = self.answer.take() {
            self.unclaimed.0.lock().push(answer);
            self.waiters.wake_all();
        }
    }
}

impl Lobby {
    /// Gives the requests, to be rejected.
    fn close(&self, error: Error) -> VecDeque<Request> {
        let mut waiting = self.waiting.lock();
        waiting.end.get_or_insert(error);
        let requests = std::mem::take(&mut waiting.requests);
        drop(waiting);
        self.waiters.wake_all();
        requests
    }
}

impl Handler for Lobby {
    fn handle(&self, event: Event) {
        if let Some(error) = event.error().filter(|_| event.kind() == EventKind::DeviceRemoved) {
            return self.fail(error.during(ACCEPT));
        }
        let Some(request) = event.into_request() else { return };
        let mut waiting = self.waiting.lock();
        if waiting.end.is_some() || waiting.requests.len() >= self.limit {
            drop(waiting);
            return drop(request);
        }
        waiting.requests.push_back(request);
        drop(waiting);
        self.waiters.wake_all();
    }

    fn fail(&self, error: Error) {
        drop(Disposal::new(self.close(error), Lane::Quick));
    }
}

/// A request, with what its listener knew.
#[derive(Debug)]
pub struct Caller {
    pub request: Disposal<Request>,
    pub local: Address,
    pub peer: Address,
    pub device: DevicePort,
    driver: Driver,
    config: Arc<Config>,
    runtime: Runtime,
}

impl Caller {
    /// Answers, and does not wait for the client's confirmation: so a vanished client delays no one.
    pub async fn accept<T: Traffic>(self, config: Option<&Config>) -> Result<Owner<T>, AnswerError<Self>> {
        let config = config.unwrap_or(&self.config).clone();
        self.runtime.lane().run(move || self.answer(config)).await
    }

    pub fn answer<T: Traffic>(self, config: Config) -> Result<Owner<T>, AnswerError<Self>> {
        let facts = Facts {
            local: self.local,
            peer: self.peer,
            peer_private_data: self.request.private_data().into(),
            peer_params: self.request.peer_params(),
            setup_times: None,
        };
        let (traffic, queues, private_data) = match self.prepare::<T>(&config, &facts) {
            Ok(prepared) => prepared,
            Err(error) => {
                let is_gone = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::DeviceRemoved);
                let error = error.with_local(self.local).with_peer(self.peer);
                return Err(AnswerError { error, request: (!is_gone).then(|| Box::new(self)) });
            }
        };
        let mailbox = Arc::new(Mailbox::default());
        self.request.id().set_context(Arc::clone(&mailbox) as _);
        let runtime = self.runtime;
        let accept = |request: Request| {
            request.accept(&queues.qp, &config.params.with_own_retry_limit().private_data(&private_data))
        };
        let (id, driver) = self.consume(accept)?;
        let parts = Parts { endpoint: Endpoint::new(id, queues), traffic, mailbox, driver, runtime, config };
        Ok(Link::adopt(parts, facts, false))
    }

    fn prepare<T: Traffic>(&self, config: &Config, facts: &Facts) -> Result<(T, Queues, Vec<u8>)> {
        let id = self.request.id();
        config.set_path_options(id)?;
        let (mut traffic, mut queues) = T::open(config, &Device::open(self.device)?)?;
        queues.prepare(id)?;
        let private_data = traffic.prepare(&queues.qp, config)?;
        traffic.meet(&queues.qp, config, facts)?;
        Ok((traffic, queues, private_data))
    }

    pub fn reject(self, private_data: &[u8]) -> Result<(), AnswerError<Self>> {
        // Not `Request::reject`, which would destroy the id on this thread.
        let Err(error) = self.request.id().reject(private_data) else { return Ok(()) };
        Err(AnswerError { request: (error.kind() == ErrorKind::TooLarge).then(|| Box::new(self)), error })
    }

    /// Hands the request to `answer`, and puts it back in its place if it comes back.
    fn consume<V>(
        self,
        answer: impl FnOnce(Request) -> Result<V, AnswerError>,
    ) -> Result<(V, Driver), AnswerError<Self>> {
        match answer(self.request.into_inner()) {
            Ok(value) => Ok((value, self.driver)),
            Err(failure) => {
                let Self { local, peer, device, driver, config, runtime, .. } = self;
                let request = |request| Disposal::new(request, runtime.lane());
                Err(failure.map(|back| Self {
                    request: request(back),
                    local,
                    peer,
                    device,
                    driver,
                    config,
                    runtime,
                }))
            }
        }
    }
}
