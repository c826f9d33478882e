//! The scenarios on what the library takes from its table of drivers, where no other scenario would show a mistake.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::cm::ReadDepths;
use ucma::net::{Config, Connection};
use ucma::verbs::Work;

use super::dialogue::{accept_more, any_port, ask, ask_port, drain, tell};
use super::intruder::Intruder;
use crate::failure::{Exit, Failure, Result};

/// Asks for more reads than it serves. A device may change the numbers or not tell them, so only a reversal fails.
pub fn offer_read_depths(connect: impl Fn(&Config) -> Result<Connection>, config: &Config) -> Result {
    let connection = connect(&config.clone().read_depths(ReadDepths::new(5, 2)))?;
    let ours = connection.peer_params().read_depths;
    // Of an unknown driver's two numbers, the library issues the lower.
    let is_known = connection.protection_domain().device().driver().is_some();
    let end = match *ask(&connection)? {
        _ if is_known && ours.initiator < ours.responder => "client",
        [initiator, responder] if initiator > responder => "listener",
        _ => return Ok(connection.close()?),
    };
    Err(Failure::new(Exit::Data, format!("the {end} was told the read depths in reverse")))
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
