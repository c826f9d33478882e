//! Finding the cause behind an errno or the status of an event. It runs only after a failure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::device::{interface_with, interfaces};
use crate::{Address, Error, ErrorKind};

/// Why a peer turns a client away, in the numbers of the InfiniBand connection protocol.
pub(super) mod reason {
    pub const TIMEOUT: i32 = 4;
    pub const INVALID_SERVICE_ID: i32 = 8;
    pub const STALE_CONNECTION: i32 = 10;
    pub const INVALID_MTU: i32 = 26;
    pub const CONSUMER_DEFINED: i32 = 28;
    pub const VENDOR_OPTION_NOT_SUPPORTED: i32 = 35;

    // A datagram service lookup has numbers of its own.
    pub const SERVICE_UNSUPPORTED: i32 = 1;
    pub const SERVICE_REJECTED: i32 = 2;
}

pub(super) const CLIENT_LEFT: &str = "this request is gone: the client left before the handshake ended";

pub(super) fn cannot_bind(error: Error, address: Address) -> Error {
    let in_use = |error: Error| error.because(ErrorKind::AddrInUse, "address in use");
    let Some(local) = address.as_socket_addr() else {
        return match error.raw_os_error() {
            Some(libc::EADDRINUSE | libc::EADDRNOTAVAIL) => in_use(error),
            _ => error,
        };
    };
    let ip = local.ip();
    match error.raw_os_error() {
        Some(libc::EADDRINUSE) => in_use(error),
        // The kernel says this too when either of two clashing addresses is a wildcard.
        Some(libc::EADDRNOTAVAIL)
            if ip.is_unspecified() || ip.is_loopback() || interface_with(ip).is_some() =>
        {
            in_use(error)
        }
        Some(libc::EADDRNOTAVAIL) => {
            error.because_of_host(ErrorKind::AddrNotAvailable, local, not_of_this_host)
        }
        Some(libc::ENODEV) => error.because_of_host(ErrorKind::NoDevice, local, no_device_at),
        _ => error,
    }
}

fn not_of_this_host(local: SocketAddr) -> String {
    format!("{} is not an address of this host; {}", local.ip(), advice(local.ip()))
}

fn no_device_at(local: SocketAddr) -> String {
    let ip = local.ip();
    match interface_with(ip) {
        Some(name) => format!("interface {name} has no RDMA device; {}", advice(ip)),
        None => format!("no RDMA device has the address {ip}; {}", advice(ip)),
    }
}

pub(super) fn cannot_listen(error: Error) -> Error {
    let cause = "address in use: another id is bound to it or, on iWARP, a TCP socket";
    error.because(ErrorKind::AddrInUse, cause)
}

/// Explains an EINVAL for an id that was in the right state. That is what the kernel says from the start of
/// a device's removal until it has closed the device's ids, and only then ENXIO.
pub(super) fn refused_though_ready(error: Error, other_cause: &str) -> Error {
    error.because(ErrorKind::NoDevice, format!("the device is being removed, or {other_cause}"))
}

/// Explains an EINVAL if `address` is link-local and names no interface.
pub(super) fn lacks_zone(error: Error, address: Address) -> Error {
    match address.as_socket_addr() {
        Some(SocketAddr::V6(v6)) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => error.because(
            ErrorKind::InvalidInput,
            format!("a link-local address needs a zone, as in [{}%eth0]:{}", v6.ip(), v6.port()),
        ),
        _ => error,
    }
}

pub(super) fn kernel_too_old(error: Error) -> Error {
    error.because(ErrorKind::Unsupported, "unsupported by this kernel; it needs Linux 6.18 or later")
}

pub(super) fn not_infiniband(error: Error) -> Error {
    let cause = "PortSpace::IpOverIb needs an InfiniBand interface; on Ethernet, use PortSpace::Udp";
    error.because(ErrorKind::Unsupported, cause)
}

pub(super) fn no_device_towards(error: Error, peer: Option<Address>) -> Error {
    let Some(peer) = peer.and_then(|peer| peer.as_socket_addr()) else {
        let cause = "no InfiniBand port leads there; on RoCE and iWARP, use an IP address";
        return error.because(ErrorKind::NoDevice, cause);
    };
    error.because_of_host(ErrorKind::NoDevice, peer, no_device_on_route)
}

fn no_device_on_route(peer: SocketAddr) -> String {
    let ip = peer.ip();
    let advice = advice(ip);
    match outgoing_interface(peer) {
        _ if ip.is_loopback() || ip.is_unspecified() => {
            format!("{ip} is on interface lo, which has no RDMA device; {advice}")
        }
        Some(name) => format!("the route goes through interface {name}, which has no RDMA device; {advice}"),
        None => format!("no RDMA device leads there; {advice}"),
    }
}

/// Connecting a UDP socket looks up the route and sends nothing.
fn outgoing_interface(mut peer: SocketAddr) -> Option<String> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    peer.set_port(peer.port().max(1));
    socket.connect(peer).ok()?;
    interface_with(socket.local_addr().ok()?.ip())
}

/// The addresses that would work, those most like `tried` first.
fn advice(tried: IpAddr) -> String {
    let mut usable = interfaces().unwrap_or_default();
    usable.sort_by_key(|interface| {
        let is_link_local = matches!(interface.address, SocketAddr::V6(v6) if v6.scope_id() != 0);
        (is_link_local, interface.address.is_ipv4() != tried.is_ipv4())
    });
    let examples: Vec<_> = usable
        .iter()
        .take(2)
        .map(|interface| format!("{} ({})", interface.address.ip(), interface.name))
        .collect();
    if examples.is_empty() {
        return "no interface here has both an address and an RDMA device: see `rdma link`, or add a software \
                device with `rdma link add rxe0 type rxe netdev INTERFACE`"
            .to_owned();
    }
    format!("use an address on the network of {} instead", examples.join(" or "))
}
