//! Raising events ourselves.
//!
//! Only a kernel event wakes a thread that is blocked in a fetch, or in its own `poll`, and before
//! Linux 6.18 no command writes one. But a throwaway id that resolves the wildcard address gets an
//! event at once, without a packet being sent. It needs a device, of any kind.

use std::ffi::c_int;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use ucma::ErrorKind;
use ucma::cm::{EventChannel, Identifier, IdentifierBuilder, Key, PortSpace};

use crate::abi::kind;
use crate::entry::{self, INVALID, Result};
use crate::event::Event;
use crate::id::{Id, State};

/// An event for an id, which travels as the context of a throwaway one, its courier.
pub struct Notice {
    pub id: Weak<Id>,
    kind: u32,
    status: c_int,
    argument: u64,
}

impl Notice {
    /// Puts itself in place of its courier's event. Only the first such event counts.
    pub fn deliver(&self, courier: Key, state: &mut State, event: &mut Event) -> bool {
        (event.public.event, event.public.status, event.public.param.arg) =
            (self.kind, self.status, self.argument);
        let at = state.couriers.iter().position(|known| known.key() == courier);
        at.map(|at| state.couriers.remove(at)).is_some()
    }
}

/// Queues an event for `id` behind those that are queued.
pub fn post(id: &Id, state: &mut State, kind: u32, status: c_int, argument: u64) -> Result<()> {
    let notice = Arc::new(Notice { id: Arc::downgrade(&id.share()?), kind, status, argument });
    let descriptor = state.channel.descriptor()?;
    state.couriers.push(raise(throwaway(&descriptor.kernel).context(notice))?);
    wait_until_raised();
    Ok(())
}

/// Raises an event that the fetch discards. Dropping the id withdraws it.
pub fn alarm(channel: &EventChannel) -> Result<Identifier> {
    raise(throwaway(channel))
}

/// Wakes whoever sleeps on a channel that has events queued. The kernel does not when they migrate.
pub fn wake_readers(channel: &EventChannel) {
    let mut readable = libc::pollfd { fd: channel.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the call gets one whole entry.
    if unsafe { libc::poll(&mut readable, 1, 0) } != 0
        && let Ok(_alarm) = alarm(channel)
    {
        // It is then withdrawn, or a program that polls would go on to fetch from an empty queue.
        wait_until_raised();
    }
}

/// In the port space that programs use least, since it takes a port for a moment.
fn throwaway(channel: &EventChannel) -> IdentifierBuilder<'_> {
    channel.id_builder(PortSpace::IpOverIb)
}

fn raise(id: IdentifierBuilder<'_>) -> Result<Identifier> {
    Ok(id.resolve_addr(None, (Ipv4Addr::UNSPECIFIED, 0), Duration::from_secs(1))?)
}

/// The kernel raises these events in order, so the arrival of a later one vouches for the earlier.
fn wait_until_raised() {
    let witness = || -> Result<()> {
        let channel = EventChannel::open()?;
        let _alarm = alarm(&channel)?;
        Ok(channel.next_timeout(Duration::from_secs(10)).map(drop)?)
    };
    if witness().is_err() {
        // Out of descriptors, most likely.
        thread::sleep(Duration::from_millis(50));
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_write_cm_event(id: Option<&Id>, event: u32, status: c_int, argument: u64) -> c_int {
    entry::status(|_| {
        let id = id.filter(|_| event == kind::USER).ok_or(INVALID)?;
        id.with(|kernel, state| match kernel.write_event(status, argument) {
            Err(error) if error.kind() == ErrorKind::Unsupported => post(id, state, event, status, argument),
            outcome => Ok(outcome?),
        })
    })
}
