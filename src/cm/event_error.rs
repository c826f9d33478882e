//! What the status of a failure event means.

use super::{Event, EventKind, diagnosis};
use crate::{Error, ErrorKind};

// Reject reasons of the InfiniBand connection protocol.
const TIMEOUT: i32 = 4;
const INVALID_SERVICE_ID: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const INVALID_MTU: i32 = 26;
pub(super) const CONSUMER_DEFINED: i32 = 28;
pub(super) const VENDOR_OPTION_NOT_SUPPORTED: i32 = 35;

// Statuses of a datagram service lookup.
const SERVICE_UNSUPPORTED: i32 = 1;
const SERVICE_REJECTED: i32 = 2;

pub(super) const CLIENT_LEFT: &str = "this request is gone: the client left before the handshake ended";

pub(super) fn explain(event: &Event) -> Option<Error> {
    use EventKind::*;
    let status = event.status();
    let operation = match event.kind() {
        AddressError => "resolve the address",
        RouteError => "resolve the route",
        ConnectError | Unreachable | Rejected if event.delivery.is_for_child => "accept",
        ConnectError | Unreachable | Rejected => "connect",
        MulticastError => "join the multicast group",
        ServiceError => "resolve the service",
        DeviceRemoved => return Some(Error::os("use the id", libc::ENXIO).with_peer(event.delivery.address)),
        _ => return None,
    };
    let errno = match (event.kind(), status) {
        (_, ..0) => status.saturating_neg(),
        (MulticastError, 0) => libc::EADDRNOTAVAIL,
        _ => libc::ECONNREFUSED,
    };
    let error = Error::os(operation, errno).with_peer(event.delivery.address);
    let has_data = !event.private_data().is_empty();
    let rejected = |error: Error, cause: &'static str| {
        error.because(ErrorKind::Rejected, cause).with_private_data(event.private_data())
    };
    Some(match (event.kind(), status) {
        (AddressError | RouteError, _) if errno == libc::ENODEV => {
            diagnosis::no_device_towards(error, event.delivery.address)
        }
        (AddressError, _) if errno == libc::ETIMEDOUT => {
            error.because(ErrorKind::Unreachable, "no host answers at that address, or its gateway's")
        }
        (AddressError, _) if errno == libc::EINVAL && event.delivery.is_datagram => {
            diagnosis::not_infiniband(error)
        }
        // The kernel found no GID to send from, and reports no status for that.
        (MulticastError, 0) => {
            error.because(ErrorKind::AddrNotAvailable, "the device no longer has the id's local address")
        }
        (ConnectError, _) if errno == libc::EINVAL || errno == libc::EPROTO => {
            error.because(ErrorKind::Protocol, "the peer's answer is not a valid iWARP handshake")
        }
        (Unreachable, SERVICE_UNSUPPORTED) => error,
        (Unreachable, SERVICE_REJECTED) => rejected(error, "rejected by the peer"),
        (Unreachable, _) if errno == libc::ETIMEDOUT => {
            error.because(ErrorKind::TimedOut, "the peer does not answer")
        }
        (Rejected, _) if event.delivery.is_for_child => {
            error.because(ErrorKind::ConnectionAborted, CLIENT_LEFT).with_private_data(event.private_data())
        }
        (Rejected, INVALID_SERVICE_ID) => error,
        (Rejected, CONSUMER_DEFINED) => rejected(error, "rejected by the peer"),
        (Rejected, VENDOR_OPTION_NOT_SUPPORTED) => rejected(error, "vendor options rejected by the peer"),
        (Rejected, TIMEOUT) => {
            error.because(ErrorKind::ConnectionAborted, "the peer gave up on the handshake")
        }
        (Rejected, STALE_CONNECTION) => error
            .because(ErrorKind::Rejected, "the peer knows this queue pair number from another connection"),
        (Rejected, INVALID_MTU) => error
            .because(ErrorKind::Rejected, "the peer cannot use the path's MTU; give both ends the same one"),
        // iWARP drivers differ in which errno stands for a rejection.
        (Rejected, ..0) if errno == libc::ECONNRESET || has_data => rejected(error, "rejected by the peer"),
        (Rejected, 0..) => {
            error.because(ErrorKind::Rejected, format!("rejected by the peer's kernel, with reason {status}"))
        }
        (_, 0..) => error.because(ErrorKind::Other, format!("{}, with status {status}", event.kind())),
        _ => error,
    })
}
