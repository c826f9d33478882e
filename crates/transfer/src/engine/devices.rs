//! Finding this host's ports, and following devices as they come and go.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{EpollEvent, EpollFlags};
use ucma::cm::{self, DevicePort, Interface, PortSpace, Transport};
use ucma::{Error, ErrorKind, Result};

use super::state::{Engine, OPEN, Shared};
use crate::error::exhausted;
use crate::proto::Port;
use crate::registry::Domain;
use crate::signal::spawn;

/// A new session looks for new addresses if the last scan is older.
const FRESH: Duration = Duration::from_secs(1);

/// Opens the devices of the rails, and that of `guest`, an address outside them at which a session begins.
///
/// It fails with the first fault, but uses all that works.
pub fn scan(shared: &Shared, guest: Option<IpAddr>) -> Result<()> {
    let (config, interfaces, prefixes) = (&shared.config, cm::interfaces()?, prefix_lens());
    let (mut ports, mut numbers, mut outcome) = (Vec::new(), Vec::new(), Ok(()));
    for interface in &interfaces {
        let (ip, is_rail) = (interface.address.ip(), config.allows(interface.address.ip()));
        if !is_rail && guest != Some(ip) {
            continue;
        } else if let Err(error) = open(shared, interface, is_rail) {
            log!(warn, "{ip} cannot be used: {error}");
            outcome = outcome.and(Err(error));
        } else if is_rail {
            let number = numbers.iter().position(|&port| port == interface.device).unwrap_or_else(|| {
                numbers.push(interface.device);
                numbers.len() - 1
            });
            let (prefix_len, is_iwarp) =
                (prefixes.get(&ip).map_or(u8::MAX, |&len| len), interface.transport == Transport::Iwarp);
            ports.push(Port { ip, prefix_len, number: number as u8, is_iwarp });
        }
    }
    shared.locked(|engine| (engine.ports, engine.scanned_at) = (ports, Some(Instant::now())));

    let all: Vec<_> = interfaces.iter().map(|interface| interface.address.ip()).collect();
    let cause = match config.rails.iter().find(|ip| !all.contains(ip)) {
        _ if all.is_empty() => {
            "no RDMA device of this host has an IP address; `ucma doctor` says what to do".to_owned()
        }
        Some(ip) => format!("{ip} is not an address of an RDMA device of this host, which has {all:?}"),
        None => return outcome,
    };
    Err(Error::new(ErrorKind::NoDevice, OPEN, cause))
}

pub fn is_stale(engine: &Engine) -> bool {
    engine.scanned_at.is_none_or(|at| at.elapsed() >= FRESH)
}

/// Scans on another thread, because a new device has all memory to register.
pub fn scan_later(shared: &Arc<Shared>, engine: &mut Engine, guest: Option<IpAddr>) {
    let shared = Arc::clone(shared);
    let work = move || {
        let _ = scan(&shared, guest);
        shared.locked(|engine| engine.is_scanning = false);
    };
    engine.is_scanning = engine.is_scanning || spawn("ucma-scan", work).is_ok();
}

fn prefix_lens() -> BTreeMap<IpAddr, u8> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let (address, mask) = entry.address.zip(entry.netmask)?;
        let v4 = address.as_sockaddr_in().zip(mask.as_sockaddr_in());
        let v6 = address.as_sockaddr_in6().zip(mask.as_sockaddr_in6());
        v4.map(|(address, mask)| (address.ip().into(), mask.ip().to_bits().count_ones() as u8))
            .or(v6.map(|(address, mask)| (address.ip().into(), mask.ip().to_bits().count_ones() as u8)))
    });
    entries.collect()
}

fn open(shared: &Shared, interface: &Interface, has_memory: bool) -> Result<()> {
    if shared.locked(|engine| find(engine, interface.device, has_memory)).is_some() {
        return Ok(());
    }
    let sentinel = shared.events.create_id(PortSpace::Tcp)?;
    sentinel.bind(interface.address)?;
    let Some(domain) = shared.registry.open(sentinel, has_memory)? else { return Ok(()) };
    let number = domain.number;
    let watched = shared.locked(|engine| {
        shared.epoll.add(&domain.channel, EpollEvent::new(EpollFlags::EPOLLIN, number.into()))?;
        engine.domains.push(domain);
        Ok(())
    });
    watched.map_err(|errno: nix::Error| exhausted(OPEN, errno)).inspect_err(|_| shared.registry.close(number))
}

pub fn find(engine: &Engine, port: DevicePort, has_memory: bool) -> Option<Arc<Domain>> {
    engine.domains.iter().find(|domain| domain.serves(port, has_memory)).cloned()
}

/// Gives up a device's links and all else that keeps it open.
pub fn remove(shared: &Shared, engine: &mut Engine, number: u32, cause: &Error, now: Instant) {
    for domain in engine.domains.extract_if(.., |domain| domain.number == number) {
        let _ = shared.epoll.delete(&domain.channel);
    }
    for place in engine.shop.places.values().copied().collect::<Vec<_>>() {
        engine.update(place.session, now, |peer, _| {
            if peer.links.get(&place.rail).is_some_and(|link| link.queues.domain.number == number) {
                peer.session.fence(place.rail, cause.clone(), now);
            }
        });
    }
    let registry = Arc::clone(&shared.registry);
    let _ = spawn("ucma-scan", move || registry.close(number));
}
