//! The same types for tokio, under the feature `tokio`. Their blocking twins in [`net`](super) have the details.
//!
//! Every future is `Send` and cancel-safe, and says what a cancel leaves behind. Nothing blocks the runtime:
//! making and destroying queue pairs, name lookups and iWARP's connect run on this crate's own threads. The
//! runtime needs its I/O driver, but no timer.
//!
//! There are two exceptions. A connection that gets busy registers some memory on the caller's thread, and a drop may
//! deregister it there. And `abort` destroys the queue pair before it returns, since the memory must be free by then.
//!
//! A `send` or `start` that waits has a place in line. Keep polling it or drop it, or it may hold later ones back.
//!
//! ```no_run
//! use ucma::net::tokio::Listener;
//!
//! async fn serve() -> ucma::Result<()> {
//!     let listener = Listener::bind("0.0.0.0:7471").await?;
//!     loop {
//!         let connection = listener.accept().await?;
//!         tokio::spawn(async move {
//!             while let Some(message) = connection.next_message().await? {
//!                 connection.send(&message).await?;
//!             }
//!             connection.close().await
//!         });
//!     }
//! }
//! ```

mod connection;
mod listener;
mod stream;
mod stream_listener;
#[cfg(feature = "axum")]
mod with_axum;
#[cfg(feature = "futures")]
mod with_futures;
#[cfg(feature = "tonic")]
mod with_tonic;

pub use connection::{Connection, Operation, RecvHalf, SendHalf};
pub use listener::{Incoming, Listener};
pub use stream::{ReadHalf, Stream, WriteHalf};
pub use stream_listener::StreamListener;
#[cfg(feature = "futures")]
pub use with_futures::{Clients, Messages};
#[cfg(feature = "tonic")]
pub use with_tonic::Connector;
