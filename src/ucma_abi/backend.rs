//! Which kernel a channel has.

use std::ops::Deref;
use std::sync::Arc;

#[cfg(feature = "_sim")]
use super::discovery;
use super::{Call, Device, Errno, Kernel, Mode};
use crate::Result;

/// Commands reach the real kernel with no indirect call, so that their framing is worked out at compile time.
///
/// The other paths move their calls (`{ call }`) before they borrow them, so only they need them in memory.
#[derive(Clone, Debug)]
pub(crate) enum Backend {
    Device(Arc<Device>),
    StandIn(Arc<dyn Kernel>),
}

impl Backend {
    /// Opens the device of the calling thread's host.
    pub fn open(mode: Mode) -> Result<Self> {
        if_simulated!(host => {
            host.open_kernel().map(Self::StandIn).map_err(|errno| crate::Error::os(discovery::OPERATION, errno))
        });
        Ok(Self::Device(Arc::new(Device::open(mode)?)))
    }

    /// [`Kernel::execute`].
    #[inline(always)]
    pub fn call(&self, mut call: Call<'_>) -> Result<(), Errno> {
        match self {
            Self::Device(device) => device.execute(&mut call),
            Self::StandIn(kernel) => kernel.execute(&mut { call }),
        }
    }

    /// [`Kernel::execute_batch`].
    #[inline(always)]
    pub fn batch<const N: usize>(&self, mut calls: [Call<'_>; N]) -> Result<usize, Errno> {
        match self {
            Self::Device(device) if device.batches() => device.write_batch(&mut calls),
            _ => self.execute_batch(&mut { calls }),
        }
    }
}

impl Deref for Backend {
    type Target = dyn Kernel;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Device(device) => &**device,
            Self::StandIn(kernel) => &**kernel,
        }
    }
}
