//! Answering one request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cm::{AnswerError, DevicePort, EventChannel, PeerParams, Request, Transport};
use crate::driver::{Driver, Support};
use crate::net::config::{Config, Protocol};
use crate::net::conn::{Endpoint, Handshake, Info, Owner, Parts, ProbePlan};
use crate::net::dial::WORDLESS_REJECTION;
use crate::net::proto::messages::{Padding, Role, Terms};
use crate::net::queues::Queues;
use crate::net::reactor::{Executor, Reactor, Route, Runtime};
use crate::net::stats::Accepted;
use crate::net::{locked_memory, loopback, mtu};
use crate::verbs::Device;
use crate::{Address, Error, ErrorKind, Result};

/// The private data that a rejection carries on every transport.
const LONGEST_REASON: usize = 148;

/// Half the time after which Soft-iWARP gives up on a request (`MPAREQ_TIMEOUT`), with no event at the server.
const STALE_ON_SOFT_IWARP: Duration = Duration::from_secs(5);

/// A request, with what its listener knew. Dropping it rejects the client.
pub struct Client {
    /// `None` once it is answered.
    request: Option<Box<Request>>,
    pub local: Address,
    pub peer: Address,
    pub device: DevicePort,
    pub params: PeerParams,
    /// Without the offer of our protocol.
    pub private_data: Vec<u8>,
    stale_at: Option<Instant>,
    has_offer: bool,
    padding: Padding,
    pub(super) config: Arc<Config>,
    accepted: Arc<Accepted>,
    reactor: Reactor,
    runtime: Runtime,
}

type Answer<V> = Result<V, AnswerError<Client>>;

impl Client {
    pub(super) fn new(
        request: Request,
        config: &Arc<Config>,
        accepted: &Arc<Accepted>,
        reactor: &Reactor,
        runtime: Runtime,
    ) -> Result<Self> {
        let id = request.id();
        let (local, peer, device, transport) =
            (id.local_addr()?, id.peer_addr()?, id.device()?, id.transport()?);
        let padding = Padding::of(transport);
        // Asked here, because it can take a system call, and `is_stale` runs under the queue's lock.
        let is_soft_iwarp =
            transport == Transport::Iwarp && Driver::of(device.index()).soft_iwarp == Support::Yes;
        let mut private_data = request.private_data().to_vec();
        let has_offer = Terms::extract(&mut private_data, Role::Client, padding).is_some();
        Ok(Self {
            local,
            peer,
            device,
            params: request.peer_params(),
            private_data,
            stale_at: is_soft_iwarp.then(|| Instant::now() + STALE_ON_SOFT_IWARP),
            has_offer,
            padding,
            request: Some(Box::new(request)),
            config: Arc::clone(config),
            accepted: Arc::clone(accepted),
            reactor: reactor.clone(),
            runtime,
        })
    }

    fn request(&self) -> &Request {
        self.request.as_ref().expect("taken only by the answer")
    }

    /// Whether it would take a rejection with no private data for a dislike of its offer, and ask again.
    fn needs_words(&self) -> bool {
        self.has_offer && self.padding == Padding::None
    }

    /// Whether the client may give up before an answer reaches it.
    pub(super) fn is_stale(&self) -> bool {
        self.stale_at.is_some_and(|time| time <= Instant::now())
    }

    pub(super) fn is_from_this_host(&self) -> bool {
        loopback::is_from_this_host(self.request().id(), self.local, self.peer)
    }

    pub(super) fn migrate(&mut self, channel: &EventChannel) -> Result<()> {
        self.request.as_mut().map_or(Ok(()), |request| request.migrate(channel))
    }

    /// Answers, and does not wait for the client's confirmation: so a vanished client delays no one.
    pub async fn accept<T: Handshake>(self, config: Option<&Config>) -> Answer<Owner<T>> {
        let config = config.map_or_else(|| Arc::clone(&self.config), |config| Arc::new(config.clone()));
        self.run(move |client| client.answer(config)).await
    }

    /// Runs `job` where this runtime's kernel calls run.
    pub(super) async fn run<V: Send + 'static>(self, job: impl FnOnce(Self) -> V + Send + 'static) -> V {
        let executor = self.reactor.executor(self.runtime);
        // After a setuid, a soft device serves only the thread that has opened it, and those that it starts.
        let is_handed_over = self.runtime == Runtime::Blocking && !matches!(executor, Executor::Inline);
        let _device = is_handed_over.then(|| Device::open(self.device));
        executor.run(move || job(self)).await
    }

    /// [`Self::answer`] for a listener. A client that cannot be served is told why, and counted.
    pub(super) fn serve<T: Handshake>(self, config: Arc<Config>) -> Option<Owner<T>> {
        let (accepted, peer) = (Arc::clone(&self.accepted), self.peer);
        let AnswerError { error, request } = match self.answer(config) {
            Ok(connection) => return Some(connection),
            Err(failure) => failure,
        };
        match request {
            Some(client) => client.turn_away(&error),
            None => accepted.count_rejection(Some(peer), &error),
        }
        None
    }

    fn answer<T: Handshake>(mut self, mut config: Arc<Config>) -> Answer<Owner<T>> {
        // Small buffers will do for a peer that is sure to send long messages in parts.
        if config.shares_queues && self.has_offer && config.negotiates() {
            Arc::make_mut(&mut config).protocol = Some(Protocol::Ucma);
        }
        let mut info = Info {
            role: Role::Server,
            local: self.local,
            peer: self.peer,
            peer_private_data: self.request().private_data().into(),
            peer_params: self.params,
            setup_times: None,
        };
        let (traffic, queues, private_data, probe_plan) = match self.prepare::<T>(&config, &mut info) {
            Ok(prepared) => prepared,
            Err(error) => {
                if error.kind() == ErrorKind::ProcessChanged {
                    self.reactor.check_credentials();
                }
                let is_gone = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::DeviceRemoved);
                return Err(AnswerError {
                    error: info.addressed(error),
                    request: (!is_gone).then(|| Box::new(self)),
                });
            }
        };

        let route = Route::new();
        let request = *self.request.take().expect("taken only here");
        request.id().set_context(Arc::clone(&route) as _);
        let qp = config.resending(queues.qp(), probe_plan.is_expected);
        let id = match request.accept(qp, &config.params.private_data(&private_data)) {
            Ok(id) => id,
            Err(failure) => {
                return Err(failure.map(|request| {
                    self.request = Some(Box::new(request));
                    self
                }));
            }
        };
        let (endpoint, reactor, runtime) = (Endpoint { id, queues }, self.reactor.clone(), self.runtime);
        let accepted = Some(Arc::clone(&self.accepted));
        Ok(Owner::new(Parts {
            endpoint,
            traffic,
            probe_plan,
            info,
            route,
            reactor,
            runtime,
            config,
            accepted,
        }))
    }

    fn prepare<T: Handshake>(
        &self,
        config: &Config,
        info: &mut Info,
    ) -> Result<(T, Queues, Vec<u8>, ProbePlan)> {
        T::screen(self.peer, &info.peer_private_data)?;
        let (id, device) = (self.request().id(), self.reactor.open_device(self.device)?);
        T::check(config, Some(&device))?;
        config.set_path_options(id)?;
        mtu::check(id, &device)?;
        let (mut traffic, queues) = locked_memory::with_priority(|| T::open(id, &device, config))?;
        traffic.meet(info)?;
        let private_data = traffic.private_data(config, Role::Server, self.peer)?;
        let probe_plan = traffic.probe_plan(&queues, config, info)?;
        Ok((traffic, queues, private_data, probe_plan))
    }

    pub fn reject(mut self, private_data: &[u8]) -> Answer<()> {
        let private_data =
            if private_data.is_empty() && self.needs_words() { WORDLESS_REJECTION } else { private_data };
        // Not `Request::reject`, which would destroy the id on this thread.
        match self.request().id().reject(private_data) {
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                Err(AnswerError { error, request: Some(Box::new(self)) })
            }
            // After a setuid, only a worker may.
            Err(error) if error.kind() == ErrorKind::ProcessChanged && !self.reactor.is_inherited() => {
                self.dispose(Some(private_data.to_vec()));
                Ok(())
            }
            outcome => {
                self.dispose(None);
                outcome.map_err(|error| AnswerError { error, request: None })
            }
        }
    }

    /// Rejects the client with a reason for people, and counts that.
    pub(super) fn turn_away(self, why: &Error) {
        self.accepted.count_rejection(Some(self.peer), why);
        let reason = format!("at the server, {}", why.cause());
        let _ = self.reject(&reason.as_bytes()[..reason.len().min(LONGEST_REASON)]);
    }

    /// Destroys the id, which can block, after a rejection with these bytes.
    fn dispose(&mut self, rejection: Option<Vec<u8>>) {
        if let Some(request) = self.request.take().filter(|_| !self.reactor.is_inherited()) {
            self.reactor
                .executor(self.runtime)
                .spawn(move || drop(rejection.map(|bytes| request.reject(&bytes))));
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.dispose(self.needs_words().then(|| WORDLESS_REJECTION.to_vec()));
    }
}
