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

/// How the kernel and libibverbs both name a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceName {
    /// Old kernels and libraries give none.
    pub index: Option<u32>,
    /// It can be zero, or shared between devices.
    pub guid: u64,
}

impl DeviceName {
    /// Whether both name one device, as far as they can tell.
    pub fn matches(self, other: Self) -> bool {
        self.index.zip(other.index).map_or(self.guid == other.guid, |(ours, theirs)| ours == theirs)
    }
}

/// A device's `max_qp_init_rd_atom` and `max_qp_rd_atom`, as far as a handshake can express them.
pub fn read_depths_of_device(initiator: i32, responder: i32) -> super::ReadDepths {
    let depth = |limit: i32| limit.clamp(0, u8::MAX.into()) as u8;
    super::ReadDepths::new(depth(initiator), depth(responder))
}
