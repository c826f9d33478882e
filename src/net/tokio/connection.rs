//! Connections, for tasks.

use std::fmt;
use std::sync::Arc;

use super::{RecvHalf, SendHalf};
use crate::cm::PeerParams;
use crate::net::link::Owner;
use crate::net::messages::Messages;
use crate::net::runtime::Runtime;
use crate::net::transfer::Pending;
use crate::net::{Config, Message, SetupTimes, ToAddresses, dial};
use crate::verbs::{Buffer, Completion, ProtectionDomain, RemoteRegion, Work, WorkError};
use crate::{Address, Result};

/// The async twin of [`net::Connection`](crate::net::Connection).
///
/// Dropping it flushes and disconnects in the background. Before the process exits, [`close`](Self::close) it.
pub struct Connection(pub(super) Owner<Messages>);

impl Connection {
    /// Connects with the default [`Config`]. Cancelling withdraws the request and frees all that was made.
    pub async fn connect(target: impl ToAddresses) -> Result<Self> {
        Self::connect_with(target, &Config::new()).await
    }

    /// Connects to the first of the target's addresses that answers, within [`Config::connect_timeout`].
    /// Cancelling withdraws the request and frees all that was made.
    pub async fn connect_with(target: impl ToAddresses, config: &Config) -> Result<Self> {
        dial::connect(target.to_target(), config, Runtime::Tokio).await.map(Self)
    }

    /// Connects to each target, `parallelism` at a time, and gives the outcomes in the same order.
    /// Cancelling drops the connections made so far.
    pub async fn connect_many(
        targets: impl IntoIterator<Item: ToAddresses>,
        config: &Config,
        parallelism: usize,
    ) -> Vec<Result<Self>> {
        let outcomes = dial::connect_many(dial::targets(targets), config, Runtime::Tokio, parallelism).await;
        outcomes.into_iter().map(|outcome| outcome.map(Self)).collect()
    }

    /// Queues a copy of `data` as one message. If it is cancelled, nothing was sent.
    pub async fn send(&self, data: &[u8]) -> Result<()> {
        self.0.send(data).await
    }

    /// Waits for the next message. If it is cancelled, no message was taken.
    pub async fn recv(&self) -> Result<Message> {
        self.0.recv(None).await
    }

    /// Writes a copy of `data` to the start of `target`. If it is cancelled, all or none of it is written.
    pub async fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        self.0.write(data, target).await
    }

    /// Fills `into` from the start of `source`. If it is cancelled, `into` is untouched.
    pub async fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.0.read(into, source).await
    }

    /// Posts any work with no copy, once there is room for it. If it is cancelled, nothing was posted, and
    /// the work's buffer is freed.
    pub async fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        self.0.start(work).await.map(Operation)
    }

    /// Offers `buffer` for one message, on a connection with no [`Config::receive_buffers`] of its own.
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer).map(Operation)
    }

    /// Waits until all that was sent, written or read has completed. Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        self.0.flush(self.0.waiting("flush", None)).await
    }

    /// Flushes, disconnects, and waits for the peer's answer, all within [`Config::close_timeout`]. If it is
    /// cancelled, nothing more can be sent, and another close or the drop finishes the job.
    pub async fn close(&self) -> Result<()> {
        self.0.close().await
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

/// The async twin of [`net::Operation`](crate::net::Operation).
#[derive(Debug)]
#[must_use = "its outcome and its buffer are lost unless you wait for it"]
pub struct Operation(Pending);

impl Operation {
    /// Waits for the outcome, with the buffer. If it is cancelled, you may wait again.
    pub async fn wait(&mut self) -> Result<Completion, WorkError> {
        self.0.wait().await
    }
}
