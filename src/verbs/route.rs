//! From an address to its device.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::Device;
use crate::cm::{EventChannel, PortSpace};
use crate::{Address, Error, ErrorKind, Result};

const FIND: &str = "find the device";

impl Device {
    /// Opens the device that has this address of the host, which a listener there would use. The port is ignored.
    ///
    /// ```no_run
    /// use ucma::verbs::{Device, ProtectionDomain};
    ///
    /// let device = Device::open_by_local_addr("192.0.2.1:7471".parse::<ucma::Address>()?)?;
    /// let pd = ProtectionDomain::new(&device)?;
    /// # Ok::<(), ucma::Error>(())
    /// ```
    pub fn open_by_local_addr(address: impl Into<Address>) -> Result<Self> {
        let mut address = address.into();
        if let Some(mut ip) = address.as_socket_addr() {
            if ip.ip().is_unspecified() || ip.ip().is_loopback() {
                let cause =
                    "a wildcard or loopback address belongs to no one device; give that of an interface";
                return Err(Error::new(ErrorKind::InvalidInput, FIND, cause).with_local(address));
            }
            ip.set_port(0);
            address = ip.into();
        }
        let id = EventChannel::open()?.create_id(PortSpace::Tcp)?;
        id.bind(address).map_err(|error| error.during(FIND))?;
        Self::open(id.device()?)
    }

    /// Opens the device that the route to `peer` leaves by, which a connection there would use. Nothing is sent.
    pub fn open_by_peer_addr(peer: SocketAddr) -> Result<Self> {
        let source = source_towards(peer).map_err(|error| Error::io(FIND, error));
        source.and_then(Self::open_by_local_addr).map_err(|error| error.with_peer(Address::from(peer)))
    }
}

fn source_towards(peer: SocketAddr) -> io::Result<SocketAddr> {
    if_simulated!(host => {
        let ip = host.source_towards(peer.ip()).ok_or(io::Error::from_raw_os_error(libc::ENETUNREACH))?;
        Ok(SocketAddr::new(ip, 0))
    });
    let any = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a datagram socket only looks up the route.
    let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
    socket.connect(peer)?;
    socket.local_addr()
}
