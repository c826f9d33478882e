//! The two kinds of server that the tests connect to.

use std::thread;
use std::time::{Duration, Instant};

use testkit::{Fabric, PATIENCE, eventually_eq};
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace};
use ucma::net::{Config, Connection, Listener, Pool};
use ucma::verbs::{CompletionQueue, Device, ProtectionDomain, QueuePair};
use ucma::{Address, Result};

/// Clients stay on the server's device.
pub fn config(fabric: Fabric) -> Config {
    Config::new()
        .local_addr(fabric.v4(0))
        .connect_timeout(PATIENCE)
        .close_timeout(PATIENCE)
        .io_timeout(PATIENCE)
}

/// A client and its server.
pub fn connect(listener: &Listener, config: &Config) -> Result<(Connection, Connection)> {
    thread::scope(|scope| {
        let server = scope.spawn(|| Ok::<_, ucma::Error>(listener.next_timeout(PATIENCE)?.accept()?));
        Ok((Connection::connect_with(listener.local_addr(), config)?, server.join().unwrap()?))
    })
}

/// Calls `connect` until the one set of resources that `pool` is about to hold is taken.
pub fn until_reused<T>(pool: &Pool, mut connect: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_eq(|| pool.len(), 1);
    let start = Instant::now();
    // Kept open, so that none of them returns to the pool.
    let mut too_early = Vec::new();
    loop {
        let connection = connect()?;
        if pool.is_empty() {
            return Ok(connection);
        }
        assert!(start.elapsed() < PATIENCE, "the pool's resources were never reused");
        too_early.push(connection);
        thread::sleep(Duration::from_millis(100));
    }
}

/// A server on `cm`, which does only what a test makes it do, and sees every event.
pub struct ManualServer {
    channel: EventChannel,
    listener: Identifier,
    /// The kinds of the events before the latest request.
    pub seen: Vec<EventKind>,
}

/// A connection to a [`ManualServer`].
pub struct Pair {
    pub client: Connection,
    pub client_qp_number: u32,
    pub id: Identifier,
    pub qp: QueuePair,
}

impl ManualServer {
    pub fn new(fabric: Fabric) -> Result<Self> {
        let channel = EventChannel::open()?;
        let listener = channel.create_id(PortSpace::Tcp)?;
        listener.bind(fabric.v4(0))?;
        listener.listen(0)?;
        Ok(Self { channel, listener, seen: Vec::new() })
    }

    pub fn connect(&mut self, config: &Config) -> Result<Pair> {
        let address: Address = self.listener.local_addr()?;
        thread::scope(|scope| {
            let client = scope.spawn(|| Connection::connect_with(address, config));
            let request = self.await_event(EventKind::ConnectRequest)?.into_request().unwrap();
            let device = Device::open(request.id().device()?)?;
            let (pd, cq) = (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, 32)?);
            let qp = QueuePair::builder(&pd, &cq).max_inline(64).build()?;
            let client_qp_number = request.peer_params().qp_number;
            let id = request.accept(&qp, &Params::new())?;
            Ok(Pair { client: client.join().unwrap()?, client_qp_number, id, qp })
        })
    }

    /// Drops the client, and answers its disconnect. The server's queue pair stays ready to send.
    pub fn disconnect(&mut self, pair: Pair) -> Result<(Identifier, QueuePair)> {
        drop(pair.client);
        self.await_event(EventKind::Disconnected)?;
        pair.id.disconnect_manual()?;
        Ok((pair.id, pair.qp))
    }

    fn await_event(&mut self, kind: EventKind) -> Result<ucma::cm::Event> {
        loop {
            let event = self.channel.next_timeout(PATIENCE)?;
            if event.kind() == kind {
                return Ok(event);
            }
            self.seen.push(event.kind());
        }
    }
}
