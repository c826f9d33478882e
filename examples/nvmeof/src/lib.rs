//! NVMe over Fabrics on RDMA, as much of it as Linux's `nvme-rdma` host and `nvmet-rdma` target need.
//!
//! Each NVMe queue is one connection. The host sends a command that names a range of its memory. The target
//! reads or writes that range, and then sends a response. Any host that can connect may use the target.
#![forbid(unsafe_code)]

mod controller;
mod host;
mod queue;
mod target;
mod wire;

pub use host::{Finished, Host};
pub use target::Target;

/// The name of the subsystem that the target serves and the host asks for. It has one namespace, number 1.
pub const SUBSYSTEM: &str = "nqn.2014-08.org.example:ucma";

/// The most bytes that one command moves.
pub const MAX_TRANSFER: usize = 64 << 10;
