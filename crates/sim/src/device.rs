//! One device of a host, and what can befall it.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use crate::threads::Core;

/// An RDMA device with one port. A host's are named `sim0`, `sim1` and so on, on the interfaces `eth0`, `eth1`.
#[derive(Clone)]
pub struct Device {
    pub(crate) core: Arc<Core>,
    pub(crate) index: usize,
}

impl Device {
    /// Its IPv4 address.
    pub fn ip(&self) -> IpAddr {
        self.core.with_world(|world| world.kernel.devices[self.index].ip.into())
    }

    /// Takes its port down, which cuts all its links and takes away its route. Only its own host is told.
    pub fn port_down(&self) {
        self.core.with_world(|world| world.set_port(self.index, false));
    }

    /// Brings its port up again. A link that was cut by itself stays cut.
    pub fn port_up(&self) {
        self.core.with_world(|world| world.set_port(self.index, true));
    }

    /// Takes it away for good, from under the processes that use it. No peer is told.
    pub fn remove(&self) {
        self.core.with_world(|world| world.remove_device(self.index));
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.ip()).finish()
    }
}
