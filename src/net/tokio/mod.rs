//! The same types for tokio, under the feature `tokio`. Their blocking twins in [`net`](super) have the details.
//!
//! Every future is `Send` and cancel-safe, and says what a cancel leaves behind. Nothing blocks the runtime:
//! making and destroying queue pairs, name lookups and iWARP's connect run on this crate's own threads. The
//! runtime needs its I/O driver, but no timer.
//!
//! The exception is registered memory. A call that copies registers some on the caller's thread if it finds no
//! spare buffer, and a drop may deregister it there. Both take time in proportion to the size, so move large
//! blocks with `start`, in buffers that you reuse.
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
