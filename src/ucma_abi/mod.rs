//! The write() ABI of `/dev/infiniband/rdma_cm`: layouts, framing and the device. No policy.
//!
//! Names follow `<rdma/rdma_user_cm.h>`, which documents the fields.
#![allow(missing_docs)]
#![allow(missing_debug_implementations, reason = "zerocopy derives marker types for the fields")]

mod backend;
mod call;
mod commands;
mod device;
mod discovery;
mod kernel;
mod layouts;
mod sockaddr;

pub(crate) use backend::Backend;
pub(crate) use call::Frame;
pub use call::{Call, Command, Errno, Exchange, Header};
pub use commands::*;
pub use device::{Device, Mode};
pub use kernel::{Kernel, MAX_FETCH};
pub use layouts::*;
pub use sockaddr::{SockaddrIb, SockaddrIn, SockaddrIn6, decode_sockaddr, encode_sockaddr};
pub(crate) use sockaddr::{is_infiniband, write_sockaddr};

/// The only version there has been since 2006. New commands and longer structs do not change it.
pub const ABI_VERSION: u32 = 4;

/// A handle that the kernel never issues.
pub const NO_HANDLE: u32 = u32::MAX;

/// The port space of reliable connections.
pub(crate) const PORT_SPACE_TCP: u16 = 0x0106;
