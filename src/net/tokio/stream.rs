//! Byte streams, for tasks.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{ReadHalf, WriteHalf};
use crate::net::rsocket::Readiness;
use crate::net::runtime::Runtime;
use crate::net::stream::{Polling, Session, Socket};
use crate::net::{Config, ToAddresses};
use crate::{Address, Error, Result};

/// The async twin of [`net::Stream`](crate::net::Stream). It behaves as tokio's `TcpStream` does, and like
/// that has no timeouts of its own for reading and writing.
///
/// Dropping it flushes and disconnects in the background. Before the process exits, [`close`](Self::close) it
/// or await `shutdown`, which ends writing and waits until the peer's device has every byte.
pub struct Stream {
    pub(super) socket: Arc<Socket>,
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
        Ok(self.socket.wait("peek", None, |session| session.peek(into)).await?)
    }

    /// Waits until [`try_read`](Self::try_read) has an outcome.
    pub async fn readable(&self) -> io::Result<()> {
        self.until(|now| now.readable).await
    }

    /// Waits until [`try_write`](Self::try_write) has an outcome.
    pub async fn writable(&self) -> io::Result<()> {
        self.until(|now| now.writable).await
    }

    async fn until(&self, is_wanted: impl Fn(Readiness) -> bool) -> io::Result<()> {
        let check = |session: &mut Session<'_>| Ok(is_wanted(session.machine().readiness()).then_some(()));
        Ok(self.socket.wait("poll", None, check).await?)
    }

    /// Reads what has arrived, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        self.socket.attempt("read", |session| session.read(into))?.ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// Writes what there is room for, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.attempt("write", |session| session.write(bytes))?.ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// See [`net::Stream::close`](crate::net::Stream::close). If it is cancelled, both directions stay shut
    /// down, and another call or the drop finishes the close.
    pub async fn close(&self) -> Result<()> {
        self.socket.finish().await
    }

    /// Replaces [`Config::keep_alive`]. `None` stops the probes.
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
            let len = session.machine().available().max(1).min(into.remaining());
            Ok(session.read(into.initialize_unfilled_to(len))?.map(|len| into.advance(len)))
        };
        socket.poll(cx, reading, "read", read).map_err(Into::into)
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
        socket.poll(cx, writing, "write", |session| session.write_vectored(slices)).map_err(Into::into)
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
            socket.shutdown(Shutdown::Write)?;
        }
        let flushed =
            |session: &mut Session<'_>| session.outcome().map(|()| session.is_flushed().then_some(()));
        socket.poll(cx, writing, "shut down the stream", flushed).map_err(Into::into)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.describe("Stream", f)
    }
}
