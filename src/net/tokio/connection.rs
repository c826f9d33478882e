//! Connections, for tasks.

use std::fmt;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::coop::consume_budget;

use crate::cm::PeerParams;
use crate::net::config::{Config, Protocol};
use crate::net::conn::Owner;
use crate::net::dial;
use crate::net::messages::{Inbox, Message, Messages, Pending};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::Runtime;
use crate::net::setup_times::SetupTimes;
use crate::net::stats::{ConnectionLimits, Stats};
use crate::net::target::ToAddresses;
use crate::verbs::{Buffer, Completion, Opcode, ProtectionDomain, Region, RemoteRegion, Work, WorkError};
use crate::{Address, Result};

/// The async twin of [`net::Connection`](crate::net::Connection).
///
/// Dropping it delivers what was sent in the background, and the process's exit waits for that.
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

    /// Queues a copy of `data` as one message. If it is cancelled, the peer gets nothing of it.
    pub async fn send(&self, data: &[u8]) -> Result<()> {
        self.send_any(Unsent::of(data)).await
    }

    /// Sends the bytes of all `slices` as one message, with no copy to join them.
    pub async fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        self.send_any(Unsent::new(slices)).await
    }

    async fn send_any(&self, message: Unsent<'_>) -> Result<()> {
        consume_budget().await;
        if self.0.send_now(message) { Ok(()) } else { self.0.send(message, true).await }
    }

    /// See [`net::Connection::try_send`](crate::net::Connection::try_send).
    pub fn try_send(&self, data: &[u8]) -> Result<()> {
        self.0.try_send(data)
    }

    /// Waits for the next message, or gives `None` at an orderly end. If it is cancelled, no message was taken.
    pub async fn next_message(&self) -> Result<Option<Message>> {
        consume_budget().await;
        if let Some(message) = self.0.recv_now(Inbox::take) {
            Ok(Some(message))
        } else {
            self.0.next_message().await
        }
    }

    /// Waits for a message that has to come. If it is cancelled, no message was taken.
    pub async fn recv(&self) -> Result<Message> {
        self.take(Inbox::take).await
    }

    /// See [`net::Connection::recv_into`](crate::net::Connection::recv_into). If it is cancelled, no message was taken.
    pub async fn recv_into(&self, into: &mut Vec<u8>) -> Result<()> {
        self.take(|inbox| inbox.take_into(into)).await
    }

    async fn take<V>(&self, mut take: impl FnMut(&mut Inbox) -> Option<V>) -> Result<V> {
        consume_budget().await;
        if let Some(message) = self.0.recv_now(&mut take) {
            return Ok(message);
        }
        self.0.recv(None, take).await
    }

    /// [`recv`](Self::recv), giving `None` in place of waiting.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.0.try_recv()
    }

    /// Writes a copy of `data` to the start of `target`. If it is cancelled, any start of it may still land.
    pub async fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        self.0.write(data, target).await
    }

    /// Fills `into` from the start of `source`. If it is cancelled, a start of `into` may have been filled, and no more
    /// will be.
    pub async fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.0.read(into, source).await
    }

    /// See [`net::Connection::write_ranges`](crate::net::Connection::write_ranges). Cancelling it is like its timeout.
    pub async fn write_ranges(
        &self,
        source: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.transfer(Opcode::Write, source, ranges, timeout).await
    }

    /// See [`net::Connection::read_ranges`](crate::net::Connection::read_ranges). Cancelling it is like its timeout.
    pub async fn read_ranges(
        &self,
        sink: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.transfer(Opcode::Read, sink, ranges, timeout).await
    }

    /// Posts any work with no copy, once there is room for it. If it is cancelled, nothing was posted, and
    /// the work's buffer is freed.
    pub async fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        self.0.start(work, true).await.map(Operation)
    }

    /// Offers `buffer` for one message, on a connection with no [`Config::receive_buffers`] of its own.
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer).map(Operation)
    }

    /// Waits until the peer's device has all that was sent or written. Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    /// Tells the peer that no more messages will come, without waiting.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shutdown()
    }

    /// Flushes, disconnects, and waits for the peer's answer, all within [`Config::close_timeout`]. If it is
    /// cancelled, nothing more can be sent, and another close or the drop finishes the job.
    pub async fn close(&self) -> Result<()> {
        self.0.close().await
    }

    /// Ends it at once, waiting for nobody. The peer is shut out of this end's memory and gets
    /// [`ConnectionReset`](crate::ErrorKind::ConnectionReset), and what is not yet delivered may be lost. Every waiting
    /// call returns, and all posted memory is free again.
    pub fn abort(&self) {
        self.0.abort();
    }

    /// Waits until either end has closed the connection, or fails with what broke it. Cancelling changes nothing.
    pub async fn closed(&self) -> Result<()> {
        self.0.closed().await
    }

    /// Halves that can be owned separately. The connection closes when both are dropped.
    pub fn into_split(self) -> (SendHalf, RecvHalf) {
        let shared = Arc::new(self);
        (SendHalf(Arc::clone(&shared)), RecvHalf(shared))
    }

    /// What the two ends have agreed to speak.
    pub fn protocol(&self) -> Protocol {
        self.0.protocol()
    }

    /// What the handshake and the device allow.
    pub fn limits(&self) -> ConnectionLimits {
        self.0.limits()
    }

    /// Its counters, as of the last completions that were taken.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.0.info.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.0.info.peer
    }

    /// What the peer sent in the handshake. InfiniBand and RoCE pad it with zeros.
    pub fn peer_private_data(&self) -> &[u8] {
        &self.0.info.peer_private_data
    }

    /// What the peer offered in the handshake.
    pub fn peer_params(&self) -> PeerParams {
        self.0.info.peer_params
    }

    /// How long each step of the connect took. `None` if the connection was accepted.
    pub fn setup_times(&self) -> Option<&SetupTimes> {
        self.0.info.setup_times.as_ref()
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

    /// Waits until any of the operations has an outcome, and gives its index. Cancelling changes nothing.
    pub fn wait_any<'a>(
        operations: impl IntoIterator<Item = &'a Self>,
    ) -> impl Future<Output = Result<usize>> + Send + 'a {
        Pending::any(operations.into_iter().map(|operation| &operation.0).collect())
    }
}

/// The half of a [`Connection`] that sends, writes and reads. Dropping it [shuts down](Connection::shutdown) sending.
/// If a panic drops it, the connection closes, and the peer gets an error after the messages.
#[derive(Debug)]
pub struct SendHalf(Arc<Connection>);

impl SendHalf {
    /// See [`Connection::send`].
    pub async fn send(&self, data: &[u8]) -> Result<()> {
        self.0.send(data).await
    }

    /// See [`Connection::send_vectored`].
    pub async fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        self.0.send_vectored(slices).await
    }

    /// See [`Connection::write`].
    pub async fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        self.0.write(data, target).await
    }

    /// See [`Connection::read`].
    pub async fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.0.read(into, source).await
    }

    /// See [`Connection::write_ranges`].
    pub async fn write_ranges(
        &self,
        source: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.write_ranges(source, ranges, timeout).await
    }

    /// See [`Connection::read_ranges`].
    pub async fn read_ranges(
        &self,
        sink: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.read_ranges(sink, ranges, timeout).await
    }

    /// See [`Connection::start`].
    pub async fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        self.0.start(work).await
    }

    /// See [`Connection::flush`].
    pub async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    /// See [`Connection::abort`].
    pub fn abort(&self) {
        self.0.abort();
    }

    /// The whole connection, for its addresses and to close it.
    pub fn connection(&self) -> &Connection {
        &self.0
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.0.0.end_sending();
    }
}

/// The half of a [`Connection`] that receives.
#[derive(Debug)]
pub struct RecvHalf(Arc<Connection>);

impl RecvHalf {
    /// See [`Connection::next_message`].
    pub async fn next_message(&self) -> Result<Option<Message>> {
        self.0.next_message().await
    }

    /// See [`Connection::recv`].
    pub async fn recv(&self) -> Result<Message> {
        self.0.recv().await
    }

    /// See [`Connection::recv_into`].
    pub async fn recv_into(&self, into: &mut Vec<u8>) -> Result<()> {
        self.0.recv_into(into).await
    }

    /// See [`Connection::start_recv`].
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer)
    }

    /// See [`Connection::abort`].
    pub fn abort(&self) {
        self.0.abort();
    }

    /// The whole connection, for its addresses and to close it.
    pub fn connection(&self) -> &Connection {
        &self.0
    }
}
