//! The exchanges that scenarios have in common.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::net::{Config, Connection, Listener};

use crate::failure::{Exit, Failure, Result};
use crate::{pattern, server};

/// Around each size at which some adapter's inline data ends, and around an MTU and a page.
pub const SIZES: [usize; 16] = [1, 4, 16, 32, 48, 49, 64, 65, 96, 101, 102, 256, 1024, 1025, 4095, 4096];

/// What a server answers. In a plain echo, a fault that strikes both ways could undo itself.
pub fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().rev().copied().collect()
}

pub fn round_trip(connection: &Connection, round: u64, len: usize) -> Result {
    let message = pattern::generate(round, len);
    connection.send(&message)?;
    pattern::check(&reversed(&message), &connection.recv()?)
}

pub fn echo_messages(connection: &Connection) -> Result {
    while let Some(message) = server::next_message(connection)? {
        connection.send(&reversed(&message))?;
    }
    Ok(())
}

pub fn drain(connection: &Connection) -> Result {
    while server::next_message(connection)?.is_some() {}
    Ok(())
}

/// What the server has made ready. The client asks, because on iWARP it must speak first.
pub fn ask(connection: &Connection) -> Result<Vec<u8>> {
    connection.send(b"?")?;
    Ok(connection.recv()?.to_vec())
}

pub fn tell(connection: &Connection, answer: &[u8]) -> Result {
    connection.recv()?;
    Ok(connection.send(answer)?)
}

/// For a scenario with a listener of its own, whose port the server at `host` tells.
pub fn ask_port(connection: &Connection, mut host: SocketAddr) -> Result<SocketAddr> {
    let port = ask(connection)?.try_into().map_err(|_| Failure::new(Exit::Data, "expected a port"))?;
    host.set_port(u16::from_be_bytes(port));
    Ok(host)
}

/// This end's address, with any port.
pub fn any_port(connection: &Connection) -> Result<SocketAddr> {
    let local = connection.local_addr().as_socket_addr();
    let mut local = local.ok_or_else(|| Failure::new(Exit::Data, "expected an IP address"))?;
    local.set_port(0);
    Ok(local)
}

/// Answers [`ask_port`], and accepts `count` more connections there.
pub fn accept_more(
    connection: &Connection,
    config: &Config,
    count: usize,
    timeout: Duration,
) -> Result<Vec<Connection>> {
    let listener = Listener::bind_with(any_port(connection)?, &config.clone().io_timeout(timeout))?;
    tell(connection, &listener.local_addr().port().to_be_bytes())?;
    let accept =
        |_| Ok(listener.next_timeout(timeout)?.accept().map_err(|refusal| refusal.error().clone())?);
    (0..count).map(accept).collect()
}
