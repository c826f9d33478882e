//! A server's handshakes.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use ucma::cm::{Identifier, Key, PortSpace, Request};
use ucma::{Address, Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::devices;
use super::dial::ends;
use super::link::{self, Link, Queues};
use super::peer::{Holder, Peer};
use super::state::{Engine, Listening, Shared};
use crate::error::exhausted;
use crate::proto::greeting::{BUSY, Greeting, NO_SESSION, STRANGER};
use crate::proto::{Pair, Role, Session};
use crate::signal::Waiters;

/// The sessions that a listener sets up ahead of `accept`.
const BACKLOG: usize = 128;

/// Every transport carries this much in a rejection.
const LONGEST_REJECTION: usize = 148;

/// Listens on the first address that works.
pub fn listen(shared: &Shared, addresses: &[Address]) -> Result<(Key, SocketAddr)> {
    let mut addresses: Vec<_> = addresses.iter().filter_map(Address::as_socket_addr).collect();
    addresses.sort_by_key(|address| address.ip().is_loopback() && address.is_ipv6());
    let mut outcome = Err(Error::new(ErrorKind::InvalidInput, "listen", "a session needs an IP address"));
    for mut address in addresses {
        let is_local = address.ip().is_loopback();
        // Under the lock, so that the driver meets no request of a listener that it does not know.
        outcome = shared.with(|engine| {
            let id = listen_on(
                shared,
                if is_local { (any(address.ip()), address.port()).into() } else { address },
            )?;
            address.set_port(id.local_addr()?.port());
            let (key, backlog, waiters) = (id.key(), VecDeque::new(), Waiters::default());
            engine.listeners.insert(key, Listening { id, is_local, backlog, failure: None, waiters });
            Ok((key, address))
        })?;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

fn any(family: IpAddr) -> IpAddr {
    if family.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn listen_on(shared: &Shared, address: SocketAddr) -> Result<Identifier> {
    let id = shared.events.create_id(PortSpace::Tcp)?;
    shared.config.type_of_service.map_or(Ok(()), |value| id.set_type_of_service(value))?;
    id.bind(address)?;
    id.listen(0)?;
    Ok(id)
}

/// Why a request is rejected, in words for its client.
struct Objection(Vec<u8>);

impl From<Error> for Objection {
    fn from(error: Error) -> Self {
        log!(warn, "a client is rejected: {error}");
        Self(error.to_string().bytes().take(LONGEST_REJECTION).collect())
    }
}

fn object<T>(words: &[u8]) -> Result<T, Objection> {
    Err(Objection(words.into()))
}

pub fn answer(shared: &Arc<Shared>, engine: &mut Engine, request: Request, now: Instant) {
    let Prepared { queues, number, rail, mut greeting, peer_domain } =
        match prepare(shared, engine, &request, now) {
            Ok(prepared) => prepared,
            Err(Objection(words)) => return drop(request.reject(&words)),
        };
    greeting.domain = queues.domain.name().into();
    let accepted = request.accept(&queues.qp, &link::params(greeting.as_bytes()));
    engine.update(number, now, |peer, shop| match accepted {
        Ok(id) => peer.add_link(rail, Link { queues, id }, peer_domain, shop, now),
        // Without this answer, the client cannot know of the session.
        Err(failure) if rail == 0 && !peer.session.has_begun() => peer.session.finish(Err(failure.into())),
        Err(failure) => peer.session.dial_failed(rail, failure.into(), false),
    });
}

struct Prepared {
    queues: Queues,
    number: u64,
    rail: usize,
    greeting: Greeting,
    peer_domain: u32,
}

fn prepare(
    shared: &Arc<Shared>,
    engine: &mut Engine,
    request: &Request,
    now: Instant,
) -> Result<Prepared, Objection> {
    let Some(hello) = Greeting::parse(request.private_data()) else { return object(STRANGER) };
    let (id, [local, remote]) = (request.id(), ends(request.id())?);
    let pair = Pair { local: local.ip(), peer: remote.ip() };
    let is_open = |peer: &&Peer| peer.greeting.has_secret_of(&hello) && peer.session.end().is_none();
    let joined =
        engine.peers.get(&hello.session.get()).filter(is_open).filter(|peer| peer.session.is_server());
    let joined = joined.map(|peer| (peer.number, peer.greeting));
    match engine.listeners.get(&request.listener()) {
        _ if joined.is_some() => {}
        Some(listening) if hello.session == 0 => admit(listening, id, pair)?,
        _ => return object(NO_SESSION),
    }

    let domain = devices::find(engine, id.device()?, shared.config.allows(pair.local));
    if domain.is_none() || joined.is_none() && devices::is_stale(engine) {
        devices::scan_later(shared, engine, Some(pair.local));
    }
    let queues = Queues::new(domain.ok_or(Objection(BUSY.into()))?, id)?;
    let peer_domain = hello.domain.get();
    if let Some((number, greeting)) = joined {
        let rail =
            engine.update(number, now, |peer, _| peer.session.rail_for(pair, hello.attempt.get(), now));
        let Some(rail) = rail.flatten() else {
            return object(b"the dial is outdated, or there are too many rails");
        };
        return Ok(Prepared { queues, number, rail, greeting, peer_domain });
    }

    let (number, mut greeting) = (engine.new_number(), Greeting::new());
    let joiner = match &mut engine.joiners[usize::from(pair.local.is_ipv6())] {
        Some(joiner) => joiner,
        none => none.insert(listen_on(shared, (any(pair.local), 0).into())?),
    };
    (greeting.session, greeting.secret) = (number.into(), secret()?);
    greeting.join_port = joiner.local_addr()?.port().into();
    let session = Session::new(Role::Server, pair, engine.ports.clone(), shared.config.timeouts, now);
    let holder = Holder::Listener(request.listener());
    engine.peers.insert(number, Peer::new(number, session, greeting, [local, remote], holder));
    engine.listeners.entry(request.listener()).and_modify(|listening| listening.backlog.push_back(number));
    Ok(Prepared { queues, number, rail: 0, greeting, peer_domain })
}

fn admit(listening: &Listening, id: &Identifier, pair: Pair) -> Result<(), Objection> {
    // On InfiniBand and RoCE a client may claim any IP address, but the answer goes along its path.
    let stays_here =
        || id.paths().is_ok_and(|paths| paths.iter().all(|it| it.source_gid() == it.destination_gid()));
    if listening.is_local && !(pair.local == pair.peer && stays_here()) {
        object(b"only for clients of this host")
    } else if listening.backlog.len() >= BACKLOG {
        object(BUSY)
    } else {
        Ok(())
    }
}

fn secret() -> Result<[u8; 16]> {
    let mut secret = [0; 16];
    // SAFETY: the call writes at most that many bytes.
    let len = unsafe { libc::getrandom(secret.as_mut_ptr().cast(), secret.len(), 0) };
    if len == 16 { Ok(secret) } else { Err(exhausted("choose a secret", std::io::Error::last_os_error())) }
}
