//! Connections, for threads.

use std::fmt;
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::cm::PeerParams;
use crate::net::config::{Config, Protocol};
use crate::net::conn::Owner;
use crate::net::dial;
use crate::net::messages::{Inbox, Message, Messages, Pending};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Runtime, block_on};
use crate::net::setup_times::SetupTimes;
use crate::net::stats::{ConnectionLimits, Stats};
use crate::net::target::ToAddresses;
use crate::verbs::{Buffer, Completion, Opcode, ProtectionDomain, Region, RemoteRegion, Work, WorkError};
use crate::{Address, Result};

/// A reliable connection that carries messages, and reads and writes the peer's memory.
///
/// Between two of these, it is as safe to use as a TCP socket. The peer can also be any other RC program, and
/// the connection is then [plain](Protocol::Plain). Any number of threads may use it at once. Waiting takes no CPU
/// unless [`Config::busy_poll`] says so.
///
/// ```no_run
/// let connection = ucma::net::Connection::connect("storage-3:7471")?;
/// connection.send(b"hello")?;
/// println!("{:?}", connection.recv()?);
/// connection.close()?;
/// # Ok::<(), ucma::Error>(())
/// ```
///
/// Dropping it, or exiting the process, delivers what was sent as [`close`](Self::close) does, but reports nothing.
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
    /// Short messages that would have to wait for earlier ones share a send, which leaves as soon as there is room.
    /// It waits while the peer has [too much unread](Config::max_unread). If it fails or times out, the peer gets
    /// nothing of the message. It refuses one above the peer's [`Config::max_message_size`].
    pub fn send(&self, data: &[u8]) -> Result<()> {
        self.send_any(|| Unsent::of(data))
    }

    /// Sends the bytes of all `slices` as one message, with no copy to join them.
    pub fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        self.send_any(|| Unsent::new(slices))
    }

    /// Each way makes its own cursor, so that the usual one keeps it in registers.
    #[inline(always)]
    fn send_any<'a>(&self, message: impl Fn() -> Unsent<'a>) -> Result<()> {
        if self.0.send_now(message()) { Ok(()) } else { self.send_slowly(message()) }
    }

    #[inline(never)]
    fn send_slowly(&self, message: Unsent<'_>) -> Result<()> {
        block_on(self.0.send(message, true))
    }

    /// [`send`](Self::send), failing with [`QueueFull`](crate::ErrorKind::QueueFull) in place of waiting. If there is
    /// room for the start of a message, the connection keeps a copy of the rest.
    pub fn try_send(&self, data: &[u8]) -> Result<()> {
        self.0.try_send(data)
    }

    /// Waits for the next message, and gives `None` after the last that the peer meant to send. If its process
    /// died or the network failed, the messages that arrived come first, and then an error.
    ///
    /// ```no_run
    /// # fn echo(connection: ucma::net::Connection) -> ucma::Result<()> {
    /// while let Some(message) = connection.next_message()? {
    ///     connection.send(&message)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// A [plain](Protocol::Plain) peer that dies cannot be told from one that closes. Nor, on iWARP, can one whose
    /// last burst took every [receive buffer](Config::receive_buffers) and may have been longer: that is an error.
    pub fn next_message(&self) -> Result<Option<Message>> {
        self.0
            .recv_now(
                #[inline(always)]
                |inbox| inbox.take(),
            )
            .map_or_else(|| block_on(self.0.next_message()), |message| Ok(Some(message)))
    }

    /// Waits for a message that has to come, such as a reply. In place of [`next_message`](Self::next_message)'s
    /// `None`, it fails with [`Disconnected`](crate::ErrorKind::Disconnected).
    pub fn recv(&self) -> Result<Message> {
        self.0
            .recv_now(
                #[inline(always)]
                |inbox| inbox.take(),
            )
            .map_or_else(|| self.recv_slowly(Inbox::take), Ok)
    }

    /// [`recv`](Self::recv), with the message in place of what `into` holds. Used again and again, that allocates
    /// nothing. Any [immediate data](Message::immediate) is dropped.
    pub fn recv_into(&self, into: &mut Vec<u8>) -> Result<()> {
        let taken = self.0.recv_now(
            #[inline(always)]
            |inbox| inbox.take_into(into),
        );
        taken.map_or_else(|| self.recv_slowly(|inbox| inbox.take_into(into)), Ok)
    }

    #[inline(never)]
    fn recv_slowly<V>(&self, take: impl FnMut(&mut Inbox) -> Option<V>) -> Result<V> {
        block_on(self.0.recv(None, take))
    }

    /// [`recv`](Self::recv), failing with [`TimedOut`](crate::ErrorKind::TimedOut) if none comes in time.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        block_on(self.0.recv(Some(timeout), Inbox::take))
    }

    /// [`recv`](Self::recv), giving `None` in place of waiting.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.0.try_recv()
    }

    /// Writes a copy of `data` to the start of `target`, and waits for the write to complete. After an error, any part
    /// of it may have landed, or may still land.
    pub fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        block_on(self.0.write(data, target))
    }

    /// Fills `into` from the start of `source`.
    pub fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        block_on(self.0.read(into, source))
    }

    /// Writes each range of `source` to the start of its remote region with no copy, and waits for them all.
    ///
    /// The ranges can be of any number and size. They are posted in batches that keep the
    /// [queue](Config::queue_depth) full. `timeout` is for the whole call, in place of [`Config::io_timeout`];
    /// `Duration::MAX` never ends. If a range is out of bounds, none is written. After any other error some may be,
    /// and after a timeout those in flight still may be. [`Region::write_at`] refuses those until a
    /// [`flush`](Self::flush) or the end.
    pub fn write_ranges(
        &self,
        source: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        block_on(self.0.transfer(Opcode::Write, source, ranges, timeout))
    }

    /// Fills each range of `sink` from the start of its remote region, as [`write_ranges`](Self::write_ranges)
    /// writes. On iWARP, `sink` needs [`Access::READ_SINK`](crate::verbs::Access::READ_SINK).
    ///
    /// After a timeout, [`Region::write_at`] refuses the ranges in flight until a [`flush`](Self::flush) or the close.
    pub fn read_ranges(
        &self,
        sink: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        block_on(self.0.transfer(Opcode::Read, sink, ranges, timeout))
    }

    /// Posts any work with no copy, and does not wait for it. It waits only while
    /// [`Config::queue_depth`] others are in flight. The work's token is replaced, and it is always signalled.
    /// A send must fit one of the peer's [`Config::receive_buffers`], and waits for one.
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
        block_on(self.0.start(work, true)).map(Operation)
    }

    /// [`start`](Self::start), failing with [`QueueFull`](crate::ErrorKind::QueueFull) in place of waiting.
    pub fn try_start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        block_on(self.0.start(work, false)).map(Operation)
    }

    /// Offers `buffer` for one message, on a connection with no [`Config::receive_buffers`] of its own.
    ///
    /// Messages fill buffers in the order they were offered. On iWARP, one must be here before its message is.
    pub fn start_recv(&self, buffer: Buffer) -> Result<Operation, WorkError> {
        self.0.start_recv(buffer).map(Operation)
    }

    /// Waits until the peer's device has all that was sent or written before this call. It fails if any of that
    /// has failed and no call has said so yet.
    ///
    /// With a [plain](Protocol::Plain) peer on Soft-iWARP, it only waits until the local TCP connection has it.
    pub fn flush(&self) -> Result<()> {
        block_on(self.0.flush())
    }

    /// Tells the peer that no more messages will come, without waiting. This end can still receive, read and write.
    /// A [plain](Protocol::Plain) connection cannot do that, and fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn shutdown(&self) -> Result<()> {
        self.0.shutdown()
    }

    /// A descriptor for your event loop, which turns readable when a `try_` call may have an outcome.
    ///
    /// When it does, call [`try_recv`](Self::try_recv) until that gives `None`, and repeat each other `try_` call
    /// that had to wait. Repeat a send after any new ones, since one that succeeds may use up its wake-up. It works
    /// with edge and with level triggering, and costs two descriptors from the first call.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }

    /// Flushes, disconnects, and waits for the peer's answer, all within [`Config::close_timeout`].
    ///
    /// It fails if something was not delivered, or the connection broke and no call has said so. Every waiting call
    /// returns, and every posted buffer comes back. Messages that have arrived can still be received.
    /// Repeating it does nothing.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close())
    }

    /// Ends it at once, waiting for nobody. The peer is shut out of this end's memory and gets
    /// [`ConnectionReset`](crate::ErrorKind::ConnectionReset), and what is not yet delivered may be lost. Every waiting
    /// call returns, and all posted memory is free again.
    pub fn abort(&self) {
        self.0.abort();
    }

    /// Waits until either end has closed the connection, or fails with what broke it. It takes no message, so it
    /// also serves a connection that only reads and writes, and [`Config::io_timeout`] does not apply.
    pub fn closed(&self) -> Result<()> {
        block_on(self.0.closed())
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

/// Work in flight. If this is dropped, the work runs on and its buffer is freed afterwards. Should it fail,
/// [`Connection::flush`] and [`Connection::close`] say so.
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

    /// [`wait`](Self::wait), giving `None` in place of waiting.
    pub fn try_wait(&mut self) -> Result<Option<Completion>, WorkError> {
        self.0.try_wait()
    }

    /// Waits until any of the operations has an outcome, and gives its index. Its [`wait`](Self::wait) then returns
    /// at once. They may be of different connections, and those whose outcome was taken are passed over.
    pub fn wait_any<'a>(operations: impl IntoIterator<Item = &'a Self>) -> Result<usize> {
        Pending::block_on_any(operations.into_iter().map(|operation| &operation.0))
    }
}

/// The half of a [`Connection`] that sends, writes and reads. Dropping it [shuts down](Connection::shutdown) sending.
/// If a panic drops it, the connection closes, and the peer gets an error after the messages.
#[derive(Debug)]
pub struct SendHalf(Arc<Connection>);

impl SendHalf {
    /// See [`Connection::send`].
    pub fn send(&self, data: &[u8]) -> Result<()> {
        self.0.send(data)
    }

    /// See [`Connection::send_vectored`].
    pub fn send_vectored(&self, slices: &[IoSlice<'_>]) -> Result<()> {
        self.0.send_vectored(slices)
    }

    /// See [`Connection::write`].
    pub fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        self.0.write(data, target)
    }

    /// See [`Connection::read`].
    pub fn read(&self, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.0.read(into, source)
    }

    /// See [`Connection::write_ranges`].
    pub fn write_ranges(
        &self,
        source: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.write_ranges(source, ranges, timeout)
    }

    /// See [`Connection::read_ranges`].
    pub fn read_ranges(
        &self,
        sink: &Region,
        ranges: &[(Range<usize>, RemoteRegion)],
        timeout: Duration,
    ) -> Result<()> {
        self.0.read_ranges(sink, ranges, timeout)
    }

    /// See [`Connection::start`].
    pub fn start(&self, work: Work<'_>) -> Result<Operation, WorkError> {
        self.0.start(work)
    }

    /// See [`Connection::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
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
    pub fn next_message(&self) -> Result<Option<Message>> {
        self.0.next_message()
    }

    /// See [`Connection::recv`].
    pub fn recv(&self) -> Result<Message> {
        self.0.recv()
    }

    /// See [`Connection::recv_timeout`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.0.recv_timeout(timeout)
    }

    /// See [`Connection::recv_into`].
    pub fn recv_into(&self, into: &mut Vec<u8>) -> Result<()> {
        self.0.recv_into(into)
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
