//! Two connected queue pairs, and what the tests do with them.

use std::fmt::Debug;

use testkit::{Fabric, PATIENCE};
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace};
use ucma::verbs::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair,
    QueuePairBuilder,
};
use ucma::{Error, ErrorKind, Result};

/// Everything that one end needs but its queue pair.
#[derive(Clone)]
pub struct Host {
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
}

impl Host {
    pub fn new(fabric: Fabric) -> Result<Self> {
        let device = Device::open_by_name(fabric.device)?;
        let cq = CompletionQueue::with_channel(&CompletionChannel::new(&device)?, 128)?;
        Ok(Self { pd: ProtectionDomain::new(&device)?, cq })
    }

    pub fn builder(&self) -> QueuePairBuilder {
        QueuePair::builder(&self.pd, &self.cq).max_inline(64)
    }

    pub fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = Buffer::new(&self.pd, bytes.len())?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    pub fn channel(&self) -> &CompletionChannel {
        self.cq.channel().unwrap()
    }

    /// Sleeps until the next completion.
    #[track_caller]
    pub fn next(&self) -> Completion {
        loop {
            self.cq.arm().unwrap();
            if let Some(completion) = self.cq.poll().unwrap() {
                return completion;
            }
            self.channel().next_timeout(PATIENCE).expect("a completion in time");
        }
    }

    #[track_caller]
    pub fn next_ok(&self) -> Completion {
        let completion = self.next();
        completion.result().unwrap();
        completion
    }
}

/// A client and a server on one device. The queue pairs come first, and so are dropped first.
pub struct Pair {
    pub client_qp: QueuePair,
    pub server_qp: QueuePair,
    pub client: Host,
    pub server: Host,
    pub ids: [Identifier; 2],
}

impl Pair {
    pub fn new(fabric: Fabric) -> Result<Self> {
        Self::with(fabric, &Params::new())
    }

    pub fn with(fabric: Fabric, params: &Params<'_>) -> Result<Self> {
        let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
        let (client_qp, server_qp) = (client.builder().build()?, server.builder().build()?);
        let ids = connect(fabric, &client_qp, &server_qp, params)?;
        Ok(Self { client_qp, server_qp, client, server, ids })
    }
}

/// Gives the client's id and the server's.
pub fn connect(
    fabric: Fabric,
    client: &QueuePair,
    server: &QueuePair,
    params: &Params<'_>,
) -> Result<[Identifier; 2]> {
    let (active, passive) = (EventChannel::open()?, EventChannel::open()?);
    let listener = passive.create_id(PortSpace::Tcp)?;
    listener.bind(fabric.v4(0))?;
    listener.listen(1)?;

    let id = active.create_id(PortSpace::Tcp)?;
    id.resolve_addr(Some(fabric.v4(0).into()), listener.local_addr()?, PATIENCE)?;
    active.next_timeout(PATIENCE)?.require(EventKind::AddressResolved)?;
    id.resolve_route(PATIENCE)?;
    active.next_timeout(PATIENCE)?.require(EventKind::RouteResolved)?;
    assert_eq!(Device::open(id.device()?)?, *client.device());
    id.connect(client, params)?;

    let request = passive.next_timeout(PATIENCE)?.into_request().expect("a request");
    let accepted = request.accept(server, params)?;
    active.next_timeout(PATIENCE)?.require(EventKind::ConnectResponse)?;
    id.establish(client)?;
    passive.next_timeout(PATIENCE)?.require(EventKind::Established)?;
    Ok([id, accepted])
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error: Error = outcome.map_err(Into::into).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "wanted {kind:?} and {words:?}: {error:?}"
    );
}
