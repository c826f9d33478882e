//! Making the kernel raise an event on a channel.
//!
//! Only a kernel event wakes a thread that is blocked in a fetch, or in its own `poll`, and before Linux 6.18
//! no command writes one. But a throwaway id, the trigger, that resolves an address of this host gets an
//! event at once, without a packet being sent. Whether that event reports a success does not matter.

use std::any::Any;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ucma::cm::{EventChannel, Identifier, PortSpace};
use ucma::internal::local_addresses;

use crate::entry::Result;

/// Raises an event that carries `context`. A fetch discards one without. Dropping the id withdraws it.
pub fn raise(channel: &EventChannel, context: Option<Arc<dyn Any + Send + Sync>>) -> Result<Identifier> {
    let resolve = |address: SocketAddr| {
        // The port space that programs use least, since this takes a port for a moment.
        let mut id = channel.id_builder(PortSpace::IpOverIb);
        if let Some(context) = &context {
            id = id.context(Arc::clone(context));
        }
        id.resolve_addr(None, address, Duration::from_secs(1))
    };
    // For the wildcard and loopback addresses, the kernel takes its first active port, and fails without an
    // event if that is iWARP's or there is none. An interface's own address needs no RDMA device.
    resolve((Ipv4Addr::UNSPECIFIED, 0).into()).or_else(|error| {
        let mut addresses = local_addresses()?.map(|(_, address)| address);
        addresses.find_map(|address| resolve(address).ok()).ok_or(error.into())
    })
}

/// The kernel raises these events in order, so the arrival of a later one vouches for the earlier.
pub fn wait_until_raised() {
    let raise_another = || -> Result<()> {
        let channel = EventChannel::open()?;
        let _trigger = raise(&channel, None)?;
        Ok(channel.next_timeout(Duration::from_secs(10)).map(drop)?)
    };
    if raise_another().is_err() {
        // Out of descriptors, most likely.
        thread::sleep(Duration::from_millis(50));
    }
}

/// Wakes whoever sleeps on a channel that has events queued. The kernel does not when they migrate.
pub fn wake_readers(channel: &EventChannel) {
    let mut readable = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the call gets one whole entry.
    if unsafe { libc::poll(&mut readable, 1, 0) } != 0
        && let Ok(_trigger) = raise(channel, None)
    {
        // It is then withdrawn, or a program that polls would go on to fetch from an empty queue.
        wait_until_raised();
    }
}
