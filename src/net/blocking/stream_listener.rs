//! Stream listeners, for threads.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::stream::Stream;
use crate::net::config::Config;
use crate::net::reactor::{Runtime, block_on};
use crate::net::stats::ListenerStats;
use crate::net::stream::Backlog;
use crate::net::target::ToAddresses;
use crate::{Address, Result};

/// Waits for [`Stream`]s and other rsocket clients, and rejects the rest. Dropping it frees the port.
///
/// As with TCP, up to [`Config::backlog`] clients are connected before you accept them, and can write. Under a
/// low `ulimit -l`, those that come while the program has stopped accepting get the smallest buffers.
///
/// ```no_run
/// let listener = ucma::net::StreamListener::bind("0.0.0.0:7471")?;
/// loop {
///     let stream = listener.accept()?;
///     std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
/// }
/// # Ok::<(), ucma::Error>(())
/// ```
#[doc(alias = "rlisten")]
pub struct StreamListener(Backlog);

impl StreamListener {
    /// Listens with the default [`Config`]. Port 0 takes any free port.
    pub fn bind(address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(address, &Config::new())
    }

    /// Listens on the first of the addresses that works. Its streams get `config` too.
    pub fn bind_with(address: impl ToAddresses, config: &Config) -> Result<Self> {
        block_on(Backlog::bind(address.to_target(), config, Runtime::Blocking)).map(Self)
    }

    /// Waits for the next client. As with [`Listener::accept`](super::Listener::accept), an error means that the
    /// listener is finished.
    #[doc(alias = "raccept")]
    pub fn accept(&self) -> Result<Stream> {
        block_on(self.0.accept(None)).map(Stream::new)
    }

    /// [`accept`](Self::accept), failing with [`TimedOut`](crate::ErrorKind::TimedOut) if none comes in time.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Stream> {
        block_on(self.0.accept(Some(timeout))).map(Stream::new)
    }

    /// [`accept`](Self::accept), giving `None` in place of waiting.
    pub fn try_accept(&self) -> Result<Option<Stream>> {
        Ok(self.0.try_accept()?.map(Stream::new))
    }

    /// A descriptor for your event loop. When it turns readable, call [`try_accept`](Self::try_accept) until that
    /// gives `None`.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.poll_fd()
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
