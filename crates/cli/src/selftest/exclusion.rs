//! The scenarios in which the listener shuts a client out of memory that stays registered.
//!
//! The client first shows that its key works, and later tries it again. Only the bytes are judged, since on iWARP a
//! write completes wherever it lands.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use ucma::internal;
use ucma::net::{Config, Connection};
use ucma::verbs::{Access, Region, RemoteRegion, Work};

use super::dialogue::{accept_more, any_port, ask, ask_port, drain, tell};
use super::intruder::{Intruder, Word};
use crate::failure::{Exit, Failure, Result};
use crate::pattern;

/// What the client writes while it may, what the listener then keeps there, and what the client writes too late.
const WELCOME: Word = *b"welcome!";
const SECRET: Word = *b"a secret";
const LATE: Word = *b"too late";

/// The listener's answers when it is asked to shut the client out.
const DONE: &[u8] = b"done";
const UNCLAIMED: &[u8] = b"unclaimed";

/// One refusal ends a connection, so each measure gets one for a write and one for a read.
const ATTEMPTS: usize = 2;
/// A device need not answer late work at all. It gets this long to carry it out, or more on a slow link.
const LEAST_WAIT: Duration = Duration::from_millis(100);
/// The client never answers a disconnect.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub enum Measure {
    Fence,
    Revocation,
    Close,
    Drop,
    Abort,
}

impl Measure {
    fn noun(self) -> &'static str {
        match self {
            Self::Fence => "a fence",
            Self::Revocation => "its rights were revoked",
            Self::Close => "a close",
            Self::Drop => "a drop",
            Self::Abort => "an abort",
        }
    }

    /// Tells whether the library holds that the peer is now out.
    fn take(self, place: &mut Option<Connection>) -> Result<bool> {
        match (self, &*place) {
            (Self::Fence, Some(connection)) => internal::fence(connection)?,
            (Self::Revocation, Some(connection)) => {
                if !internal::revoke_access(connection)? {
                    return Ok(false);
                }
                // This end's own work must go on.
                connection.start(Work::send(()))?.wait()?;
            }
            // It may report the missing answer.
            (Self::Close, Some(connection)) => drop(connection.close()),
            (Self::Abort, Some(connection)) => connection.abort(),
            (Self::Drop, _) | (_, None) => *place = None,
        }
        Ok(true)
    }
}

/// Plays the client. Tells whether the listener's device claims to have the measures.
pub fn intrude(
    control: &Connection,
    host: SocketAddr,
    measures: &[Measure],
    timeout: Duration,
) -> Result<bool> {
    let (local, listener) = (any_port(control)?, ask_port(control, host)?);
    let connect = |_| Intruder::connect(local, listener, timeout);
    let intruders = (0..ATTEMPTS * measures.len()).map(connect).collect::<Result<Vec<_>>>()?;
    let keys = intruders
        .iter()
        .map(|_| Ok(RemoteRegion::from_bytes(&ask(control)?)?))
        .collect::<Result<Vec<_>>>()?;
    let mut wait = LEAST_WAIT;
    for (intruder, &key) in intruders.iter().zip(&keys) {
        intruder.start_write(&WELCOME, key)?;
        intruder.finish(timeout)?;
        let started = Instant::now();
        intruder.start_read(key)?;
        intruder.finish(timeout)?;
        wait = wait.max(4 * started.elapsed());
        pattern::check(&WELCOME, &intruder.loot()?)?;
    }
    if ask(control)? == UNCLAIMED {
        control.close()?;
        return Ok(false);
    }

    let attempts = || measures.iter().zip(intruders.chunks(ATTEMPTS).zip(keys.chunks(ATTEMPTS)));
    for (_, (pair, keys)) in attempts() {
        // A device that has seen the end may refuse the post itself.
        let _ = (pair[0].start_write(&LATE, keys[0]), pair[1].start_read(keys[1]));
    }
    thread::sleep(wait);
    let mut deeds = Vec::new();
    for (measure, (pair, _)) in attempts() {
        let (is_changed, is_read) = (ask(control)? != SECRET, pair[1].loot()? != WELCOME);
        let deed = match (is_changed, is_read) {
            (false, false) => continue,
            (true, false) => "change",
            (false, true) => "read",
            (true, true) => "change and read",
        };
        deeds.push(format!("the client could {deed} the listener's memory after {}", measure.noun()));
    }
    if !deeds.is_empty() {
        return Err(Failure::new(Exit::Data, deeds.join("; ")));
    }
    control.close()?;
    Ok(true)
}

/// Plays the server.
pub fn defend(control: &Connection, config: &Config, measures: &[Measure], timeout: Duration) -> Result {
    // No probe may end a connection before its measure does.
    let config = config.clone().close_timeout(CLOSE_TIMEOUT).keep_alive(Duration::MAX);
    let connections = accept_more(control, &config, ATTEMPTS * measures.len(), timeout)?;
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let expose = |connection: &Connection| Region::new(connection.protection_domain(), SECRET.len(), access);
    let regions = connections.iter().map(expose).collect::<ucma::Result<Vec<_>>>()?;
    regions.iter().try_for_each(|region| tell(control, &region.remote().to_bytes()))?;

    control.recv()?;
    let mut connections: Vec<_> = connections.into_iter().map(Some).collect();
    for (at, (connection, region)) in connections.iter_mut().zip(&regions).enumerate() {
        if !measures[at / ATTEMPTS].take(connection)? {
            control.send(UNCLAIMED)?;
            return drain(control);
        }
        region.write_at(0, &SECRET)?;
    }
    control.send(DONE)?;

    for written_to in regions.iter().step_by(ATTEMPTS) {
        let mut word = Word::default();
        control.recv()?;
        written_to.read_at(0, &mut word)?;
        control.send(&word)?;
    }
    drain(control)
}
