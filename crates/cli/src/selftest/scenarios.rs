//! The scenarios, each as a client and the server that answers it. They use the public API only.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Incoming, Pool, Stream, StreamListener};
use ucma::verbs::{Access, Region, RemoteRegion};
use ucma_transfer::RailStats;

use super::rails;
use crate::failure::{Exit, Failure, Result};
use crate::{pattern, server};

/// Starts the private data of a request, before the scenario's number, and of an answer.
const GREETING: &[u8] = b"ucma selftest 1\n";
const REJECTION: &[u8] = b"rejected, as the scenario asks";

/// Around each size at which some adapter's inline data ends, and around an MTU and a page.
const SIZES: [usize; 16] = [1, 4, 16, 32, 48, 49, 64, 65, 96, 101, 102, 256, 1024, 1025, 4095, 4096];
/// Sent before any answer is read.
const BURST: u64 = 8;
const REGION_LEN: usize = 64 << 10;
/// More than a stream's buffers hold, so that they wrap.
const STREAM_LEN: usize = 320 << 10;
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Connect,
    Reject,
    Messages,
    ReadsAndWrites,
    Stream,
    Pool,
    KeepAlive,
    Rails,
}

/// Where a client finds its listener.
#[derive(Clone, Debug)]
pub struct Route {
    pub listener: SocketAddr,
    pub config: Config,
    pub timeout: Duration,
    /// This end's addresses for rails. Empty for all.
    pub rails: Vec<IpAddr>,
}

impl Scenario {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = [
        Self::Connect,
        Self::Reject,
        Self::Messages,
        Self::ReadsAndWrites,
        Self::Stream,
        Self::Pool,
        Self::KeepAlive,
        Self::Rails,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Reject => "reject",
            Self::Messages => "messages",
            Self::ReadsAndWrites => "reads_and_writes",
            Self::Stream => "stream",
            Self::Pool => "pool",
            Self::KeepAlive => "keep_alive",
            Self::Rails => "rails",
        }
    }

    /// The one that a client asks for.
    pub fn requested(incoming: &Incoming) -> Result<Self> {
        let number = incoming.private_data().strip_prefix(GREETING).and_then(<[u8]>::first);
        let scenario = number.and_then(|&number| Self::ALL.get(usize::from(number)).copied());
        scenario.ok_or_else(|| Failure::new(Exit::Data, "this is `ucma selftest`, and the client is not"))
    }

    /// Plays the client. Gives the rails that it has tried, to be judged.
    pub fn run(self, route: &Route) -> Result<Vec<RailStats>> {
        let outcome = match self {
            Self::Rails => return use_rails(route),
            Self::Connect => Ok(self.connect(route, &route.config)?.close()?),
            Self::Reject => be_rejected(route),
            Self::Messages => exchange_messages(&self.connect(route, &route.config)?),
            Self::ReadsAndWrites => write_and_read(&self.connect(route, &route.config)?),
            Self::Stream => stream(route),
            Self::Pool => reuse(route),
            Self::KeepAlive => stay_idle(route),
        };
        outcome.map(|()| Vec::new())
    }

    /// Plays the server.
    pub fn answer(self, incoming: Incoming, config: &Config, timeout: Duration, own: &[IpAddr]) -> Result {
        if self == Self::Reject {
            return incoming.reject(REJECTION).map_err(|refusal| refusal.error().clone().into());
        }
        server::accept(incoming, &config.clone().private_data(GREETING), |connection| match self {
            Self::ReadsAndWrites => offer_region(connection),
            Self::Stream => echo_stream(connection, config, timeout),
            Self::KeepAlive => drain(connection),
            Self::Rails => {
                rails::reverse(connection, own, timeout, |port| tell(connection, &port.to_be_bytes()))?;
                drain(connection)
            }
            _ => echo_messages(connection),
        })
    }

    fn request(self, route: &Route, config: &Config) -> ucma::Result<Connection> {
        let request = [GREETING, &[self as u8]].concat();
        Connection::connect_with(route.listener, &config.clone().private_data(request))
    }

    fn connect(self, route: &Route, config: &Config) -> Result<Connection> {
        let connection = self.request(route, config)?;
        if !connection.peer_private_data().starts_with(GREETING) {
            return Err(Failure::new(Exit::Data, "the listener is not `ucma selftest`"));
        }
        Ok(connection)
    }
}

fn be_rejected(route: &Route) -> Result {
    match Scenario::Reject.request(route, &route.config) {
        Ok(_) => Err(Failure::new(Exit::Data, "the connection was accepted")),
        Err(error) if error.kind() == ErrorKind::Rejected && error.private_data().starts_with(REJECTION) => {
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}

/// What a server answers. In a plain echo, a fault that strikes both ways could undo itself.
fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().rev().copied().collect()
}

fn round_trip(connection: &Connection, round: u64, len: usize) -> Result {
    let message = pattern::generate(round, len);
    connection.send(&message)?;
    pattern::check(&reversed(&message), &connection.recv()?)
}

fn exchange_messages(connection: &Connection) -> Result {
    connection.send(&[])?;
    pattern::check(&[], &connection.recv()?)?;
    for (round, len) in (0..).zip(SIZES) {
        round_trip(connection, round, len)?;
    }

    let burst: Vec<_> = (0..BURST).map(|round| pattern::generate(round, 100)).collect();
    for message in &burst {
        connection.send(message)?;
    }
    for message in &burst {
        pattern::check(&reversed(message), &connection.recv()?)?;
    }
    Ok(connection.close()?)
}

fn echo_messages(connection: &Connection) -> Result {
    while let Some(message) = server::next_message(connection)? {
        connection.send(&reversed(&message))?;
    }
    Ok(())
}

fn drain(connection: &Connection) -> Result {
    while server::next_message(connection)?.is_some() {}
    Ok(())
}

/// What the server has made ready. The client asks, because on iWARP it must speak first.
fn ask(connection: &Connection) -> Result<Vec<u8>> {
    connection.send(b"?")?;
    Ok(connection.recv()?.to_vec())
}

fn tell(connection: &Connection, answer: &[u8]) -> Result {
    connection.recv()?;
    Ok(connection.send(answer)?)
}

fn write_and_read(connection: &Connection) -> Result {
    let region = RemoteRegion::from_bytes(&ask(connection)?)?;
    for (round, len) in (0..).zip(SIZES.into_iter().chain([REGION_LEN])) {
        let target = region.slice(REGION_LEN - len..)?;
        let (written, mut read) = (pattern::generate(round, len), vec![1; len]);
        connection.write(&written, target)?;
        connection.read(&mut read, target)?;
        pattern::check(&written, &read)?;
    }
    Ok(connection.close()?)
}

fn offer_region(connection: &Connection) -> Result {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let region = Region::new(connection.protection_domain(), REGION_LEN, access)?;
    tell(connection, &region.remote().to_bytes())?;
    drain(connection)
}

/// For a scenario with a listener of its own, whose port the server tells over a connection.
fn find_listener(scenario: Scenario, route: &Route) -> Result<(Connection, SocketAddr)> {
    let connection = scenario.connect(route, &route.config)?;
    let port = ask(&connection)?.try_into().map_err(|_| Failure::new(Exit::Data, "expected a port"))?;
    let mut listener = route.listener;
    listener.set_port(u16::from_be_bytes(port));
    Ok((connection, listener))
}

fn use_rails(route: &Route) -> Result<Vec<RailStats>> {
    let (connection, listener) = find_listener(Scenario::Rails, route)?;
    let tried = rails::exercise(&connection, listener, &route.rails, route.timeout)?;
    connection.close()?;
    Ok(tried)
}

fn stream(route: &Route) -> Result {
    let (connection, listener) = find_listener(Scenario::Stream, route)?;
    let mut stream = Stream::connect_with(listener, &route.config)?;

    let sent = pattern::generate(0, STREAM_LEN);
    let mut rest = &sent[..];
    for len in SIZES {
        let (piece, later) = rest.split_at(len);
        stream.write_all(piece)?;
        rest = later;
    }
    stream.write_all(rest)?;
    stream.shutdown(Shutdown::Write)?;

    pattern::check(&reversed(&sent), &read_to_end(&mut stream)?)?;
    stream.close()?;
    Ok(connection.close()?)
}

fn echo_stream(connection: &Connection, config: &Config, timeout: Duration) -> Result {
    let local = connection.local_addr().as_socket_addr();
    let mut local = local.ok_or_else(|| Failure::new(Exit::Data, "expected an IP address"))?;
    local.set_port(0);
    let listener = StreamListener::bind_with(local, config)?;
    tell(connection, &listener.local_addr().port().to_be_bytes())?;

    let mut stream = listener.accept_timeout(timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    let received = read_to_end(&mut stream)?;
    stream.write_all(&reversed(&received))?;
    stream.close()?;
    drain(connection)
}

/// Takes a byte more than is due, and no more, whatever the peer sends.
fn read_to_end(stream: &mut Stream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(STREAM_LEN as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Connects until a connection runs on what an earlier one has left, which first rests for some seconds.
fn reuse(route: &Route) -> Result {
    const PAUSE: Duration = Duration::from_millis(400);
    let pool = Pool::new(1);
    let config = route.config.clone().pool(&pool);
    let started = Instant::now();
    let mut round = 0;
    while started.elapsed() < route.timeout.max(Duration::from_secs(10)) {
        let was_stocked = !pool.is_empty();
        let connection = Scenario::Pool.connect(route, &config)?;
        let is_reused = was_stocked && pool.is_empty();
        round_trip(&connection, round, 1000)?;
        connection.close()?;
        drop(connection);
        if is_reused {
            return Ok(());
        }
        round += 1;
        thread::sleep(PAUSE);
    }
    Err(Failure::new(Exit::Other, "the pool never reused what a connection had left"))
}

fn stay_idle(route: &Route) -> Result {
    let connection = Scenario::KeepAlive.connect(route, &route.config.clone().keep_alive(PROBE_INTERVAL))?;
    connection.send(b"before")?;
    match connection.recv_timeout(4 * PROBE_INTERVAL) {
        Ok(_) => return Err(Failure::new(Exit::Data, "a message arrived that nobody sent")),
        Err(error) if error.kind() == ErrorKind::TimedOut => {}
        Err(error) => return Err(error.into()),
    }
    connection.send(b"after")?;
    connection.flush()?;
    Ok(connection.close()?)
}
