//! The scenarios on a connection that is reused, is idle, or loses its peer.

use std::thread;
use std::time::{Duration, Instant};

use ucma::ErrorKind;
use ucma::internal::completed_probes;
use ucma::net::{Config, Connection, Pool};

use super::dialogue::{ask, round_trip, tell};
use crate::failure::{Exit, Failure, Result};
use crate::pattern;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);
const LAST_WORDS: &[u8] = b"last words";

/// Connects until a connection runs on what an earlier one has left, which first rests for some seconds.
pub fn reuse(connect: impl Fn(&Config) -> Result<Connection>, config: &Config, timeout: Duration) -> Result {
    const PAUSE: Duration = Duration::from_millis(400);
    let pool = Pool::new(1);
    let config = config.clone().pool(&pool);
    let started = Instant::now();
    let mut round = 0;
    while started.elapsed() < timeout.max(Duration::from_secs(10)) {
        let was_stocked = !pool.is_empty();
        let connection = connect(&config)?;
        let is_reused = was_stocked && pool.is_empty();
        round_trip(&connection, round, 1000)?;
        connection.close()?;
        drop(connection);
        if is_reused {
            return Ok(());
        }
        round += 1;
        thread::sleep(PAUSE);
    }
    Err(Failure::new(Exit::Other, "the pool never reused what a connection had left"))
}

/// Is silent until several probes have come back, which the peer's program must not see.
pub fn stay_idle(
    connect: impl Fn(&Config) -> Result<Connection>,
    config: &Config,
    timeout: Duration,
) -> Result {
    const PROBES: u64 = 2;
    let connection = connect(&config.clone().keep_alive(PROBE_INTERVAL))?;
    // On Soft-iWARP an end that has heard nothing yet sends probes for another reason.
    ask(&connection)?;
    let (started, enough) = (Instant::now(), completed_probes(&connection)? + PROBES);
    while completed_probes(&connection)? < enough {
        // Before the listener tires of the silence.
        if started.elapsed() > (timeout / 2).max(10 * PROBE_INTERVAL) {
            return Err(Failure::new(Exit::Peer, "no probe was sent, or none came back"));
        }
        match connection.recv_timeout(PROBE_INTERVAL) {
            Ok(_) => return Err(Failure::new(Exit::Data, "a message arrived that nobody sent")),
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error.into()),
        }
    }
    connection.send(b"after")?;
    connection.flush()?;
    Ok(connection.close()?)
}

/// Waits for a message from a peer that dies. It must wake, and be told so.
pub fn survive(connection: &Connection) -> Result {
    pattern::check(LAST_WORDS, &ask(connection)?)?;
    connection.send(b"now")?;
    match connection.recv() {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(()),
        Err(error) => Err(Failure::new(Exit::Peer, format!("the peer's death went unreported: {error}"))),
        Ok(_) => Err(Failure::new(Exit::Data, "a message arrived that nobody sent")),
    }
}

/// An abort does what the kernel does for a killed process: it destroys the id and the queue pair, with no goodbye.
pub fn die(connection: &Connection) -> Result {
    tell(connection, LAST_WORDS)?;
    connection.recv()?;
    connection.abort();
    Ok(())
}
