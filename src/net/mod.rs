//! Listeners and connections, as easy as TCP's, on InfiniBand, RoCE and iWARP.
//!
//! ```no_run
//! use ucma::net::{Connection, Listener};
//!
//! let listener = Listener::bind("192.0.2.1:7471")?;
//! std::thread::spawn(move || -> ucma::Result<()> {
//!     let connection = listener.accept()?;
//!     while let Ok(message) = connection.recv() {
//!         connection.send(&message)?;
//!     }
//!     Ok(())
//! });
//!
//! let connection = Connection::connect("192.0.2.1:7471")?;
//! connection.send(b"hello")?;
//! assert_eq!(&*connection.recv()?, b"hello");
//! # Ok::<(), ucma::Error>(())
//! ```
//!
//! While any of these exist, the process has one more thread, which takes the connection manager's events.
//! Data never passes through it. A forked child can make listeners and connections of its own, but not use
//! its parent's.

mod blocking;
mod bound;
mod config;
mod dial;
mod link;
mod listen;
mod message;
mod messages;
mod operations;
mod pool;
mod probe;
mod queues;
pub(crate) mod rsocket;
mod runtime;
mod setup_times;
pub(crate) mod stream;
mod target;
#[cfg(feature = "tokio")]
pub mod tokio;
mod transfer;

pub use blocking::{Connection, Incoming, Listener, Operation, RecvHalf, SendHalf};
pub use blocking::{ReadHalf, Stream, StreamListener, WriteHalf};
pub use config::Config;
pub use message::Message;
pub use pool::Pool;
pub use setup_times::{SetupStep, SetupTimes};
pub use target::ToAddresses;
