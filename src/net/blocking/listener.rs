//! Listeners, for threads.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::connection::Connection;
use crate::cm::{AnswerError, DevicePort, PeerParams};
use crate::net::config::Config;
use crate::net::listen::{Acceptor, Client};
use crate::net::messages::Messages;
use crate::net::reactor::{Runtime, block_on};
use crate::net::stats::ListenerStats;
use crate::net::target::ToAddresses;
use crate::{Address, Result};

/// Waits for clients. Dropping it frees the port and rejects those not yet taken.
///
/// ```no_run
/// let listener = ucma::net::Listener::bind("0.0.0.0:7471")?;
/// loop {
///     let incoming = listener.next()?;
///     if incoming.private_data().starts_with(b"v2") {
///         let connection = incoming.accept()?;
///         // ...
///     } else {
///         incoming.reject(b"only v2")?;
///     }
/// }
/// # Ok::<(), ucma::Error>(())
/// ```
pub struct Listener(Acceptor<Messages>);

impl Listener {
    /// Listens with the default [`Config`]. Port 0 takes any free port. On `localhost`, it takes only clients of
    /// this host.
    #[doc(alias = "rdma_create_ep", alias = "rdma_destroy_ep")]
    pub fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Config::new())
    }

    /// Listens on the first of the addresses that works. Its connections get `config` too.
    pub fn bind_with(address: impl ToAddresses, config: &Config) -> Result<Self> {
        block_on(Acceptor::bind(address.to_target(), config, Runtime::Blocking)).map(Self)
    }

    /// Accepts the next client. One that cannot be served is rejected with the reason, [counted](Self::stats) and
    /// passed over. An error means that the listener is finished: [`Shutdown`](crate::ErrorKind::Shutdown),
    /// [`DeviceRemoved`](crate::ErrorKind::DeviceRemoved) or [`ProcessChanged`](crate::ErrorKind::ProcessChanged).
    pub fn accept(&self) -> Result<Connection> {
        block_on(self.0.accept(None)).map(Connection)
    }

    /// [`accept`](Self::accept), giving `None` if no client is there.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        Ok(self.0.try_accept()?.map(Connection))
    }

    /// Waits for the next client, to be inspected and then accepted or rejected.
    #[doc(alias = "rdma_get_request")]
    pub fn next(&self) -> Result<Incoming> {
        block_on(self.0.next(None)).map(Incoming)
    }

    /// [`next`](Self::next), failing with [`TimedOut`](crate::ErrorKind::TimedOut) if none comes in time.
    pub fn next_timeout(&self, timeout: Duration) -> Result<Incoming> {
        block_on(self.0.next(Some(timeout))).map(Incoming)
    }

    /// [`next`](Self::next), giving `None` in place of waiting.
    pub fn try_next(&self) -> Result<Option<Incoming>> {
        Ok(self.0.try_next()?.map(Incoming))
    }

    /// A descriptor for your event loop. When it turns readable, call [`try_accept`](Self::try_accept) or
    /// [`try_next`](Self::try_next) until that gives `None`.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }

    /// Rejects all clients from now on, and makes every wait fail with
    /// [`Shutdown`](crate::ErrorKind::Shutdown). Connections are unaffected, and the port stays bound until
    /// the listener is dropped.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    /// Its counters, with those of all its connections. It takes time in line with how many are open.
    pub fn stats(&self) -> ListenerStats {
        self.0.stats()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> Address {
        self.0.local
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local", &self.0.local).finish()
    }
}

/// A client that waits for an answer. Dropping it rejects the client.
///
/// It is answered once:
///
/// ```compile_fail,E0382
/// fn misuse(incoming: ucma::net::Incoming) {
///     let _ = incoming.reject(b"busy");
///     let _ = incoming.accept();
/// }
/// ```
pub struct Incoming(Client);

impl Incoming {
    /// Accepts with the listener's [`Config`].
    ///
    /// It does not wait for the client, so one that is slow or has vanished delays no other. If the
    /// handshake then fails, the connection's first call reports that.
    pub fn accept(self) -> Result<Connection, AnswerError<Self>> {
        block_on(self.0.accept(None)).map(Connection).map_err(|failure| failure.map(Self))
    }

    /// [`accept`](Self::accept), with settings for this client.
    pub fn accept_with(self, config: &Config) -> Result<Connection, AnswerError<Self>> {
        block_on(self.0.accept(Some(config))).map(Connection).map_err(|failure| failure.map(Self))
    }

    /// Rejects the client, which finds `private_data` in its error.
    pub fn reject(self, private_data: &[u8]) -> Result<(), AnswerError<Self>> {
        self.0.reject(private_data).map_err(|failure| failure.map(Self))
    }

    /// The address that the client dialled.
    pub fn local_addr(&self) -> Address {
        self.0.local
    }

    /// The client's address.
    pub fn peer_addr(&self) -> Address {
        self.0.peer
    }

    /// What the client sent. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// What the client offered.
    pub fn peer_params(&self) -> PeerParams {
        self.0.params
    }

    /// The device that the connection will use.
    pub fn device(&self) -> DevicePort {
        self.0.device
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("local", &self.0.local).field("peer", &self.0.peer).finish()
    }
}
