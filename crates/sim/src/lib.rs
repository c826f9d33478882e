//! Tests programs built on [`ucma`] with plain `cargo test`: no device, no root and no libibverbs.
//!
//! [`run`] makes a fabric. On its hosts, ordinary code runs as simulated processes, over the library's real
//! `cm`, `verbs` and `net`. Their threads take turns in an order that a seed decides, and their clock jumps
//! ahead whenever all of them wait. Threads outside a run keep the real machine.
//!
//! ```
//! use ucma::net::{Connection, Listener};
//!
//! ucma_sim::run(|fabric| {
//!     let (here, there) = (fabric.host("test"), fabric.host("server"));
//!     let server = there.spawn(|| Listener::bind("0.0.0.0:7471")?.accept()?.recv().map(drop));
//!     let _connection = Connection::connect("server:7471").unwrap();
//!     std::thread::sleep(std::time::Duration::from_secs(30));
//!     fabric.cut(&here, &there);
//!     assert_eq!(server.join().unwrap_err().kind(), ucma::ErrorKind::ConnectionReset);
//! });
//! ```
//!
//! The manual's page `testing.md`, which is this crate's readme, says what is not modelled.

mod adapter;
mod device;
mod fabric;
mod host;
mod leftovers;
mod link;
mod machine;
mod network;
mod nic;
mod provider;
mod signal;
mod simulation;
mod symbols;
mod table;
mod threads;
mod tokio_counters;
mod world;

pub use adapter::Adapter;
pub use device::Device;
pub use fabric::Fabric;
pub use host::{Host, Process};
pub use link::Link;
pub use simulation::{Simulation, run};
