//! How the connection manager names a device.

/// The RDMA device and port that an id is bound to.
///
/// Match a device by [`index`](Self::index): GUIDs can be zero, or shared between devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DevicePort {
    /// Not an `Option`, which would add eight bytes to every id.
    pub(crate) index: u32,
    pub(crate) has_index: bool,
    pub(crate) guid: u64,
    pub(crate) port: u8,
}

impl DevicePort {
    /// The kernel's index of the device, as `rdma dev` prints it. Linux reports it since 5.8.
    #[doc(alias = "ibdev_index")]
    pub fn index(&self) -> Option<u32> {
        self.has_index.then_some(self.index)
    }

    /// The device's node GUID, as a number: its first byte is the most significant.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// The port of the device, counted from 1.
    pub fn port(&self) -> u8 {
        self.port
    }
}

/// The protocol family of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand, or RoCE, which is the same transport over Ethernet.
    InfiniBand,
    /// RDMA over TCP.
    Iwarp,
}
