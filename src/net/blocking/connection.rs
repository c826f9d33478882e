//! Connections, for threads.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{RecvHalf, SendHalf};
use crate::cm::PeerParams;
use crate::net::link::Owner;
use crate::net::messages::Messages;
use crate::net::runtime::{Runtime, block_on};
use crate::net::transfer::Pending;
use crate::net::{Config, Message, SetupTimes, ToAddresses, dial};
use crate::verbs::{Buffer, Completion, ProtectionDomain, RemoteRegion, Work, WorkError};
use crate::{Address, Result};

/// A reliable connection that carries messages, and reads and writes the peer's memory.
///
/// It is an id and its queue pair with no protocol on top, so the peer can be any RC program. Any number of
/// threads may use it at once. Waiting takes no CPU unless [`Config::busy_poll`] says so.
///
/// ```no_run
/// let connection = ucma::net::Connection::connect("storage-3:7471")?;
/// connection.send(b"hello")?;
/// println!("{:?}", connection.recv()?);
/// connection.close()?;
/// # Ok::<(), ucma::Error>(())
/// ```
///
/// Dropping it flushes and disconnects, as [`close`](Self::close) does, but reports nothing.
pub struct Connection(pub(super) Owner<Messages>);

impl Connection {
    /// Connects with the default [`Config`].
    #[doc(alias = "rdma_create_ep", alias = "rdma_destroy_ep")]
    pub fn connect(target: impl ToAddresses) -> Result<Self> {
        Self::connect_with(target, &Config::new())
    }

    /// Connects to the first of the target's addresses that answers, within [`Config::connect_timeout`].
    pub fn connect_with(target: impl ToAddresses, config: &Config) -> Result<Self> {
        block_on(dial::connect(target.to_target(), config, Runtime::Blocking)).map(Self)
    }

    /// Connects to each target, `parallelism` at a time, and gives the outcomes in the same order.
    ///
    /// Queue pairs are made on worker threads. Each target's timeout starts with its turn.
    pub fn connect_many(
        targets: impl IntoIterator<Item: ToAddresses>,
        config: &Config,
        parallelism: usize,
    ) -> Vec<Result<Self>> {
        let outcomes =
            block_on(dial::connect_many(dial::targets(targets), config, Runtime::Blocking, parallelism));
        outcomes.into_iter().map(|outcome| outcome.map(Self)).collect()
    }

    /// Sends a copy of `data` as one message. It returns once that is queued, as a socket's write does; a
    /// later failure ends the connection, and [`flush`](Self::flush) and [`close`](Self::close) report it.
    ///
    /// The message must fit the peer's receive buffer; see [`Config::receive_buffers`].
    pub fn send(&self, data: &[u8]) -> Result<()> {
        block_on(self.0.send(data))
    }

    /// Waits for the next message.
    ///
    /// After the last one that the peer sent, it fails with
    /// [`Disconnected`](crate::ErrorKind::Disconnected). RDMA does not tell a peer that closed from one
    /// whose process died.
    pub fn recv(&self) -> Result<Message> {
        block_on(self.0.recv(None))
    }

    /// [`recv`](Self::recv), failing with [`TimedOut`](crate::ErrorKind::TimedOut) if none comes in time.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        block_on(self.0.recv(Some(timeout)))
    }

    /// Writes a copy of `data` to the start of `target`, and waits for the write to complete.
    pub fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        block_on(self.0.write(data, target))
    }

    /// Fills `into` from the start of `source`.
    pub fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        block_on(self.0.read(into, source))
    }

    /// Posts any work with no copy, and does not wait for it. It waits only while
    /// [`Config::queue_depth`] others are in flight. The work's token is replaced, and it is always signalled.
    ///
    /// ```no_run
    /// # use ucma::verbs::{Buffer, RemoteRegion, Work};
    /// # fn f(connection: &ucma::net::Connection, target: RemoteRegion) -> ucma::Result<()> {
    /// let mut buffer = Buffer::new(connection.protection_domain(), 1 << 20)?;
    /// buffer.extend_from_slice(b"a large block")?;
    /// let mut write = connection.start(Work::write(buffer, target))?;
    /// let buffer = write.wait()?.into_buffer();
    /// # Ok(()) }
    /// ```
    pub fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        block_on(self.0.start(work)).map(Operation)
    }

    /// Offers `buffer` for one message, on a connection with no [`Config::receive_buffers`] of its own.
    ///
    /// Messages fill buffers in the order they were offered. On iWARP, one must be here before its message is.
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer).map(Operation)
    }

    /// Waits until all that was sent, written or read has completed. On InfiniBand and RoCE the peer's device
    /// then has it; on iWARP, the local TCP connection.
    pub fn flush(&self) -> Result<()> {
        block_on(self.0.flush(self.0.waiting("flush", None)))
    }

    /// Flushes, disconnects, and waits for the peer's answer, all within [`Config::close_timeout`].
    ///
    /// It fails only if something that [`send`](Self::send) had queued was not delivered. Every waiting call
    /// returns, and every posted buffer comes back. Messages that have arrived can still be received.
    /// Repeating it does nothing.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close())
    }

    /// Halves that can be owned separately. The connection closes when both are dropped.
    pub fn into_split(self) -> (SendHalf, RecvHalf) {
        let shared = Arc::new(self);
        (SendHalf(Arc::clone(&shared)), RecvHalf(shared))
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.0.facts.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.0.facts.peer
    }

    /// What the peer sent in the handshake. InfiniBand and RoCE pad it with zeros.
    pub fn peer_private_data(&self) -> &[u8] {
        &self.0.facts.peer_private_data
    }

    /// What the peer offered in the handshake.
    pub fn peer_params(&self) -> PeerParams {
        self.0.facts.peer_params
    }

    /// How long each step of the connect took. `None` if the connection was accepted.
    pub fn setup_times(&self) -> Option<&SetupTimes> {
        self.0.facts.setup_times.as_ref()
    }

    /// Where to register buffers and regions for this connection.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.0.pd
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("Connection", f)
    }
}

/// Work in flight. If this is dropped, the work runs on and its buffer is freed afterwards.
///
/// The buffer is out of reach until [`wait`](Self::wait) gives it back:
///
/// ```compile_fail,E0382
/// fn misuse(connection: &ucma::net::Connection, buffer: ucma::verbs::Buffer) -> u8 {
///     std::mem::forget(connection.start_recv(buffer));
///     buffer[0]
/// }
/// ```
#[derive(Debug)]
#[must_use = "its outcome and its buffer are lost unless you wait for it"]
pub struct Operation(Pending);

impl Operation {
    /// Waits for the outcome. The buffer comes back in the completion or in the error, also when the
    /// connection has closed or been dropped.
    ///
    /// After [`Config::io_timeout`] the error has no buffer, and you may wait again.
    pub fn wait(&mut self) -> Result<Completion, WorkError> {
        block_on(self.0.wait())
    }
}
