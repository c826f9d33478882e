//! Byte streams, for tasks.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::config::Config;
use crate::net::conn::Polling;
use crate::net::proto::rsocket::{MOST_COPIED, Readiness};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Interest, Runtime};
use crate::net::stream::{Session, Socket};
use crate::net::target::ToAddresses;
use crate::{Address, Error, Result};

/// The async twin of [`net::Stream`](crate::net::Stream). It behaves as tokio's `TcpStream` does, and its
/// calls wait no longer than [`Config::io_timeout`]. A read or a write that closely follows a cancelled one
/// continues its wait.
///
/// Dropping it delivers what was written in the background, and the process's exit waits for that. Its `shutdown`
/// ends writing and waits until the peer's device has every byte.
pub struct Stream {
    socket: Arc<Socket>,
    reading: Polling,
    writing: Polling,
    has_shut_down: bool,
}

impl Stream {
    pub(super) fn new(socket: impl Into<Arc<Socket>>) -> Self {
        let (reading, writing) = Default::default();
        Self { socket: socket.into(), reading, writing, has_shut_down: false }
    }

    /// Connects with the default [`Config`]. Cancelling withdraws the request and frees all that was made.
    pub async fn connect(target: impl ToAddresses) -> Result<Self> {
        Self::connect_with(target, &Config::new()).await
    }

    /// Connects to the first of the target's addresses that answers, within [`Config::connect_timeout`].
    /// Cancelling withdraws the request and frees all that was made.
    pub async fn connect_with(target: impl ToAddresses, config: &Config) -> Result<Self> {
        Socket::connect(target.to_target(), config, Runtime::Tokio).await.map(Self::new)
    }

    /// Reads, and leaves the bytes to be read again.
    pub async fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        Ok(self
            .socket
            .wait("peek", Interest::READ, self.socket.config().io_timeout, |session| session.peek(into))
            .await?)
    }

    /// Waits until [`try_read`](Self::try_read) has an outcome.
    pub async fn readable(&self) -> io::Result<()> {
        self.until(Interest::READ, |now| now.readable).await
    }

    /// Waits until [`try_write`](Self::try_write) has an outcome.
    pub async fn writable(&self) -> io::Result<()> {
        self.until(Interest::WRITE, |now| now.writable).await
    }

    async fn until(&self, interest: Interest, is_wanted: impl Fn(Readiness) -> bool) -> io::Result<()> {
        let check = |session: &mut Session<'_>| Ok(is_wanted(session.readiness()).then_some(()));
        Ok(self.socket.wait("poll", interest, self.socket.config().io_timeout, check).await?)
    }

    /// Reads what has arrived, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        self.socket
            .try_now("read", Interest::READ, |session| session.read(into))?
            .ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// Writes what there is room for, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.socket
            .try_now("write", Interest::WRITE, |session| session.write(Unsent::of(bytes)))?
            .ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// See [`net::Stream::close`](crate::net::Stream::close). If it is cancelled, both directions stay shut
    /// down, and another call or the drop finishes the close.
    pub async fn close(&self) -> Result<()> {
        self.socket.finish().await
    }

    /// Ends it at once, waiting for nobody. The peer gets [`ConnectionReset`](io::ErrorKind::ConnectionReset), and what is
    /// not yet delivered may be lost. Every waiting call returns.
    pub fn abort(&self) {
        self.socket.abort();
    }

    /// Replaces [`Config::keep_alive`]. With `None` an idle stream is not probed.
    pub fn set_keep_alive(&self, interval: Option<Duration>) -> Result<()> {
        self.socket.set_keep_alive(interval)
    }

    /// Why the stream broke, if it did.
    #[doc(alias = "take_error")]
    pub fn error(&self) -> Option<Error> {
        self.socket.error()
    }

    /// Halves that can be owned separately. Dropping the one that writes shuts that direction down.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (ReadHalf(Self::new(Arc::clone(&self.socket))), WriteHalf(self))
    }

    /// This end's address.
    pub fn local_addr(&self) -> Address {
        self.socket.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Address {
        self.socket.peer_addr()
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, reading, .. } = self.get_mut();
        let read = |session: &mut Session<'_>| {
            // Zeroes no more than it fills. An empty slice would not wait.
            let len = session.available().clamp(1, MOST_COPIED).min(into.remaining());
            Ok(session.read(into.initialize_unfilled_to(len))?.map(|len| into.advance(len)))
        };
        socket.poll(cx, reading, ("read", Interest::READ), read).map_err(Into::into)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, writing, .. } = self.get_mut();
        socket
            .poll(cx, writing, ("write", Interest::WRITE), |session| session.write(Unsent::new(slices)))
            .map_err(Into::into)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, writing, has_shut_down, .. } = self.get_mut();
        // Only once, since it wakes all waiters, and this task would be among them.
        if !std::mem::replace(has_shut_down, true) {
            *writing = Polling::default();
            socket.shutdown(Shutdown::Write)?;
        }
        socket.poll_flushed(cx, writing).map_err(Into::into)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.describe("Stream", f)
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

impl AsyncRead for ReadHalf {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, into)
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

impl AsyncWrite for WriteHalf {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.0.socket.leave(true);
    }
}
