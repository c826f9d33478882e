//! Listeners and sessions, for threads.

use std::borrow::Borrow;
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use ucma::net::{Lookup, ToAddresses};
use ucma::{Error, ErrorKind, Result};

use crate::endpoint::Endpoint;
use crate::memory::Block;
use crate::proto::RailStats;
use crate::signal::{block_for, block_on};
use crate::tokio;
use crate::transfer::{Request, Transfer};

/// Waits for clients. Dropping it frees the port, and closes the sessions that were not accepted.
pub struct Listener(tokio::Listener);

impl Listener {
    /// Listens on the first of the addresses that works. Port 0 takes any free port.
    ///
    /// That address only says where sessions begin. Their rails use all the endpoint's addresses, and a second port
    /// that the kernel picks. On `localhost`, it takes only clients of this host.
    pub fn bind(endpoint: &Endpoint, address: impl ToAddresses) -> Result<Self> {
        tokio::Listener::at(endpoint.clone(), &Lookup::new(address)?.resolve()?).map(Self)
    }

    /// The next session. Up to 128 are set up ahead of this call, and further clients wait.
    pub fn accept(&self) -> Result<Session> {
        block_on(self.0.accept()).map(Session)
    }

    /// [`accept`](Self::accept), failing with [`TimedOut`](ErrorKind::TimedOut) if none comes in time.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Session> {
        within("accept a session", timeout, self.0.accept()).map(Session)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }
}

/// All rails to one peer. Either end can start transfers, from any number of threads.
///
/// Dropping it [closes](Self::close) it, and waits for that.
pub struct Session(tokio::Session);

impl Session {
    /// Connects within [`Config::timeout`](crate::Config::timeout). It returns once one rail is up, and the others
    /// join as they connect.
    pub fn connect(endpoint: &Endpoint, peer: impl ToAddresses) -> Result<Self> {
        block_on(tokio::Session::connect(endpoint, peer)).map(Self)
    }

    /// Offers the peer the bytes of `blocks`, which it answers with [`Request::receive`]. This does not wait, and any
    /// error is the transfer's.
    ///
    /// The `tag` is yours to define, up to [`MAX_TAG_LEN`](crate::MAX_TAG_LEN) bytes. To send the same bytes to several
    /// peers at once, give each `Arc<Block>`s.
    pub fn send<B: Borrow<Block> + Send + 'static>(&self, tag: &[u8], blocks: Vec<B>) -> Transfer<B> {
        self.0.send(tag, blocks)
    }

    /// Asks the peer for bytes to fill `blocks`, which it answers with [`Request::send`].
    pub fn fetch(&self, tag: &[u8], blocks: Vec<Block>) -> Transfer {
        self.0.fetch(tag, blocks)
    }

    /// Waits for the peer's next request, and gives `None` once either end has closed the session.
    ///
    /// Requests come in the order in which they were made, but for those that the peer has withdrawn. While 1,024 are
    /// unfinished, further ones wait at the peer.
    pub fn next_request(&self) -> Result<Option<Request>> {
        block_on(self.0.next_request())
    }

    /// [`next_request`](Self::next_request), failing with [`TimedOut`](ErrorKind::TimedOut) if none comes in time.
    pub fn next_request_timeout(&self, timeout: Duration) -> Result<Option<Request>> {
        within("wait for a request", timeout, self.0.next_request())
    }

    /// Stops the unfinished transfers, and waits until the peer knows how all have ended. It gives up on that after
    /// three [`rail_timeout`](crate::Config::rail_timeout)s. It fails only if the session already had.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close())
    }

    /// The state and the counters of each rail. A server knows only of those that have reached it.
    pub fn rails(&self) -> Vec<RailStats> {
        self.0.rails()
    }

    /// The peer's end of the first connection.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

fn within<T>(
    operation: &'static str,
    timeout: Duration,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    let timed_out = || Error::new(ErrorKind::TimedOut, operation, format!("none came within {timeout:?}"));
    block_for(future, timeout).ok_or_else(timed_out)?
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
