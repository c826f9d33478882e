//! A client on `cm` and `verbs`, which heeds no disconnect and so can go on using a key.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace};
use ucma::verbs::{
    Access, CompletionChannel, CompletionQueue, Device, ProtectionDomain, QueuePair, Region, RemoteRegion,
    Work,
};

use crate::failure::{Exit, Failure, Result};

/// The bytes that it reads or writes.
pub type Word = [u8; 8];

pub struct Intruder {
    _id: Identifier,
    qp: QueuePair,
    completions: CompletionChannel,
    source: Region,
    sink: Region,
}

impl Intruder {
    /// Has room for one empty message.
    pub fn connect(local: SocketAddr, listener: SocketAddr, timeout: Duration) -> Result<Self> {
        // The resolver can miss a quick reply and sleep until its timeout, but this neighbour is known by now.
        let channel = EventChannel::open()?;
        let (local, listener) = (Address::from(local), Address::from(listener));
        let id = channel.id_builder(PortSpace::Tcp).resolve_addr(Some(local), listener, timeout)?;
        channel.next()?.require(EventKind::AddressResolved)?;
        id.resolve_route(timeout)?;
        channel.next()?.require(EventKind::RouteResolved)?;

        let pd = ProtectionDomain::new(&Device::open(id.device()?)?)?;
        let completions = CompletionChannel::new(pd.device())?;
        let qp = QueuePair::builder(&pd, &CompletionQueue::with_channel(&completions, 8)?)
            .send_depth(4)
            .receive_depth(1)
            .build()?;
        let source = Region::new(&pd, size_of::<Word>(), Access::NONE)?;
        let sink = Region::new(&pd, size_of::<Word>(), Access::READ_SINK)?;
        id.prepare(&qp)?;
        qp.post_receive(0, ())?;
        id.connect(&qp, &Params::new())?;
        channel.next_timeout(timeout)?.require(EventKind::ConnectResponse)?;
        id.establish(&qp)?;
        Ok(Self { _id: id, qp, completions, source, sink })
    }

    pub fn start_write(&self, word: &Word, target: RemoteRegion) -> Result {
        self.source.write_at(0, word)?;
        Ok(self.qp.post(Work::write(self.source.slice(..)?, target))?)
    }

    pub fn start_read(&self, source: RemoteRegion) -> Result {
        Ok(self.qp.post(Work::read(self.sink.slice(..)?, source))?)
    }

    /// Waits for the oldest work to succeed.
    pub fn finish(&self, timeout: Duration) -> Result {
        let started = Instant::now();
        while started.elapsed() < timeout {
            match self.qp.send_cq().poll()? {
                Some(completion) => return Ok(completion.result()?),
                None => thread::sleep(Duration::from_micros(200)),
            }
        }
        Err(Failure::new(Exit::Peer, "a read or a write did not complete"))
    }

    /// Sends an empty message, and sleeps until a solicited one comes.
    pub fn ask_and_sleep(&self, timeout: Duration) -> Result {
        self.qp.receive_cq().arm_solicited()?;
        // Some devices notify of any completion.
        self.qp.post(Work::send(()).unsignalled())?;
        let asleep = |_| Failure::new(Exit::Peer, "a solicited message woke nobody");
        self.completions.next_timeout(timeout).map_err(asleep)?;
        self.finish(timeout)
    }

    /// What its reads have brought so far.
    pub fn loot(&self) -> Result<Word> {
        let mut word = Word::default();
        self.sink.read_at(0, &mut word)?;
        Ok(word)
    }
}
