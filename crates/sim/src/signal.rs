//! Descriptors for simulated queues.

use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use ucma::internal::abi::Errno;

/// A real descriptor that is readable while a simulated queue is not empty.
#[derive(Clone, Debug)]
pub struct Signal(pub Arc<EventFd>);

impl Signal {
    pub fn new() -> Result<Self, Errno> {
        let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        fd.map(|fd| Self(Arc::new(fd))).map_err(|errno| errno as Errno)
    }

    // These fail only on a counter that is already as wanted.
    pub fn set(&self) {
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        let _ = self.0.read();
    }
}
