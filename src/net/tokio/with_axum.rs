//! What lets `axum::serve` take a [`StreamListener`].

use std::{future, io};

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};

use super::stream::Stream;
use super::stream_listener::StreamListener;

use crate::Address;

/// axum has no way to hear of an error. After one, such as its device's removal, no more clients come. The feature
/// `tracing` shows it.
impl Listener for StreamListener {
    type Io = Stream;
    type Addr = Address;

    async fn accept(&mut self) -> (Stream, Address) {
        let accepted = Self::accept(self).await;
        #[cfg(feature = "tracing")]
        let accepted = accepted.inspect_err(|error| tracing::error!(target: "ucma", "{error}"));
        let Ok(stream) = accepted else { return future::pending().await };
        let peer = stream.peer_addr();
        (stream, peer)
    }

    fn local_addr(&self) -> io::Result<Address> {
        Ok(Self::local_addr(self))
    }
}

/// A handler gets its client's address as `ConnectInfo<Address>`.
impl Connected<IncomingStream<'_, StreamListener>> for Address {
    fn connect_info(stream: IncomingStream<'_, StreamListener>) -> Self {
        *stream.remote_addr()
    }
}
