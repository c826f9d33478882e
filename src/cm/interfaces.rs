//! Which of this host's addresses lead to an RDMA device.

use std::net::{IpAddr, SocketAddr};

use super::{DevicePort, EventChannel, PortSpace, Transport};
use crate::ucma_abi::{Bind, encode_sockaddr};
use crate::{Error, Result};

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
    let channel = EventChannel::open()?;
    let mut found = Vec::new();
    for (name, address) in local_addresses()? {
        let id = channel.create_id(PortSpace::Tcp)?;
        // Not `bind`, whose errors would ask for this very list.
        let (addr, addr_size) = encode_sockaddr(address.into());
        if channel.link.execute(Bind { id: id.handle.number, addr_size, reserved: 0, addr }).is_ok()
            && let (Ok(device), Ok(transport)) = (id.device(), id.transport())
        {
            found.push(Interface { name, address, device, transport });
        }
    }
    Ok(found)
}

/// Every IP address of this host, with the name of its interface.
fn local_addresses() -> Result<impl Iterator<Item = (String, SocketAddr)>> {
    let all =
        nix::ifaddrs::getifaddrs().map_err(|errno| Error::os("list the network interfaces", errno as i32))?;
    Ok(all.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from(*v4));
        Some((
            entry.interface_name,
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| SocketAddr::from(*v6)))?,
        ))
    }))
}

pub(super) fn interface_with(ip: IpAddr) -> Option<String> {
    local_addresses().ok()?.find(|(_, address)| address.ip() == ip).map(|(name, _)| name)
}
