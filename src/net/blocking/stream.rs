//! Byte streams, for threads.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::net::config::Config;
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Interest, Runtime, block_on};
use crate::net::stream::{Session, Socket};
use crate::net::target::ToAddresses;
use crate::{Address, Error, ErrorKind, Result};

/// A byte stream that behaves as a [`TcpStream`](std::net::TcpStream) does. The peer is another one, or any
/// rsocket program.
///
/// ```no_run
/// use std::io::{Read, Write};
///
/// let mut stream = ucma::net::Stream::connect("storage-3:7471")?;
/// stream.write_all(b"hello")?;
/// stream.shutdown(std::net::Shutdown::Write)?;
/// let mut reply = String::new();
/// stream.read_to_string(&mut reply)?;
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// A read gives 0 only if the peer ended the stream. If its process died or the network failed, reads give
/// the bytes that did arrive and then [`ConnectionReset`](io::ErrorKind::ConnectionReset).
///
/// Written bytes leave as soon as they can, so `flush` does nothing. Dropping the last handle, or exiting the process,
/// delivers them as [`close`](Self::close) does.
#[doc(alias = "rsocket")]
pub struct Stream(Arc<Shared>);

struct Shared {
    socket: Socket,
    is_nonblocking: AtomicBool,
    read_timeout: Timeout,
    write_timeout: Timeout,
}

/// A limit in nanoseconds, which every call reads. It saturates after 584 years.
struct Timeout(AtomicU64);

impl Timeout {
    const NONE: u64 = u64::MAX;

    fn new(timeout: Option<Duration>) -> Self {
        Self(AtomicU64::new(Self::encode(timeout)))
    }

    fn encode(timeout: Option<Duration>) -> u64 {
        timeout.map_or(Self::NONE, |timeout| timeout.as_nanos().min((Self::NONE - 1).into()) as u64)
    }

    #[inline]
    fn get(&self) -> Option<Duration> {
        let nanoseconds = self.0.load(Ordering::Relaxed);
        (nanoseconds != Self::NONE).then(|| Duration::from_nanos(nanoseconds))
    }

    fn set(&self, timeout: Option<Duration>) -> Result<()> {
        if timeout == Some(Duration::ZERO) {
            let cause = "it is zero; give `None` for no limit, or use `set_nonblocking`";
            return Err(Error::new(ErrorKind::InvalidInput, "set the timeout", cause));
        }
        self.0.store(Self::encode(timeout), Ordering::Relaxed);
        Ok(())
    }
}

impl Stream {
    pub(super) fn new(socket: Socket) -> Self {
        let timeout = socket.config().io_timeout;
        let (read_timeout, write_timeout) = (Timeout::new(timeout), Timeout::new(timeout));
        Self(Arc::new(Shared { socket, is_nonblocking: AtomicBool::new(false), read_timeout, write_timeout }))
    }

    /// Connects with the default [`Config`].
    #[doc(alias = "rconnect")]
    pub fn connect(target: impl ToAddresses) -> Result<Self> {
        Self::connect_with(target, &Config::new())
    }

    /// Connects to the first of the target's addresses that answers, within [`Config::connect_timeout`].
    ///
    /// [`Config::stream_buffers`] sets its sizes. The settings for messages are refused: `protocol`,
    /// `receive_buffers`, `max_message_size`, `max_unread`, `private_data` and `read_depths`.
    pub fn connect_with(target: impl ToAddresses, config: &Config) -> Result<Self> {
        block_on(Socket::connect(target.to_target(), config, Runtime::Blocking)).map(Self::new)
    }

    /// Reads, and leaves the bytes to be read again.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        self.transfer("peek", Interest::READ, |session| session.peek(into))
    }

    /// Ends one direction or both, without waiting. The peer reads all that was written, and then the end.
    ///
    /// Calls that wait in that direction return. After reading is shut down, reads give what has arrived.
    #[doc(alias = "rshutdown")]
    pub fn shutdown(&self, how: Shutdown) -> Result<()> {
        self.0.socket.shutdown(how)
    }

    /// Shuts down both directions, waits until the peer's device has all that was written, and disconnects,
    /// within [`Config::close_timeout`]. It fails if the stream broke first. Repeating it does nothing.
    #[doc(alias = "rclose")]
    pub fn close(&self) -> Result<()> {
        self.0.socket.close()
    }

    /// The longest that a read or a peek waits before it fails with [`TimedOut`](io::ErrorKind::TimedOut),
    /// which does the stream no harm. Zero is refused. The default is [`Config::io_timeout`].
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.read_timeout.set(timeout)
    }

    /// The same for a write.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.write_timeout.set(timeout)
    }

    /// See [`set_read_timeout`](Self::set_read_timeout).
    pub fn read_timeout(&self) -> Option<Duration> {
        self.0.read_timeout.get()
    }

    /// See [`set_write_timeout`](Self::set_write_timeout).
    pub fn write_timeout(&self) -> Option<Duration> {
        self.0.write_timeout.get()
    }

    /// Makes reads and writes fail with [`WouldBlock`](io::ErrorKind::WouldBlock) in place of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> Result<()> {
        self.0.is_nonblocking.store(nonblocking, Ordering::Relaxed);
        Ok(())
    }

    /// A descriptor for your event loop, with [`set_nonblocking`](Self::set_nonblocking).
    ///
    /// When it turns readable, read until that would block, and repeat a write that would have. It works with edge
    /// and with level triggering, and costs two descriptors from the first call.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.0.socket.poll_fd()
    }

    /// Ends it at once, waiting for nobody. The peer gets [`ConnectionReset`](io::ErrorKind::ConnectionReset), and what is
    /// not yet delivered may be lost. Every waiting call returns.
    pub fn abort(&self) {
        self.0.socket.abort();
    }

    /// Replaces [`Config::keep_alive`]. With `None` an idle stream is not probed.
    pub fn set_keep_alive(&self, interval: Option<Duration>) -> Result<()> {
        self.0.socket.set_keep_alive(interval)
    }

    /// Why the stream broke, if it did.
    #[doc(alias = "take_error")]
    pub fn error(&self) -> Option<Error> {
        self.0.socket.error()
    }

    /// Another handle to the same stream and its settings.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self(Arc::clone(&self.0)))
    }

    /// Halves that can be owned separately. Dropping the one that writes shuts that direction down.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (ReadHalf(Self(Arc::clone(&self.0))), WriteHalf(self))
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.0.socket.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.0.socket.peer_addr()
    }

    #[inline(never)]
    fn transfer(
        &self,
        operation: &'static str,
        interest: Interest,
        call: impl FnMut(&mut Session<'_>) -> Result<Option<usize>>,
    ) -> io::Result<usize> {
        if self.0.is_nonblocking.load(Ordering::Relaxed) {
            return self.0.socket.try_now(operation, interest, call)?.ok_or(io::ErrorKind::WouldBlock.into());
        }
        let timeout = if interest == Interest::READ { &self.0.read_timeout } else { &self.0.write_timeout };
        Ok(self.0.socket.block(operation, interest, timeout.get(), call)?)
    }
}

impl Read for &Stream {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0
            .socket
            .read_now(into)
            .map_or_else(|| self.transfer("read", Interest::READ, |session| session.read(into)), Ok)
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.transfer("read", Interest::READ, |session| session.read_vectored(into))
    }
}

impl Write for &Stream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.socket.write_now(bytes) {
            return Ok(bytes.len());
        }
        self.transfer("write", Interest::WRITE, |session| session.write(Unsent::of(bytes)))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.transfer("write", Interest::WRITE, |session| session.write(Unsent::new(slices)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    #[inline]
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }

    #[inline]
    fn read_exact(&mut self, into: &mut [u8]) -> io::Result<()> {
        let len = self.0.socket.read_now(into).unwrap_or(0);
        if len == into.len() { Ok(()) } else { (&*self).read_exact(&mut into[len..]) }
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(into)
    }
}

impl Write for Stream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() || self.0.socket.write_now(bytes) { Ok(()) } else { (&*self).write_all(bytes) }
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.socket.leave(false);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.socket.describe("Stream", f)
    }
}

/// The half of a [`Stream`] that reads.
#[derive(Debug)]
pub struct ReadHalf(Stream);

impl ReadHalf {
    /// See [`Stream::abort`].
    pub fn abort(&self) {
        self.0.abort();
    }

    /// The whole stream, for its addresses and settings.
    pub fn stream(&self) -> &Stream {
        &self.0
    }
}

impl Read for ReadHalf {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(into)
    }
}

/// The half of a [`Stream`] that writes. Dropping it shuts that direction down. If a panic drops it, the stream
/// closes, and the peer gets an error after the bytes.
#[derive(Debug)]
pub struct WriteHalf(Stream);

impl WriteHalf {
    /// See [`Stream::abort`].
    pub fn abort(&self) {
        self.0.abort();
    }

    /// The whole stream, for its addresses and settings.
    pub fn stream(&self) -> &Stream {
        &self.0
    }
}

impl Write for WriteHalf {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.0.0.socket.leave(true);
    }
}
