//! What lets `axum::serve` take a [`StreamListener`].

use std::time::Duration;
use std::{future, io};

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};

use super::stream::Stream;
use super::stream_listener::StreamListener;
use super::with_futures::ends_a_listener;
use crate::Address;

/// An error that passes, such as a lack of descriptors, would otherwise make the loop spin.
const PAUSE: Duration = Duration::from_millis(100);

/// axum has no way to hear of an error. After one that ends the listener, such as its device's removal, no
/// more clients come. The feature `tracing` shows the errors.
impl Listener for StreamListener {
    type Io = Stream;
    type Addr = Address;

    async fn accept(&mut self) -> (Stream, Address) {
        loop {
            match Self::accept(self).await {
                Ok(stream) => {
                    let peer = stream.peer_addr();
                    return (stream, peer);
                }
                Err(error) => {
                    #[cfg(feature = "tracing")]
                    tracing::error!(target: "ucma", "{error}");
                    if ends_a_listener(&error) {
                        return future::pending().await;
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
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
