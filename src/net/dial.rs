//! A client's handshake.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::bound::Bound;
use super::link::{Endpoint, Facts, Link, Owner, Parts, Traffic};
use super::runtime::{Disposal, Driver, Lane, Mailbox, Runtime, all_bounded, within};
use super::setup_times::{SetupStep, Stopwatch};
use super::target::sealed::Sealed;
use super::target::{Target, ToAddresses};
use crate::cm::{EventChannel, EventKind, Identifier, Transport};
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, Result};

// The kernel can miss a neighbour's quick answer and then sleep until the timeout. So the timeouts
// start short and double, for 7.75 s in all.
const FIRST_RESOLVE: Duration = Duration::from_millis(250);
const LAST_RESOLVE: Duration = Duration::from_secs(4);

/// Tries each address of the target in turn, within one deadline.
pub async fn connect<T: Traffic>(
    target: Result<Target>,
    config: &Config,
    runtime: Runtime,
) -> Result<Owner<T>> {
    Dialler { config: &Arc::new(config.clone()), runtime, lane: runtime.lane() }.connect(target).await
}

/// Connects an id that has its local address already.
pub async fn connect_from<T: Traffic>(
    bound: Bound,
    peer: Address,
    config: &Config,
    runtime: Runtime,
) -> Result<Owner<T>> {
    let Bound { id, mailbox, driver, .. } = bound;
    let (deadline, watch) = (Deadline::after(config.connect_timeout), Stopwatch::start());
    id.resolve_addr(None, peer, FIRST_RESOLVE)?;
    let dialler = Dialler { config: &Arc::new(config.clone()), runtime, lane: runtime.lane() };
    let handshake = pin!(dialler.handshake(id, peer, mailbox, driver.clone(), deadline, watch));
    within(&driver, deadline, handshake).await.unwrap_or_else(|| Err(dialler.unanswered(peer)))
}

/// Connects to all targets, `parallelism` at a time, with their queue pairs made on worker threads.
pub async fn connect_many<T: Traffic>(
    targets: Vec<Result<Target>>,
    config: &Config,
    runtime: Runtime,
    parallelism: usize,
) -> Vec<Result<Owner<T>>> {
    let dialler = Dialler { config: &Arc::new(config.clone()), runtime, lane: Lane::Quick };
    all_bounded(targets.into_iter().map(|target| dialler.connect(target)), parallelism).await
}

#[derive(Clone, Copy)]
struct Dialler<'a> {
    config: &'a Arc<Config>,
    runtime: Runtime,
    /// Where the queue pair is made and moved.
    lane: Lane,
}

impl Dialler<'_> {
    async fn connect<T: Traffic>(self, target: Result<Target>) -> Result<Owner<T>> {
        let target = target?;
        let mut watch = Stopwatch::start();
        let deadline = Deadline::after(self.config.connect_timeout);
        let driver = Driver::current()?;
        let addresses = within(&driver, deadline, pin!(target.resolve(Lane::Slow))).await;
        let addresses = addresses.ok_or_else(|| self.timed_out("the name did not resolve"))??;
        watch.finished(SetupStep::LookUp);

        let mut failure: Option<Error> = None;
        for (tried, &address) in addresses.iter().enumerate() {
            // An address that stays silent must leave time for the others.
            let left = u32::try_from(addresses.len() - tried).unwrap_or(u32::MAX);
            let share = Deadline::after(deadline.remaining().map(|time| time / left));
            let error = match within(&driver, share, pin!(self.persist(address, share, &watch))).await {
                Some(Ok(link)) => return Ok(link),
                Some(Err(error)) => error,
                None => self.unanswered(address),
            };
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

    fn timed_out(self, what: &str) -> Error {
        let cause = format!("timed out: {what} within {:?}", self.config.connect_timeout);
        Error::new(ErrorKind::TimedOut, "connect", cause).with_errno(libc::ETIMEDOUT)
    }

    fn unanswered(self, peer: Address) -> Error {
        self.timed_out("the peer did not answer").with_peer(peer)
    }

    /// The kernel gives up on a request by itself, on Soft-iWARP after only 10 s. Only our deadline counts.
    async fn persist<T: Traffic>(
        self,
        peer: Address,
        deadline: Deadline,
        watch: &Stopwatch,
    ) -> Result<Owner<T>> {
        loop {
            // A timeout that comes sooner is some other failure, and asking again would spin.
            let soonest = Deadline::after(Duration::from_secs(5));
            match self.attempt(peer, deadline, watch.for_attempt()).await {
                Err(error) if error.kind() == ErrorKind::TimedOut && soonest.has_passed() => {}
                outcome => return outcome,
            }
        }
    }

    async fn attempt<T: Traffic>(
        self,
        peer: Address,
        deadline: Deadline,
        watch: Stopwatch,
    ) -> Result<Owner<T>> {
        let mailbox = Arc::new(Mailbox::default());
        let (driver, id) = Driver::create_id(|channel| self.start_resolving(channel, &mailbox, peer))?;
        self.handshake(id, peer, mailbox, driver, deadline, watch).await
    }

    /// Takes over an id that is resolving its address.
    async fn handshake<T: Traffic>(
        self,
        id: Identifier,
        peer: Address,
        mailbox: Arc<Mailbox>,
        driver: Driver,
        deadline: Deadline,
        mut watch: Stopwatch,
    ) -> Result<Owner<T>> {
        let id = Disposal::new(id, self.lane);
        finish_resolving(&id, peer, &mailbox).await?;
        watch.finished(SetupStep::ResolveAddress);
        self.config.set_path_options(&id)?;
        match &self.config.path {
            Some(path) => id.set_path(path)?,
            None => id.resolve_route(deadline.remaining().unwrap_or(Duration::MAX))?,
        }
        mailbox.expect(EventKind::RouteResolved).await?;
        watch.finished(SetupStep::ResolveRoute);

        // On iWARP, connecting and destroying a connecting id both wait for the peer.
        let is_iwarp = id.transport()? == Transport::Iwarp;
        let lane = if is_iwarp { Lane::Slow } else { self.lane };
        let config = Arc::clone(self.config);
        let send = move || request::<T>(id.into_inner(), &config, lane, &mut watch).map(|sent| (sent, watch));
        let (mut attempt, mut watch) = lane.run(send).await?;

        let response = mailbox.expect(EventKind::ConnectResponse).await?;
        watch.finished(SetupStep::Handshake);
        let id = &attempt.0.id;
        let mut facts = Facts {
            local: id.local_addr()?,
            peer: id.peer_addr()?,
            peer_private_data: response.private_data().into(),
            peer_params: response.peer_params().unwrap_or_default(),
            setup_times: None,
        };
        let addressed = |error: Error| error.with_local(facts.local).with_peer(facts.peer);
        let (endpoint, traffic) = &mut **attempt;
        traffic.meet(&endpoint.queues.qp, self.config, &facts).map_err(addressed)?;
        let establish = move || attempt.0.id.establish(&attempt.0.queues.qp).map(|()| attempt);
        let lane = if is_iwarp { Lane::Inline } else { lane };
        let (endpoint, traffic) = *lane.run(establish).await?.into_inner();
        watch.finished(SetupStep::Establish);
        facts.setup_times = Some(watch.stop());
        let parts = Parts {
            endpoint,
            traffic,
            mailbox,
            driver,
            runtime: self.runtime,
            config: Arc::clone(self.config),
        };
        Ok(Link::adopt(parts, facts, true))
    }

    fn start_resolving(
        self,
        channel: &EventChannel,
        mailbox: &Arc<Mailbox>,
        peer: Address,
    ) -> Result<Identifier> {
        let builder = self.config.id_builder(channel)?.context(Arc::clone(mailbox) as _);
        if !self.config.has_bind_options() {
            return builder.resolve_addr(self.config.local_addr, peer, FIRST_RESOLVE);
        }
        let id = builder.create()?;
        self.config.set_bind_options(&id)?;
        id.resolve_addr(self.config.local_addr, peer, FIRST_RESOLVE)?;
        Ok(id)
    }
}

async fn finish_resolving(id: &Identifier, peer: Address, mailbox: &Mailbox) -> Result<()> {
    let mut timeout = FIRST_RESOLVE;
    loop {
        match mailbox.expect(EventKind::AddressResolved).await {
            Err(error) if error.raw_os_error() == Some(libc::ETIMEDOUT) && timeout < LAST_RESOLVE => {
                timeout *= 2;
                // The first try has bound the id.
                id.resolve_addr(None, peer, timeout)?;
            }
            outcome => return outcome.map(drop),
        }
    }
}

/// Makes the queues, posts the receives and sends the request. Boxed, since that goes from thread to thread.
fn request<T: Traffic>(
    id: Identifier,
    config: &Config,
    disposal: Lane,
    watch: &mut Stopwatch,
) -> Result<Disposal<Box<(Endpoint, T)>>> {
    let (traffic, queues, private_data) = T::equip(&id, config)?;
    watch.finished(SetupStep::CreateQueues);
    let private_data = T::request(id.peer_addr()?, private_data);
    id.connect(&queues.qp, &config.params.private_data(&private_data))?;
    Ok(Disposal::new(Box::new((Endpoint::new(id, queues), traffic)), disposal))
}

pub fn targets(targets: impl IntoIterator<Item: ToAddresses>) -> Vec<Result<Target>> {
    targets.into_iter().map(|target| target.to_target()).collect()
}
