//! The scenario that tries every pair of ports between two hosts, with `ucma-transfer`.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use ucma::net::Connection;
use ucma_transfer::{Config, Endpoint, Listener, Memory, RailState, RailStats, Session};

use crate::failure::{Exit, Failure, Result};
use crate::pattern;

/// A new rail takes less at a time, so each gets its share.
const LEN_FOR_A_RAIL: usize = 16 << 10;
const LONGEST: usize = 64 * LEN_FOR_A_RAIL;

/// A port that is tested against itself is the only rail.
fn open(connection: &Connection, rails: &[IpAddr], timeout: Duration) -> Result<(Endpoint, SocketAddr)> {
    let ends = connection.local_addr().as_socket_addr().zip(connection.peer_addr().as_socket_addr());
    let (mut local, peer) = ends.ok_or_else(|| Failure::new(Exit::Data, "expected an IP address"))?;
    local.set_port(0);
    let rails = if rails.is_empty() && local.ip() == peer.ip() { vec![local.ip()] } else { rails.to_vec() };
    Ok((Endpoint::with_config(Config::new().rails(rails).timeout(timeout))?, local))
}

/// Sends data over all rails to `listener`, and fetches it back reversed.
pub fn exercise(
    connection: &Connection,
    listener: SocketAddr,
    rails: &[IpAddr],
    timeout: Duration,
) -> Result<Vec<RailStats>> {
    let (endpoint, _) = open(connection, rails, timeout)?;
    let (session, started) = (Session::connect(&endpoint, listener)?, Instant::now());
    while session.rails().iter().any(|rail| rail.state == RailState::Connecting)
        && started.elapsed() < timeout
    {
        thread::sleep(Duration::from_millis(10));
    }
    let mut expected = pattern::generate(0, session.rails().len() * LEN_FOR_A_RAIL);
    let block = Memory::register(&endpoint, expected.clone()).map_err(ucma::Error::from)?.block(..)?;
    let blocks = session.send(b"", vec![block]).timeout(timeout).wait().map_err(ucma::Error::from)?;
    let blocks = session.fetch(b"", blocks).timeout(timeout).wait().map_err(ucma::Error::from)?;
    expected.reverse();
    pattern::check(&expected, &blocks[0])?;
    Ok(session.rails())
}

/// The server's side. `announce` tells the client the port.
pub fn reverse(
    connection: &Connection,
    rails: &[IpAddr],
    timeout: Duration,
    announce: impl FnOnce(u16) -> Result,
) -> Result {
    let (endpoint, local) = open(connection, rails, timeout)?;
    let listener = Listener::bind(&endpoint, local)?;
    announce(listener.local_addr().port())?;
    let session = listener.accept_timeout(timeout)?;
    let next = || -> Result<_> {
        let request =
            session.next_request_timeout(timeout.saturating_mul(2))?.filter(|it| it.len() <= LONGEST);
        request.ok_or_else(|| Failure::new(Exit::Data, "expected a short transfer"))
    };
    let request = next()?;
    let block = Memory::new(&endpoint, request.len())?.block(..)?;
    let mut blocks = request.receive(vec![block]).timeout(timeout).wait().map_err(ucma::Error::from)?;
    blocks[0].reverse();
    next()?.send(blocks).timeout(timeout).wait().map_err(ucma::Error::from)?;
    // Leaving first would take the rails down before the client has looked at them.
    Ok(session.next_request_timeout(timeout).map(drop)?)
}

/// What is wrong with a rail, if anything.
pub fn fault(rail: &RailStats) -> Option<String> {
    if rail.state == RailState::Up && rail.failures == 0 && rail.bytes_received > 0 {
        return None;
    }
    Some(rail.last_error.as_ref().map_or("it has carried nothing".into(), ToString::to_string))
}

/// Not every network routes between all ports, so a routed pair is needed only by an address that has no other.
pub fn is_needed(rail: &RailStats, all: &[RailStats]) -> bool {
    let working = || all.iter().filter(|other| fault(other).is_none());
    !rail.is_routed
        || !working().any(|it| it.local == rail.local)
        || !working().any(|it| it.peer == rail.peer)
}

pub fn judge(all: &[RailStats]) -> Result {
    let faulty = all.iter().filter(|rail| is_needed(rail, all)).filter_map(|rail| Some((rail, fault(rail)?)));
    let faults: Vec<_> =
        faulty.map(|(rail, fault)| format!("{} to {}: {fault}", rail.local, rail.peer)).collect();
    if faults.is_empty() {
        return Ok(());
    }
    Err(Failure::new(Exit::Peer, faults.join("; "))
        .hint("`--rails` leaves out addresses that should not be used"))
}
