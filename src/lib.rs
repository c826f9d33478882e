//! The RDMA connection manager for Rust.

mod address;
pub mod cm;
mod error;
mod process;

pub use address::Address;
pub use error::{Error, ErrorKind, Result};
