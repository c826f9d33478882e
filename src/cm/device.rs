//! How the connection manager names a device, and which of this host's addresses lead to one.

use std::net::{IpAddr, SocketAddr};

use zerocopy::FromZeros;

use super::queue_pair::{QpState, ReadDepths, mask};
use crate::ucma_abi::{
    Backend, Bind, CreateId, DestroyId, Exchange, InitQpAttr, Kernel, Mode, PORT_SPACE_TCP, QueryRoute,
    RouteReply, encode_sockaddr,
};
use crate::{Error, Result};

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
    /// The device in the reply to a [`route_query`], if the id has one.
    pub(super) fn of_route(route: &RouteReply) -> Option<Self> {
        // A GUID can be 0, so it is the port that tells whether there is a device.
        (route.port_num != 0).then(|| Self {
            index: route.ibdev_index,
            has_index: route.ibdev_index != NO_INDEX,
            guid: route.node_guid.get(),
            port: route.port_num,
        })
    }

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

impl Transport {
    /// Only InfiniBand has partitions.
    pub(super) fn with_partition(has_partition: bool) -> Self {
        if has_partition { Self::InfiniBand } else { Self::Iwarp }
    }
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
pub fn read_depths_of_device(initiator: i32, responder: i32) -> ReadDepths {
    let depth = |limit: i32| limit.clamp(0, u8::MAX.into()) as u8;
    ReadDepths::new(depth(initiator), depth(responder))
}

/// Index 0 is valid, and kernels before 5.8 leave the field as they find it.
const NO_INDEX: u32 = u32::MAX;

#[inline]
pub(super) fn route_query(id: u32) -> Exchange<QueryRoute> {
    let mut exchange = Exchange::new(QueryRoute { response: 0, id, option: 0 });
    exchange.reply.ibdev_index = NO_INDEX;
    exchange
}

/// A local IP address that an RDMA device serves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The name of the network interface.
    pub name: String,
    /// The address, with port 0, and with its zone if it is link-local.
    pub address: SocketAddr,
    /// The device and port that an id bound to it gets.
    pub device: DevicePort,
    /// The device's protocol family.
    pub transport: Transport,
}

/// The local addresses that connections can use.
///
/// It asks the kernel by binding an id to each address, so bonds, VLANs and namespaces count exactly
/// as they will for a real id.
#[doc(alias = "rdma_get_devices")]
pub fn interfaces() -> Result<Vec<Interface>> {
    let failed = |errno| Error::os("list the RDMA interfaces", errno);
    let kernel = Backend::open(Mode::Blocking)?;
    let mut found = Vec::new();
    for (name, address) in local_addresses()? {
        let mut create = Exchange::new(CreateId { ps: PORT_SPACE_TCP, ..FromZeros::new_zeroed() });
        kernel.execute(&mut create.call()).map_err(failed)?;
        let id = create.reply;
        if let Some((device, transport)) = device_behind(&*kernel, id, address) {
            found.push(Interface { name, address, device, transport });
        }
        let mut destroy = Exchange::new(DestroyId { response: 0, id, reserved: 0 });
        kernel.execute(&mut destroy.call()).map_err(failed)?;
    }
    Ok(found)
}

/// Binds the new id `id` to `address`, and tells which device it got.
fn device_behind(kernel: &dyn Kernel, id: u32, address: SocketAddr) -> Option<(DevicePort, Transport)> {
    let (addr, addr_size) = encode_sockaddr(address.into());
    let mut bind = Exchange::new(Bind { id, addr_size, reserved: 0, addr });
    let mut route = route_query(id);
    let mut init = Exchange::new(InitQpAttr { response: 0, id, qp_state: QpState::Init.as_raw() });
    if kernel.execute_batch(&mut [bind.call(), route.call(), init.call()]) != Ok(3) {
        return None;
    }
    let transport = Transport::with_partition(init.reply.qp_attr_mask & mask::PKEY_INDEX != 0);
    Some((DevicePort::of_route(&route.reply)?, transport))
}

/// Every IP address of this host, with the name of its interface.
pub fn local_addresses() -> Result<impl Iterator<Item = (String, SocketAddr)>> {
    let all =
        nix::ifaddrs::getifaddrs().map_err(|errno| Error::os("list the network interfaces", errno as i32))?;
    let addresses = all.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        Some((
            entry.interface_name,
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))?,
        ))
    });
    Ok(addresses.collect::<Vec<_>>().into_iter())
}

pub(super) fn interface_with(ip: IpAddr) -> Option<String> {
    local_addresses().ok()?.find(|(_, address)| address.ip() == ip).map(|(name, _)| name)
}
