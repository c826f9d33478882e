//! What ids and events cost in memory, and in large numbers. The peer is `c/ids.c`.

use std::net::{IpAddr, SocketAddr};

use testkit::CountingAllocator;
use ucma::Address;
use ucma::cm::{EventChannel, EventKind, Identifier, PortSpace};

use crate::pair::Host;
use crate::{Figures, Result, TIMEOUT};

/// The kernel has too few ephemeral ports, so ids bind to these.
const PORTS: std::ops::RangeInclusive<u16> = 2000..=u16::MAX;

pub fn memory(local: Address, count: usize) -> Result<Figures> {
    let (host, mut figures) = (Host::new(local)?, Figures::default());
    let before = heap_bytes();
    let ids = create(&host.channel, count)?;
    figures.add("idle_id", (heap_bytes() - before) as f64 / count as f64);

    ids.iter().try_for_each(|id| id.resolve_addr(Some(local), host.server, TIMEOUT))?;
    let fetch = || (0..count).try_for_each(|_| host.expect(EventKind::AddressResolved).map(drop));
    let (outcome, allocations) = CountingAllocator::measure(fetch);
    figures.add("event", allocations.count as f64 / count as f64);
    outcome.map(|()| figures)
}

pub fn idle(count: usize) -> Result<Figures> {
    let channel = EventChannel::open()?;
    Figures::of_once(count, || create(&channel, count).map(drop))
}

pub fn unfetched(ip: IpAddr, count: usize) -> Result<Figures> {
    let (channel, other) = (EventChannel::open()?, EventChannel::open()?);
    let resolve = |channel: &EventChannel, port| {
        let source = SocketAddr::new(ip, port).into();
        channel.id_builder(PortSpace::Tcp).resolve_addr(Some(source), SocketAddr::new(ip, 0), TIMEOUT)
    };
    Figures::of_once(count, || {
        let ids = PORTS.take(count).map(|port| resolve(&channel, port)).collect::<ucma::Result<Vec<_>>>()?;
        // Addresses resolve in order, so after this one's event all the others are queued.
        let _last = resolve(&other, 0)?;
        other.next()?.require(EventKind::AddressResolved)?;
        Ok(channel.destroy_all(ids))
    })
}

fn create(channel: &EventChannel, count: usize) -> Result<Vec<Identifier>> {
    let mut ids = Vec::with_capacity(count);
    for _ in 0..count {
        ids.push(channel.create_id(PortSpace::Tcp)?);
    }
    Ok(ids)
}

/// By the C library's account, as for the peer, so that the allocator's own overhead counts.
fn heap_bytes() -> usize {
    // SAFETY: the call takes no arguments and only reads the allocator's state.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}
