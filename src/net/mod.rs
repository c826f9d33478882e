//! Listeners and connections, as easy as TCP's, on InfiniBand, RoCE and iWARP.
//!
//! ```no_run
//! use ucma::net::{Connection, Listener};
//!
//! let listener = Listener::bind("192.0.2.1:7471")?;
//! std::thread::spawn(move || -> ucma::Result<()> {
//!     let connection = listener.accept()?;
//!     while let Some(message) = connection.next_message()? {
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
//! While any of these exist, the process has one more thread, which takes the connection manager's events,
//! and receives for a connection that the program is not calling. A forked child can make listeners and connections of its own, but not use
//! its parent's.

pub(crate) mod blocking;
pub(crate) mod bound;
pub(crate) mod config;
pub(crate) mod conn;
mod dial;
mod listen;
mod locked_memory;
mod lookup;
mod loopback;
mod messages;
mod mtu;
mod pool;
pub(crate) mod proto;
mod queues;
pub(crate) mod reactor;
mod setup_times;
mod shared_queue;
mod stats;
pub(crate) mod stream;
mod target;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use blocking::{Connection, Incoming, Listener, Operation, RecvHalf, SendHalf};
pub use blocking::{ReadHalf, Stream, StreamListener, WriteHalf};
pub use config::{Config, Protocol};
pub use lookup::Lookup;
pub use messages::Message;
pub use pool::Pool;
pub use setup_times::{SetupStep, SetupTimes};
pub use stats::{ConnectionLimits, ListenerStats, Rejections, Stats};
pub use target::ToAddresses;
