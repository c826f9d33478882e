//! Stream listeners, for tasks.

use std::fmt;

use super::stream::Stream;
use crate::net::config::Config;
use crate::net::reactor::Runtime;
use crate::net::stats::ListenerStats;
use crate::net::stream::Backlog;
use crate::net::target::ToAddresses;
use crate::{Address, Result};

/// The async twin of [`net::StreamListener`](crate::net::StreamListener).
pub struct StreamListener(Backlog);

impl StreamListener {
    /// Listens with the default [`Config`]. Cancelling leaves nothing behind.
    pub async fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Config::new()).await
    }

    /// Listens on the first of the addresses that works. Its streams get `config` too. Cancelling leaves
    /// nothing behind.
    pub async fn bind_with(address: impl ToAddresses, config: &Config) -> Result<Self> {
        Backlog::bind(address.to_target(), config, Runtime::Tokio).await.map(Self)
    }

    /// Waits for the next client. If it is cancelled, no client was taken.
    pub async fn accept(&self) -> Result<Stream> {
        self.0.accept(None).await.map(Stream::new)
    }

    /// Frees the port, closes the streams that were not accepted, and makes every wait fail with
    /// [`Shutdown`](crate::ErrorKind::Shutdown).
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    /// Its counters. Those of the streams themselves stay at zero, but for their locked bytes.
    pub fn stats(&self) -> ListenerStats {
        self.0.stats()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> Address {
        self.0.local_addr()
    }
}

impl fmt::Debug for StreamListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
