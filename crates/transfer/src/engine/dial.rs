//! A client's handshakes. Each has a thread, because on iWARP both a connect and giving one up can block.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ucma::cm::{EventChannel, EventKind, Identifier, PortSpace};
use ucma::net::Lookup;
use ucma::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::devices;
use super::link::{self, Link, Queues};
use super::peer::{Dial, Holder, Peer};
use super::state::{Connecting, Engine, SessionRef, Shared};
use crate::proto::greeting::{BUSY, Greeting, NO_SESSION};
use crate::proto::{Pair, Role, Session};
use crate::signal::{Signal, spawn};

const CONNECT: &str = "connect";

/// The kernel can miss a neighbour's quick answer and then sleep until the timeout, so that is short, and repeated.
const RESOLVE: Duration = Duration::from_millis(250);
const WHILE_BUSY: Duration = Duration::from_millis(100);

/// For each of the two queues of rails to dial.
const DIALS_AT_ONCE: usize = 64;

type Dialled = Arc<Signal<Result<SocketAddr>>>;

pub fn timed_out(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, CONNECT, format!("the peer did not answer within {timeout:?}"))
}

/// Begins a session. It exists once the signal has an address.
pub fn connect(shared: &Arc<Shared>, lookup: Lookup) -> Result<(SessionRef, Dialled)> {
    let (outcome, deadline) = (Signal::new(None), Instant::now() + shared.config.timeouts.session);
    let number = shared.with(|engine| {
        let number = engine.new_number();
        // The driver reports a thread that is stuck in the kernel. One that is not knows more, and gets a head start.
        engine
            .connecting
            .insert(number, Connecting { deadline: deadline + RESOLVE, outcome: Arc::clone(&outcome) });
        number
    })?;
    shared.wake_driver();
    let session = SessionRef { shared: Arc::clone(shared), number };
    let for_thread = session.clone();
    spawn("ucma-dial", move || begin(&for_thread, dial_first(&for_thread.shared, lookup, deadline)))?;
    Ok((session, outcome))
}

fn dial_first(shared: &Shared, lookup: Lookup, deadline: Instant) -> Result<(Link, Greeting)> {
    let mut peers: Vec<_> = lookup.resolve()?.iter().filter_map(ucma::Address::as_socket_addr).collect();
    peers.sort_by_key(|peer| peer.ip().is_loopback() && peer.is_ipv6());
    if shared.locked(|engine| devices::is_stale(engine)) {
        let _ = devices::scan(shared, None);
    }
    let mut failure = Error::new(ErrorKind::InvalidInput, CONNECT, "a session needs an IP address");
    let mut routes: Vec<_> = peers.into_iter().flat_map(|peer| routes_to(shared, peer)).collect();
    // The kernel takes seconds to repeat a lost request. Asking anew is quicker, and gives other addresses a turn.
    let mut patience = shared.config.timeouts.rail;
    while !routes.is_empty() && Instant::now() < deadline {
        let (local, peer) = routes.remove(0);
        let error =
            match handshake(shared, local, peer, Greeting::new(), deadline.min(Instant::now() + patience)) {
                Ok(connected) => return Ok(connected),
                Err(error) => error,
            };
        if error.kind() == ErrorKind::TimedOut {
            patience *= 2;
            let cause = format!("{peer} did not answer within {:?}", shared.config.timeouts.session);
            failure = Error::new(ErrorKind::TimedOut, CONNECT, cause);
        } else if error.private_data().starts_with(BUSY) {
            failure = error;
        } else {
            // An address that RDMA cannot use at all says least about the peer.
            let says_little =
                |kind| matches!(kind, ErrorKind::InvalidInput | ErrorKind::NoDevice | ErrorKind::Unreachable);
            failure = if says_little(failure.kind()) { error } else { failure };
            continue;
        }
        routes.push((local, peer));
        thread::sleep(WHILE_BUSY);
    }
    Err(failure)
}

/// The local addresses to try, where `None` lets the route decide, each with the address to dial.
fn routes_to(shared: &Shared, mut peer: SocketAddr) -> Vec<(Option<SocketAddr>, SocketAddr)> {
    if let (ip, true) = (peer.ip().to_canonical(), peer.is_ipv6())
        && ip.is_ipv4()
    {
        peer.set_ip(ip);
    }
    let ports = shared.locked(|engine| engine.ports.clone()).into_iter().filter(|port| port.suits(peer.ip()));
    // RDMA has no loopback device, so a host reaches itself through any other.
    if peer.ip().is_loopback() || peer.ip().is_unspecified() {
        let own: Vec<_> =
            ports.map(|port| (Some((port.ip, 0).into()), (port.ip, peer.port()).into())).collect();
        return if own.is_empty() { vec![(None, peer)] } else { own };
    }
    let neighbours = ports.filter(|port| !shared.config.rails.is_empty() && port.is_next_to(peer.ip()));
    vec![(neighbours.min_by_key(|port| port.ip == peer.ip()).map(|port| (port.ip, 0).into()), peer)]
}

fn begin(SessionRef { shared, number }: &SessionRef, dialled: Result<(Link, Greeting)>) {
    shared.locked(|engine| {
        let Some(Connecting { outcome, .. }) = engine.connecting.remove(number) else {
            return engine.shop.link_reaper.take(Box::new(dialled));
        };
        let begun = dialled.and_then(|(mut link, greeting)| {
            let ([local, remote], now) = (ends(&link.id)?, Instant::now());
            link.id.migrate(&shared.events)?;
            let first = Pair { local: local.ip(), peer: remote.ip() };
            let session =
                Session::new(Role::Client, first, engine.ports.clone(), shared.config.timeouts, now);
            engine
                .peers
                .insert(*number, Peer::new(*number, session, greeting, [local, remote], Holder::Caller));
            engine
                .update(*number, now, |peer, shop| peer.add_link(0, link, greeting.domain.get(), shop, now));
            Ok(remote)
        });
        outcome.set(begun, &mut engine.shop.to_wake);
    });
}

/// This end's address and the peer's.
pub fn ends(id: &Identifier) -> Result<[SocketAddr; 2]> {
    let both = id.local_addr()?.as_socket_addr().zip(id.peer_addr()?.as_socket_addr());
    both.map(Into::into)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, CONNECT, "a session needs IP addresses"))
}

/// The dials that may start now, each with the index of its queue.
pub fn take_due(engine: &mut Engine) -> Vec<(usize, Dial)> {
    let mut due = Vec::new();
    for (index, queue) in engine.shop.dials.iter_mut().enumerate() {
        while queue.running < DIALS_AT_ONCE
            && let Some(dial) = queue.waiting.pop_front()
        {
            if engine.peers.get(&dial.place.session).is_some_and(|peer| peer.session.end().is_none()) {
                queue.running += 1;
                due.push((index, dial));
            }
        }
    }
    due
}

/// Dials a rail of a session, on another thread.
pub fn join(shared: &Arc<Shared>, queue: usize, Dial { place, local, peer, greeting }: Dial) {
    let report = move |shared: &Shared, dialled: Result<(Link, Greeting)>| {
        shared.locked(|engine| {
            engine.shop.dials[queue].running -= 1;
            // Under the lock, so that the driver meets no event of an id that it does not know.
            let dialled = dialled
                .and_then(|(mut link, answer)| link.id.migrate(&shared.events).map(|()| (link, answer)));
            let now = Instant::now();
            engine.update(place.session, now, |peer, shop| match dialled {
                Ok((link, answer)) => peer.add_link(place.rail, link, answer.domain.get(), shop, now),
                Err(cause) => {
                    let is_gone = cause.kind() == ErrorKind::ConnectionRefused
                        || cause.private_data().starts_with(NO_SESSION);
                    peer.session.dial_failed(place.rail, cause, is_gone);
                }
            });
        });
    };
    let (own, deadline) = (Arc::clone(shared), Instant::now() + shared.config.timeouts.rail * 3 / 2);
    if let Err(cause) =
        spawn("ucma-dial", move || report(&own, handshake(&own, Some(local), peer, greeting, deadline)))
    {
        report(shared, Err(cause));
    }
}

fn handshake(
    shared: &Shared,
    local: Option<SocketAddr>,
    peer: SocketAddr,
    mut greeting: Greeting,
    mut deadline: Instant,
) -> Result<(Link, Greeting)> {
    let (config, channel) = (&shared.config, EventChannel::open()?);
    let patience = deadline.saturating_duration_since(Instant::now());
    let expect = |kind, deadline: Instant| match channel
        .next_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(timed_out(patience)),
        event => event?.require(kind),
    };
    let id = channel.id_builder(PortSpace::Tcp).resolve_addr(local.map(Into::into), peer, RESOLVE)?;
    let mut next_try = Instant::now();
    while let Err(error) = expect(EventKind::AddressResolved, deadline) {
        next_try += RESOLVE;
        if error.raw_os_error() != Some(libc::ETIMEDOUT) || next_try >= deadline {
            return Err(error);
        }
        thread::sleep(next_try.saturating_duration_since(Instant::now()));
        id.resolve_addr(None, peer, RESOLVE)?;
    }
    config.type_of_service.map_or(Ok(()), |value| id.set_type_of_service(value))?;
    // In powers of two of 4.096 µs, so that the device's seven tries take about as long as the rail's timeout.
    id.set_ack_timeout((config.timeouts.rail.as_micros() / 28).ilog2().min(31) as u8)?;
    id.resolve_route(patience.max(RESOLVE))?;
    expect(EventKind::RouteResolved, deadline)?;

    let (port, ip, paused_at) = (id.device()?, ends(&id)?[0].ip(), Instant::now());
    let find = || shared.locked(|engine| devices::find(engine, port, config.allows(ip)));
    let domain = find().map_or_else(
        || {
            let not_open =
                Error::new(ErrorKind::NoDevice, CONNECT, format!("the device of {ip} is not open yet"));
            let fault = devices::scan(shared, Some(ip)).err();
            find().ok_or(fault.unwrap_or(not_open))
        },
        Ok,
    )?;
    let link = Link { queues: Queues::new(domain, &id)?, id };
    deadline += paused_at.elapsed();
    greeting.domain = link.queues.domain.name().into();
    link.id.connect(&link.queues.qp, &link::params(greeting.as_bytes()))?;
    let response = expect(EventKind::ConnectResponse, deadline.max(Instant::now() + RESOLVE))?;
    let stranger =
        || Error::new(ErrorKind::Protocol, CONNECT, format!("{peer} is no listener of ucma-transfer"));
    let answer = Greeting::parse(response.private_data()).ok_or_else(stranger)?;
    link.id.establish(&link.queues.qp)?;
    Ok((link, answer))
}
