//! The thread that takes an endpoint's completions and connection events, and keeps its time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use ucma::cm::{Event, EventKind};
use ucma::{Error, ErrorKind, Result};

use super::peer::Place;
use super::reaper::Reaper;
use super::state::{Engine, OPEN, Shared};
use super::{accept, devices, dial};
use crate::config::Config;
use crate::error::exhausted;
use crate::signal::spawn;

/// Every timer is this coarse. In return a caller who starts one never has to wake the driver.
const TICK: Duration = Duration::from_millis(50);

/// The most connection events in a turn, so that a flood of clients holds up no transfer for long.
const EVENTS_IN_A_TURN: usize = 8;

/// What is ready, if it is not the channel of the domain with that number.
const BELL: u64 = u64::MAX;
const EVENTS: u64 = u64::MAX - 1;

pub fn start(config: Config) -> Result<Arc<Shared>> {
    let shared = Arc::new(Shared::new(config)?);
    let readable = |token| EpollEvent::new(EpollFlags::EPOLLIN, token);
    (shared.epoll.add(&shared.bell, readable(BELL)))
        .and_then(|()| shared.epoll.add(&shared.events, readable(EVENTS)))
        .map_err(|errno| exhausted(OPEN, errno))?;
    // A device that cannot be opened is only an error if it was asked for, or was the last.
    if let Err(fault) = devices::scan(&shared, None)
        && (!shared.config.rails.is_empty() || shared.locked(|engine| engine.ports.is_empty()))
    {
        return Err(fault);
    }
    let reapers = (Reaper::start()?, Reaper::start()?);
    shared.locked(|engine| (engine.shop.link_reaper, engine.shop.block_reaper) = reapers);
    let own = Arc::clone(&shared);
    spawn("ucma-transfer", move || run(&own))?;
    Ok(shared)
}

fn run(shared: &Arc<Shared>) {
    let (mut ready, mut next_tick) = ([EpollEvent::empty(); 16], None::<Instant>);
    loop {
        let wait = next_tick
            .map(|at| at.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as u16);
        // It fails only when it is interrupted.
        let count = shared.epoll.wait(&mut ready, EpollTimeout::from(wait)).unwrap_or(0);
        let (dials, is_over) = shared.locked(|engine| {
            let now = Instant::now();
            for token in ready[..count].iter().map(EpollEvent::data) {
                match token {
                    BELL => drop(shared.bell.read()),
                    EVENTS => take_events(shared, engine, now),
                    number => drop(take_notification(shared, engine, number as u32, now)),
                }
            }
            if next_tick.is_some_and(|at| at <= now) {
                tick(shared, engine);
                next_tick = None;
            }
            let is_idle = engine.peers.is_empty() && engine.connecting.is_empty();
            next_tick = (!is_idle).then(|| next_tick.unwrap_or(now + TICK));
            (dial::take_due(engine), is_idle && engine.is_abandoned)
        });
        dials.into_iter().for_each(|(queue, order)| dial::join(shared, queue, order));
        if is_over {
            // Handles to finished transfers may outlive the endpoint, and should not keep its port or its threads.
            let _joiners = shared.locked(|engine| {
                (engine.shop.link_reaper, engine.shop.block_reaper) = Default::default();
                std::mem::take(&mut engine.joiners)
            });
            return;
        }
    }
}

fn tick(shared: &Shared, engine: &mut Engine) {
    // No link counts as silent because its notification has not had its turn.
    for number in engine.domains.iter().map(|domain| domain.number).collect::<Vec<_>>() {
        let most = engine.shop.places.len();
        (0..most).all(|_| take_notification(shared, engine, number, Instant::now()));
    }
    let now = Instant::now();
    for number in engine.peers.keys().copied().collect::<Vec<_>>() {
        engine.update(number, now, |peer, _| peer.session.tick(now));
    }
    engine.connecting.retain(|_, connecting| {
        if connecting.deadline <= now {
            connecting
                .outcome
                .set(Err(dial::timed_out(shared.config.timeouts.session)), &mut engine.shop.to_wake);
        }
        connecting.deadline > now
    });
}

/// Tells whether there was one.
fn take_notification(shared: &Shared, engine: &mut Engine, number: u32, now: Instant) -> bool {
    let Some(domain) = engine.domains.iter().find(|domain| domain.number == number) else { return false };
    let notification = domain.channel.try_next();
    match &notification {
        Ok(key) => {
            if let Some(&Place { session, rail }) = key.and_then(|key| engine.shop.places.get(&key)) {
                engine.update(session, now, |peer, shop| peer.take_completions(rail, shop, now));
            }
        }
        Err(cause) => devices::remove(shared, engine, number, cause, now),
    }
    matches!(notification, Ok(Some(_)))
}

fn take_events(shared: &Arc<Shared>, engine: &mut Engine, now: Instant) {
    for _ in 0..EVENTS_IN_A_TURN {
        match shared.events.try_next() {
            Ok(Some(event)) => take_event(shared, engine, event, now),
            Ok(None) => return,
            // As after a change of credentials. It would stay readable, and links notice their own failures.
            Err(cause) if cause.kind() == ErrorKind::ProcessChanged => {
                let _ = shared.epoll.delete(&shared.events);
                for listening in engine.listeners.values_mut() {
                    listening.failure = Some(cause.clone());
                    engine.shop.to_wake.take(&mut listening.waiters);
                }
                return;
            }
            Err(cause) => return log!(warn, "{cause}"),
        }
    }
}

fn take_event(shared: &Arc<Shared>, engine: &mut Engine, event: Event, now: Instant) {
    let cause = match (event.kind(), event.error()) {
        (EventKind::ConnectRequest, _) => {
            return event
                .into_request()
                .into_iter()
                .for_each(|request| accept::answer(shared, engine, request, now));
        }
        (EventKind::Disconnected, _) => {
            Error::new(ErrorKind::ConnectionReset, "use the rail", "the peer has disconnected it")
        }
        (_, Some(cause)) => cause,
        (_, None) => return,
    };
    let is_removal = event.kind() == EventKind::DeviceRemoved;
    if let Some(&Place { session, rail }) = event.context::<Place>() {
        engine.update(session, now, |peer, shop| {
            if peer.links.get(&rail).is_some_and(|link| link.id.key() == event.key()) {
                // What arrived before the end may include the peer's close.
                peer.take_completions(rail, shop, now);
                peer.session.fence(rail, cause, now);
            }
        });
    } else if let Some(listening) = engine.listeners.get_mut(&event.key()).filter(|_| is_removal) {
        listening.failure = Some(cause);
        engine.shop.to_wake.take(&mut listening.waiters);
    } else if let Some(domain) =
        engine.domains.iter().find(|it| is_removal && it.sentinel.key() == event.key())
    {
        devices::remove(shared, engine, domain.number, &cause, now);
    }
}
