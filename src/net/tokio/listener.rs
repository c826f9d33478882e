//! Listeners, for tasks.

use std::fmt;

use super::connection::Connection;
use crate::cm::{AnswerError, DevicePort, PeerParams};
use crate::net::config::Config;
use crate::net::listen::{Acceptor, Client};
use crate::net::messages::Messages;
use crate::net::reactor::Runtime;
use crate::net::stats::ListenerStats;
use crate::net::target::ToAddresses;
use crate::{Address, Result};

/// The async twin of [`net::Listener`](crate::net::Listener).
pub struct Listener(Acceptor<Messages>);

impl Listener {
    /// Listens with the default [`Config`]. Cancelling leaves nothing behind.
    pub async fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Config::new()).await
    }

    /// Listens on the first of the addresses that works. Its connections get `config` too. Cancelling leaves
    /// nothing behind.
    pub async fn bind_with(address: impl ToAddresses, config: &Config) -> Result<Self> {
        Acceptor::bind(address.to_target(), config, Runtime::Tokio).await.map(Self)
    }

    /// Accepts the next client, passing over those that have left. If it is cancelled, no client is lost: one
    /// that was being accepted goes to the next call of this method.
    pub async fn accept(&self) -> Result<Connection> {
        self.0.accept(None).await.map(Connection)
    }

    /// Waits for the next client, to be inspected and then accepted or rejected. If it is cancelled, no client
    /// was taken.
    pub async fn next(&self) -> Result<Incoming> {
        self.0.next(None).await.map(Incoming)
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

/// The async twin of [`net::Incoming`](crate::net::Incoming).
pub struct Incoming(Client);

impl Incoming {
    /// Accepts with the listener's [`Config`], without waiting for the client. If it is cancelled, the client
    /// is rejected, or accepted and disconnected.
    pub async fn accept(self) -> Result<Connection, AnswerError<Self>> {
        self.0.accept(None).await.map(Connection).map_err(|failure| failure.map(Self))
    }

    /// [`accept`](Self::accept), with settings for this client.
    pub async fn accept_with(self, config: &Config) -> Result<Connection, AnswerError<Self>> {
        self.0.accept(Some(config)).await.map(Connection).map_err(|failure| failure.map(Self))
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
