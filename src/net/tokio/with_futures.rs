//! Listeners and connections as the streams and sinks of `futures`.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, FusedStream};
use futures_util::{FutureExt, Sink, StreamExt};

use super::connection::Connection;
use super::listener::Listener;
use super::stream::Stream;
use super::stream_listener::StreamListener;
use crate::net::config::Protocol;
use crate::net::messages::Message;
use crate::{Error, ErrorKind, Result};

impl Listener {
    /// Its connections, as a `futures` stream.
    pub fn into_incoming(self) -> Clients<Connection> {
        Clients::new(self, |listener| listener.accept().boxed())
    }
}

impl StreamListener {
    /// Its byte streams, as a `futures` stream. With the feature `tonic`, `serve_with_incoming` takes this.
    pub fn into_incoming(self) -> Clients<Stream> {
        Clients::new(self, |listener| listener.accept().boxed())
    }
}

/// What a listener accepts. It ends after its first error, which says why the listener is finished.
///
/// Dropping it frees the port.
#[must_use = "streams do nothing unless polled"]
pub struct Clients<T>(stream::Fuse<BoxStream<'static, Result<T>>>);

impl<T: 'static> Clients<T> {
    fn new<L: Send + 'static>(listener: L, accept: fn(&L) -> BoxFuture<'_, Result<T>>) -> Self {
        let next = move |listener: Option<L>| async move {
            let listener = listener?;
            let outcome = accept(&listener).await;
            let is_last = outcome.is_err();
            Some((outcome, (!is_last).then_some(listener)))
        };
        Self(stream::unfold(Some(listener), next).boxed().fuse())
    }
}

impl<T> stream::Stream for Clients<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<T> FusedStream for Clients<T> {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}

impl<T> fmt::Debug for Clients<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clients").finish_non_exhaustive()
    }
}

impl Connection {
    /// A `futures` stream of the peer's messages, and a sink that sends each `B` as one.
    ///
    /// ```no_run
    /// use futures_util::StreamExt;
    ///
    /// async fn echo(connection: ucma::net::tokio::Connection) -> ucma::Result<()> {
    ///     let (sink, stream) = connection.into_messages().split();
    ///     stream.forward(sink).await
    /// }
    /// ```
    pub fn into_messages<B: AsRef<[u8]> + Send + 'static>(self) -> Messages<B> {
        let connection = Arc::new(self);
        let next = |connection: Option<Arc<Self>>| async move {
            let connection = connection?;
            let outcome = connection.next_message().await.transpose()?;
            let carries_on = outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::TimedOut);
            Some((outcome, carries_on.then_some(connection)))
        };
        let received = stream::unfold(Some(Arc::clone(&connection)), next).boxed().fuse();
        Messages { connection, received, sending: None, is_closing: false, item: PhantomData }
    }
}

/// A [`Connection`] as a stream and a sink.
///
/// The stream ends after the peer's last message, or after the error that broke the connection. Flushing the
/// sink waits until the messages are queued, as [`Connection::send`] does. Closing it waits for their delivery
/// and ends this direction, or on a [plain](Protocol::Plain) connection both.
#[must_use = "streams and sinks do nothing unless polled"]
pub struct Messages<B> {
    connection: Arc<Connection>,
    received: stream::Fuse<BoxStream<'static, Result<Message>>>,
    sending: Option<BoxFuture<'static, Result<()>>>,
    is_closing: bool,
    item: PhantomData<fn(B)>,
}

impl<B> Messages<B> {
    /// The connection, for its addresses and for reads and writes.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    fn poll_sending(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let outcome = ready!(sending.poll_unpin(cx));
        self.sending = None;
        Poll::Ready(outcome)
    }
}

impl<B> stream::Stream for Messages<B> {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        self.received.poll_next_unpin(cx)
    }
}

impl<B> FusedStream for Messages<B> {
    fn is_terminated(&self) -> bool {
        self.received.is_terminated()
    }
}

impl<B: AsRef<[u8]> + Send + 'static> Sink<B> for Messages<B> {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sending(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: B) -> Result<()> {
        if self.sending.is_some() {
            return Err(Error::new(
                ErrorKind::InvalidState,
                "send",
                "the sink is not ready; call poll_ready first",
            ));
        }
        let connection = Arc::clone(&self.connection);
        self.sending = Some(Box::pin(async move { connection.send(message.as_ref()).await }));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_sending(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_sending(cx))?;
        if !self.is_closing {
            self.is_closing = true;
            self.sending = Some(Box::pin(finish(Arc::clone(&self.connection))));
        }
        self.poll_sending(cx)
    }
}

async fn finish(connection: Arc<Connection>) -> Result<()> {
    if connection.protocol() == Protocol::Plain {
        return connection.close().await;
    }
    connection.flush().await?;
    connection.shutdown()
}

impl<B> fmt::Debug for Messages<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Messages").field(&self.connection).finish()
    }
}
