//! The scenarios on what the library takes from its table of drivers, where no other scenario would show a mistake.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::cm::ReadDepths;
use ucma::net::{Config, Connection};
use ucma::verbs::Work;

use super::dialogue::{accept_more, any_port, ask, ask_port, drain, tell};
use super::intruder::Intruder;
use crate::failure::{Exit, Failure, Result};

/// The client issues the fewer reads, as it would with a driver that may report them in either order.
const FEW: u8 = 2;
const MANY: u8 = 5;

/// A device may change the numbers or not tell them, so only a reversal fails.
pub fn offer_read_depths(connect: impl Fn(&Config) -> Result<Connection>, config: &Config) -> Result {
    let connection = connect(&config.clone().read_depths(ReadDepths::new(FEW, MANY)))?;
    let ours = connection.peer_params().read_depths;
    let end = match *ask(&connection)? {
        _ if ours.initiator > ours.responder => "client",
        [initiator, responder] if initiator < responder => "listener",
        _ => return Ok(connection.close()?),
    };
    Err(Failure::new(Exit::Data, format!("the {end} was told the read depths in reverse")))
}

/// A listener that is not told the client's depths would offer its defaults.
pub fn matching_read_depths(config: Config) -> Config {
    config.read_depths(ReadDepths::new(MANY, FEW))
}

pub fn tell_read_depths(connection: &Connection) -> Result {
    let depths = connection.peer_params().read_depths;
    tell(connection, &[depths.initiator, depths.responder])?;
    drain(connection)
}

/// Sleeps on a completion queue that is armed for solicited messages alone.
pub fn await_solicited(control: &Connection, host: SocketAddr, timeout: Duration) -> Result {
    let client = Intruder::connect(any_port(control)?, ask_port(control, host)?, timeout)?;
    // Before the listener tires of the silence.
    client.ask_and_sleep(timeout / 2)?;
    Ok(control.close()?)
}

pub fn solicit(control: &Connection, config: &Config, timeout: Duration) -> Result {
    let connection = &accept_more(control, config, 1, timeout)?[0];
    connection.recv()?;
    let _sending = connection.start(Work::send(()).solicited())?;
    drain(control).inspect(|()| connection.abort())
}
