//! Descriptors for simulated queues.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use ucma::internal::abi::Errno;

use crate::leftovers;

/// A real descriptor that is readable while a simulated queue is not empty.
#[derive(Clone, Debug)]
pub struct Signal(pub Arc<EventFd>);

impl Signal {
    pub fn new() -> Result<Self, Errno> {
        let fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|errno| errno as Errno)?;
        leftovers::mark(fd.as_raw_fd());
        Ok(Self(Arc::new(fd)))
    }

    // These fail only on a counter that is already as wanted.
    pub fn set(&self) {
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        let _ = self.0.read();
    }
}
