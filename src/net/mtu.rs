//! Agreeing on the size of packets.
//!
//! A RoCE client takes the path's MTU from its own interface, and the kernel has the server use that too. If the
//! server's is smaller, every long packet is lost. So the server rejects the client, which asks again with less.

use crate::cm::{Identifier, Transport};
use crate::verbs::Device;
use crate::{Error, ErrorKind, Result};

const COMPLAINT: &str = "the port's MTU is ";
/// What a standard Ethernet frame carries. Asking an adapter for its port is slow, and next to none has less.
const USUAL: u32 = 1024;

/// Refuses a request whose packets the server's port cannot carry.
pub fn check(id: &Identifier, device: &Device) -> Result<()> {
    if device.transport() == Transport::Iwarp {
        return Ok(());
    }
    let path = id.path_mtu()?;
    let port = if path > USUAL { device.port(id.device()?.port())?.mtu } else { path };
    if port >= path {
        return Ok(());
    }
    let cause = format!(
        "{COMPLAINT}{port} bytes, and that of the client's path {path}; give both interfaces the same"
    );
    Err(Error::new(ErrorKind::Unsupported, "accept", cause).with_errno(libc::EMSGSIZE))
}

/// The MTU that a rejection asks for.
pub fn wanted_by(rejection: &Error) -> Option<u32> {
    let reason = String::from_utf8_lossy(rejection.private_data());
    let number = reason.strip_prefix("at the server, ")?.strip_prefix(COMPLAINT)?.split(' ').next()?;
    number.parse().ok().filter(|&mtu: &u32| mtu >= 256 && mtu.is_power_of_two())
}
