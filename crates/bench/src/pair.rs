//! A listener and the verbs objects that both ends of its connections share, on `cm`.

use ucma::Address;
use ucma::cm::{Event, EventChannel, EventKind, Identifier, Params, PortSpace};
use ucma::verbs::{CompletionQueue, Device, ProtectionDomain, QueuePair, QueuePairBuilder};

use crate::{Result, TIMEOUT};

/// The default of [`QueuePairBuilder`].
pub const QUEUE_DEPTH: usize = 16;

pub struct Host {
    pub channel: EventChannel,
    pub server: Address,
    pub pd: ProtectionDomain,
    pub cq: CompletionQueue,
    pub queue_pairs: QueuePairBuilder,
    local: Address,
    _listener: Identifier,
}

pub struct End {
    pub qp: QueuePair,
    _id: Identifier,
}

impl Host {
    pub fn new(local: Address) -> Result<Self> {
        let channel = EventChannel::open()?;
        let listener = channel.create_id(PortSpace::Tcp)?;
        listener.bind(local)?;
        listener.listen(0)?;
        let device = Device::open(listener.device()?)?;
        let pd = ProtectionDomain::new(&device)?;
        let cq = CompletionQueue::new(&device, 4 * QUEUE_DEPTH as u32)?;
        let (server, queue_pairs) = (listener.local_addr()?, QueuePair::builder(&pd, &cq));
        Ok(Self { channel, server, pd, cq, queue_pairs, local, _listener: listener })
    }

    pub fn start_client(&self) -> Result<Identifier> {
        Ok(self.channel.id_builder(PortSpace::Tcp).resolve_addr(Some(self.local), self.server, TIMEOUT)?)
    }

    /// A client and its server.
    pub fn connect(&self) -> Result<[End; 2]> {
        let (id, qp) = (self.start_client()?, self.queue_pairs.build()?);
        self.expect(EventKind::AddressResolved)?;
        id.resolve_route(TIMEOUT)?;
        self.expect(EventKind::RouteResolved)?;
        id.connect(&qp, &Params::new())?;
        let server = self.accept()?;
        self.expect(EventKind::ConnectResponse)?;
        id.establish(&qp)?;
        self.expect(EventKind::Established)?;
        Ok([End { qp, _id: id }, server])
    }

    pub fn accept(&self) -> Result<End> {
        let request = self.expect(EventKind::ConnectRequest)?.into_request().ok_or("not a request")?;
        let qp = self.queue_pairs.build()?;
        Ok(End { _id: request.accept(&qp, &Params::new())?, qp })
    }

    pub fn expect(&self, kind: EventKind) -> Result<Event> {
        Ok(self.channel.next_timeout(TIMEOUT)?.require(kind)?)
    }
}
