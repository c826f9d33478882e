//! A client's handshake.

use std::future::pending;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;

use super::bound::{Bound, PORT_TRIES};
use super::config::Config;
use super::conn::{Endpoint, Handshake, Info, Owner, Parts};
use super::proto::messages::Role;
use super::reactor::{Executor, Offload, Reactor, Route, Runtime};
use super::setup_times::{SetupStep, Stopwatch};
use super::target::sealed::Sealed;
use super::target::{Target, ToAddresses};
use super::{locked_memory, loopback, mtu};
use crate::cm::{EventChannel, EventKind, Identifier, Transport};
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, Result};

// The kernel can miss a neighbour's quick answer and then sleep until the timeout. So the timeouts
// start short and double, for 7.75 s in all.
const FIRST_RESOLVE: Duration = Duration::from_millis(250);
const LAST_RESOLVE: Duration = Duration::from_secs(4);

// Clients that time out together wait a random part of this, so that they do not swamp the server together again.
const FIRST_BACKOFF: Duration = Duration::from_secs(4);
const LAST_BACKOFF: Duration = Duration::from_secs(32);

/// What a rejection on iWARP says in place of nothing, to show that the offer was understood.
pub const WORDLESS_REJECTION: &[u8] = &[0];

/// Tries each address of the target in turn, within one deadline.
pub async fn connect<T: Handshake>(
    target: Result<Target>,
    config: &Config,
    runtime: Runtime,
) -> Result<Owner<T>> {
    Dialler { config: Arc::new(config.clone()), runtime, is_parallel: false }.connect(target).await
}

/// Connects to all targets, `parallelism` at a time, with their queue pairs made on worker threads.
pub async fn connect_many<T: Handshake>(
    targets: Vec<Result<Target>>,
    config: &Config,
    runtime: Runtime,
    parallelism: usize,
) -> Vec<Result<Owner<T>>> {
    let dialler = Dialler { config: Arc::new(config.clone()), runtime, is_parallel: true };
    let connect = move |(index, target)| {
        let dialler = dialler.clone();
        // Boxed, since it is large and the stream moves it several times.
        async move { (index, Box::pin(dialler.connect(target)).await) }
    };
    let connects = futures_util::stream::iter(targets.into_iter().enumerate()).map(connect);
    let mut outcomes: Vec<_> = connects.buffer_unordered(parallelism.max(1)).collect().await;
    outcomes.sort_unstable_by_key(|&(index, _)| index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

pub fn targets(targets: impl IntoIterator<Item: ToAddresses>) -> Vec<Result<Target>> {
    targets.into_iter().map(|target| target.to_target()).collect()
}

/// Starts to connect to that very address, and gives the rest of the job with the executor to run it on.
pub fn begin<T: Handshake>(
    from: Option<Bound>,
    peer: Address,
    config: &Config,
) -> Result<(Executor, impl Future<Output = Result<Owner<T>>> + use<T>)> {
    T::check(config, None)?;
    let dialler =
        Dialler { config: Arc::new(config.clone()), runtime: Runtime::Blocking, is_parallel: false };
    let (deadline, watch) = (Deadline::after(config.connect_timeout), Stopwatch::start());
    let (may_repeat, path) = (from.is_none(), Path { local: config.local_addr, peer });
    let first = match from {
        Some(Bound { id, route, reactor, .. }) => {
            id.resolve_addr(None, peer, FIRST_RESOLVE).map(|()| Resolving { id, route, reactor })?
        }
        None => dialler.resolve(path)?,
    };
    let reactor = first.reactor.clone();
    Ok((reactor.quick(), async move {
        let connect = pin!(async {
            match may_repeat {
                true => dialler.persist(Some(first), path, deadline, &watch).await,
                false => dialler.handshake(first, peer, deadline, watch.clone(), &mut None).await,
            }
        });
        reactor.within(deadline, connect).await.unwrap_or_else(|| Err(dialler.unanswered(peer)))
    }))
}

#[derive(Clone, Copy)]
struct Path {
    local: Option<Address>,
    peer: Address,
}

/// An id that is resolving its address.
struct Resolving {
    id: Identifier,
    route: Arc<Route>,
    reactor: Reactor,
}

#[derive(Clone)]
struct Dialler {
    config: Arc<Config>,
    runtime: Runtime,
    /// Whether queue pairs are made on workers, whatever the runtime.
    is_parallel: bool,
}

impl Dialler {
    async fn connect<T: Handshake>(&self, target: Result<Target>) -> Result<Owner<T>> {
        let target = target?;
        T::check(&self.config, None)?;
        let mut watch = Stopwatch::start();
        let deadline = Deadline::after(self.config.connect_timeout);
        let reactor = Reactor::current()?;
        let paths = reactor.within(deadline, pin!(self.look_up(target, &reactor))).await;
        let paths = paths.ok_or_else(|| self.timed_out("the name did not resolve"))??;
        watch.finished(SetupStep::LookUp);

        let mut failure: Option<Error> = None;
        for (tried, &(path, is_stand_in)) in paths.iter().enumerate() {
            // An address that stays silent must leave time for the others. This host's all lead to one listener.
            let left = if is_stand_in { 1 } else { u32::try_from(paths.len() - tried).unwrap_or(u32::MAX) };
            let share = Deadline::after(deadline.remaining().map(|time| time / left));
            let error = match reactor.within(share, pin!(self.persist(None, path, share, &watch))).await {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(error)) => error,
                None => self.unanswered(path.peer),
            };
            if is_stand_in && matches!(error.kind(), ErrorKind::Rejected | ErrorKind::TimedOut) {
                return Err(error);
            }
            // An address that RDMA cannot use at all says least about the peer.
            if failure
                .as_ref()
                .is_none_or(|first| matches!(first.kind(), ErrorKind::NoDevice | ErrorKind::Unreachable))
            {
                failure = Some(error);
            }
        }
        Err(failure.unwrap_or_else(|| self.timed_out("no address was tried")))
    }

    /// What to try, and whether each stands in for a loopback address.
    async fn look_up(&self, target: Target, reactor: &Reactor) -> Result<Vec<(Path, bool)>> {
        let mut paths = Vec::new();
        for peer in target.resolve(reactor.slow()).await? {
            let stand_ins = match loopback::is_this_host(peer) {
                true => self.executor(reactor).run(move || loopback::stand_ins(peer)).await?,
                false => Vec::new(),
            };
            if stand_ins.is_empty() {
                paths.push((Path { local: self.config.local_addr, peer }, false));
            }
            paths.extend(stand_ins.into_iter().map(|peer: SocketAddr| {
                let mut local = peer;
                local.set_port(self.config.local_addr.map_or(0, |local| local.port()));
                (Path { local: Some(local.into()), peer: peer.into() }, true)
            }));
        }
        Ok(paths)
    }

    fn executor(&self, reactor: &Reactor) -> Executor {
        if self.is_parallel { reactor.quick() } else { reactor.executor(self.runtime) }
    }

    fn timed_out(&self, what: &str) -> Error {
        let cause = format!("timed out: {what} within {:?}", self.config.connect_timeout);
        Error::new(ErrorKind::TimedOut, "connect", cause).with_errno(libc::ETIMEDOUT)
    }

    fn unanswered(&self, peer: Address) -> Error {
        self.timed_out("the peer did not answer").with_peer(peer)
    }

    /// Asks again after the failures that say nothing of whether the peer would have us.
    async fn persist<T: Handshake>(
        &self,
        mut first: Option<Resolving>,
        path: Path,
        deadline: Deadline,
        watch: &Stopwatch,
    ) -> Result<Owner<T>> {
        let mut port_tries = if path.local.is_none_or(|local| local.port() == 0) { PORT_TRIES } else { 1 };
        let (mut dialler, mut rejection, mut backoff) = (self.clone(), None, FIRST_BACKOFF);
        loop {
            // A timeout that comes sooner is some other failure, and asking again would spin.
            let soonest = Deadline::after(Duration::from_secs(5));
            let (resolving, mut fallback) = (first.take().map_or_else(|| dialler.resolve(path), Ok)?, None);
            let error = match dialler
                .handshake(resolving, path.peer, deadline, watch.for_attempt(), &mut fallback)
                .await
            {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            match (error.kind(), fallback) {
                // The kernel gives up on a request by itself, on Soft-iWARP after only 10 s.
                (ErrorKind::TimedOut, _) if self.config.outlasts_kernel && soonest.has_passed() => {
                    let fraction = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
                    Reactor::current()?
                        .within(Deadline::after(backoff.mul_f64(fraction)), pending::<()>())
                        .await;
                    backoff = LAST_BACKOFF.min(backoff * 2);
                }
                (ErrorKind::AddrInUse, _) if port_tries > 1 => port_tries -= 1,
                (ErrorKind::Rejected, Some(_)) if error.private_data() == WORDLESS_REJECTION => {
                    return Err(error.with_private_data(&[]));
                }
                // iWARP shows the length of the private data, and the server may object to what we added.
                (ErrorKind::Rejected, Some(Some(config)))
                    if error.private_data().is_empty() || mtu::wanted_by(&error).is_some() =>
                {
                    dialler.config = Arc::new(config);
                    rejection = Some(error);
                }
                (ErrorKind::ConnectionRefused, _) => return Err(rejection.unwrap_or(error)),
                _ => return Err(error),
            }
        }
    }

    fn resolve(&self, path: Path) -> Result<Resolving> {
        let route = Route::new();
        let create = |channel: &EventChannel| {
            let builder = self.config.id_builder(channel)?.context(Arc::clone(&route) as _);
            if !self.config.has_bind_options() {
                return builder.resolve_addr(path.local, path.peer, FIRST_RESOLVE);
            }
            let id = builder.create()?;
            self.config.set_bind_options(&id)?;
            id.resolve_addr(path.local, path.peer, FIRST_RESOLVE).map(|()| id)
        };
        let (reactor, id) = Reactor::create_id(create)?;
        Ok(Resolving { id, route, reactor })
    }

    /// If other settings may avoid a rejection, `fallback` gets those. It is `Some(None)` if only the request's private
    /// data is longer than the caller's.
    async fn handshake<T: Handshake>(
        &self,
        Resolving { id, route, reactor }: Resolving,
        peer: Address,
        deadline: Deadline,
        mut watch: Stopwatch,
        fallback: &mut Option<Option<Config>>,
    ) -> Result<Owner<T>> {
        let id = Offload::new(id, self.executor(&reactor));
        finish_resolving(&id, peer, &route).await?;
        watch.finished(SetupStep::ResolveAddress);
        self.config.set_path_options(&id)?;
        match &self.config.path {
            Some(path) => id.set_path(path)?,
            None => id.resolve_route(deadline.remaining().unwrap_or(Duration::MAX))?,
        }
        route.expect(EventKind::RouteResolved).await?;
        watch.finished(SetupStep::ResolveRoute);

        // On iWARP, connecting and destroying a connecting id both wait for the peer.
        let is_iwarp = id.transport()? == Transport::Iwarp;
        let executor = if is_iwarp { reactor.slow() } else { self.executor(&reactor) };
        let (config, for_drop, opener) = (Arc::clone(&self.config), executor.clone(), reactor.clone());
        let send = move || {
            let (attempt, has_offer) = request::<T>(id.into_inner(), &opener, &config, &mut watch)?;
            Ok::<_, Error>((Offload::new(attempt, for_drop), has_offer, watch))
        };
        let (mut attempt, has_offer, mut watch) = executor.run(send).await?;
        *fallback = (is_iwarp && has_offer).then(|| T::without_offer(&self.config));

        let response = route.expect(EventKind::ConnectResponse).await.inspect_err(|rejection| {
            if let Some(mtu) = mtu::wanted_by(rejection)
                && let Ok([path, ..]) = attempt.0.id.paths().as_deref()
                && path.mtu() > Some(mtu)
            {
                *fallback = Some(Some(Config::clone(&self.config).path(path.with_mtu(mtu))));
            }
        })?;
        watch.finished(SetupStep::Handshake);
        let (endpoint, traffic) = &mut **attempt;
        let mut info = Info {
            role: Role::Client,
            local: endpoint.id.local_addr()?,
            peer: endpoint.id.peer_addr()?,
            peer_private_data: response.private_data().into(),
            peer_params: response.peer_params().unwrap_or_default(),
            setup_times: None,
        };
        let probe_plan =
            traffic.meet(&mut info).and_then(|()| traffic.probe_plan(&endpoint.queues, &self.config, &info));
        let probe_plan = probe_plan.map_err(|error| info.addressed(error))?;

        let (config, is_probed) = (Arc::clone(&self.config), probe_plan.is_expected);
        let establish = move || {
            attempt.0.id.establish(config.resending(attempt.0.queues.qp(), is_probed)).map(|()| attempt)
        };
        let executor = if is_iwarp { Executor::Inline } else { executor };
        let (endpoint, traffic) = *executor.run(establish).await?.into_inner();
        watch.finished(SetupStep::Establish);
        info.setup_times = Some(watch.stop());
        let (runtime, config) = (self.runtime, Arc::clone(&self.config));
        Ok(Owner::new(Parts {
            endpoint,
            traffic,
            probe_plan,
            info,
            route,
            reactor,
            runtime,
            config,
            accepted: None,
        }))
    }
}

async fn finish_resolving(id: &Identifier, peer: Address, route: &Route) -> Result<()> {
    let mut timeout = FIRST_RESOLVE;
    loop {
        match route.expect(EventKind::AddressResolved).await {
            Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) && timeout < LAST_RESOLVE => {
                timeout *= 2;
                // The first try has bound the id.
                id.resolve_addr(None, peer, timeout)?;
            }
            outcome => return outcome.map(drop),
        }
    }
}

/// Makes the queues, posts the receives and sends the request. Tells whether that has more than the caller's
/// private data. Boxed, since it goes from thread to thread.
fn request<T: Handshake>(
    id: Identifier,
    reactor: &Reactor,
    config: &Config,
    watch: &mut Stopwatch,
) -> Result<(Box<(Endpoint, T)>, bool)> {
    let device = reactor.open_device(id.device()?)?;
    T::check(config, Some(&device))?;
    let (mut traffic, queues) = locked_memory::with_priority(|| T::open(&id, &device, config))?;
    let private_data = traffic.private_data(config, Role::Client, id.peer_addr()?)?;
    watch.finished(SetupStep::CreateQueues);
    id.connect(queues.qp(), &config.params.private_data(&private_data))?;
    Ok((Box::new((Endpoint { id, queues }, traffic)), private_data != config.private_data))
}
