//! A stream listener. As with TCP, a client's connect succeeds before the application accepts it.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::task::Waker;
use std::time::Duration;

use super::handshake::for_streams;
use super::socket::Socket;
use super::traffic::Rsocket;
use crate::net::bound::Bound;
use crate::net::config::Config;
use crate::net::conn::Watch;
use crate::net::listen::Acceptor;
use crate::net::reactor::Runtime;
use crate::net::stats::ListenerStats;
use crate::net::target::Target;
use crate::{Address, Result};

/// Answers clients on worker threads, up to the config's `backlog`; further requests wait for room.
/// Dropping it frees the port.
pub struct Backlog(Acceptor<Rsocket>);

impl Backlog {
    pub(crate) async fn bind(target: Result<Target>, config: &Config, runtime: Runtime) -> Result<Self> {
        Acceptor::bind(target, &for_streams(config)?, runtime).await.map(Self)
    }

    /// Starts to listen. Its streams get `config`.
    pub fn listen(bound: Bound, config: &Config) -> Result<Self> {
        Acceptor::listen(bound, None, &for_streams(config)?, Runtime::Blocking).map(Self)
    }

    /// Gives another config to the streams whose clients are yet to be answered.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        self.0.reconfigure(&for_streams(config)?)
    }

    /// The next client, or `None` if that would block. An error means that the listener is finished.
    pub fn try_accept(&self) -> Result<Option<Socket>> {
        Ok(self.0.try_accept()?.map(Socket))
    }

    /// Watches for [`Self::try_accept`] to have an outcome.
    pub fn watch(&self, waker: &Waker) -> Result<Watch> {
        self.0.watch(waker)
    }

    pub(crate) async fn accept(&self, timeout: Option<Duration>) -> Result<Socket> {
        self.0.accept(timeout).await.map(Socket)
    }

    pub(crate) fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }

    /// Frees the port, closes the streams that nobody has accepted, and fails every wait.
    pub fn shutdown(&self) {
        self.0.unbind();
    }

    pub(crate) fn stats(&self) -> ListenerStats {
        self.0.stats()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> Address {
        self.0.local
    }
}

impl fmt::Debug for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamListener").field("local", &self.0.local).finish()
    }
}
