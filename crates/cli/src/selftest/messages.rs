//! The scenarios on messages.

use std::net::SocketAddr;
use std::time::Duration;

use ucma::net::{Config, Connection, Protocol};

use super::dialogue::{SIZES, accept_more, ask, ask_port, drain, reversed, round_trip};
use crate::failure::{Exit, Failure, Result};
use crate::{pattern, server};

/// Sent before any answer is read.
const BURST: u64 = 8;
/// Long enough for the receiver to post large buffers, with a rest that fills none.
const LONG_LEN: usize = (300 << 10) + 1;
/// Many times what a window and a send queue hold, so that most have to share a send.
const MANY: usize = 2000;
const SHARERS: usize = 3;

pub fn exchange(connection: &Connection) -> Result {
    connection.send(&[])?;
    pattern::check(&[], &connection.recv()?)?;
    for (round, len) in (0..).zip(SIZES) {
        round_trip(connection, round, len)?;
    }

    let burst: Vec<_> = (0..BURST).map(|round| pattern::generate(round, 100)).collect();
    for message in &burst {
        connection.send(message)?;
    }
    for message in &burst {
        pattern::check(&reversed(message), &connection.recv()?)?;
    }
    Ok(connection.close()?)
}

pub fn send_long(connection: &Connection) -> Result {
    round_trip(connection, 0, LONG_LEN)?;
    // It lands in a large buffer, if one is left.
    round_trip(connection, 1, 100)?;
    Ok(connection.close()?)
}

/// Has the listener's device take all that the window allows, before its program receives any. In the second round
/// the buffers are those that were posted again.
pub fn fill_window(control: &Connection, host: SocketAddr, config: &Config) -> Result {
    let connection = Connection::connect_with(ask_port(control, host)?, config)?;
    let limits = connection.limits();
    let terms = limits
        .window
        .zip(limits.peer_buffer_size)
        .filter(|&(window, len)| usize::from(window) * len <= 1 << 20);
    let (window, len) = terms.ok_or_else(|| Failure::new(Exit::Data, "expected a modest window"))?;
    for round in 0..2 {
        let messages: Vec<_> = (0..window).map(|at| pattern::generate(round + u64::from(at), len)).collect();
        messages.iter().try_for_each(|message| connection.send(message))?;
        connection.flush()?;
        control.send(&window.to_be_bytes())?;
        for message in &messages {
            pattern::check(&reversed(message), &connection.recv()?)?;
        }
    }
    connection.close()?;
    Ok(control.close()?)
}

pub fn echo_when_told(control: &Connection, config: &Config, timeout: Duration) -> Result {
    let connection = &accept_more(control, config, 1, timeout)?[0];
    while let Some(count) = server::next_message(control)? {
        let count = (*count).try_into().map_err(|_| Failure::new(Exit::Data, "expected a count"))?;
        for _ in 0..u16::from_be_bytes(count) {
            connection.send(&reversed(&connection.recv()?))?;
        }
    }
    Ok(())
}

/// Short messages with no flush. The last must leave all the same, and each must arrive whole and in its turn.
pub fn send_many(connection: &Connection) -> Result {
    let mut sent = Digest::default();
    for at in 0..MANY {
        let message = pattern::generate(at as u64, 1 + at % 61);
        connection.send(&message)?;
        sent.add(&message);
    }
    sent.check(&connection.recv()?)?;
    Ok(connection.close()?)
}

pub fn digest_many(connection: &Connection) -> Result {
    let mut received = Digest::default();
    for _ in 0..MANY {
        received.add(&connection.recv()?);
    }
    connection.send(&received.0.to_be_bytes())?;
    drain(connection)
}

/// Sends more than a window with no flush, and ends at once: by a close, and then by a drop.
pub fn send_and_leave(control: &Connection, host: SocketAddr, config: &Config) -> Result {
    let listener = ask_port(control, host)?;
    let connect = || Connection::connect_with(listener, config);
    for (connection, closes) in [(connect()?, true), (connect()?, false)] {
        let mut sent = Digest::default();
        for (round, len) in (0..).zip(SIZES.repeat(2)) {
            let message = pattern::generate(round, len);
            connection.send(&message)?;
            sent.add(&message);
        }
        if closes {
            connection.close()?;
        }
        drop(connection);
        sent.check(&ask(control)?)?;
    }
    Ok(control.close()?)
}

/// Receives nothing until the client has left. That must be an orderly end, behind all its messages.
pub fn digest_after_the_end(control: &Connection, config: &Config, timeout: Duration) -> Result {
    for connection in accept_more(control, config, 2, timeout)? {
        let mut received = Digest::default();
        control.recv()?;
        while let Some(message) = connection.next_message()? {
            received.add(&message);
        }
        control.send(&received.0.to_be_bytes())?;
    }
    drain(control)
}

/// A hash of messages, their bounds and their order, which is the same on every host.
#[derive(Default)]
struct Digest(u64);

impl Digest {
    fn add(&mut self, message: &[u8]) {
        const BOUND: u64 = 256;
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let symbols = message.iter().map(|&byte| u64::from(byte)).chain([BOUND]);
        self.0 = symbols.fold(self.0, |hash, symbol| (hash.rotate_left(7) ^ symbol).wrapping_mul(ODD));
    }

    fn check(&self, received: &[u8]) -> Result {
        let wrong = || Failure::new(Exit::Data, "the messages arrived changed, in part, or out of order");
        (received == self.0.to_be_bytes()).then_some(()).ok_or_else(wrong)
    }
}

fn sharing(config: &Config) -> Config {
    config.clone().shared_queues(true).protocol(Protocol::Ucma)
}

/// All send at once on one completion queue. One closes after each round, and the others must not notice.
pub fn share_queues(control: &Connection, host: SocketAddr, config: &Config) -> Result {
    let (listener, config) = (ask_port(control, host)?, sharing(config));
    let connect = |_| Connection::connect_with(listener, &config);
    let mut all = (0..SHARERS).map(connect).collect::<ucma::Result<Vec<_>>>()?;
    while !all.is_empty() {
        // The first fits one of their small buffers.
        let messages: Vec<_> =
            (0..all.len()).map(|at| pattern::generate((at + all.len()) as u64, 100 + 900 * at)).collect();
        all.iter().zip(&messages).try_for_each(|(connection, message)| connection.send(message))?;
        for (connection, message) in all.iter().zip(&messages) {
            pattern::check(&reversed(message), &connection.recv()?)?;
        }
        all.pop().as_ref().map_or(Ok(()), Connection::close)?;
    }
    Ok(control.close()?)
}

pub fn echo_in_turn(control: &Connection, config: &Config, timeout: Duration) -> Result {
    let mut all = accept_more(control, &sharing(config), SHARERS, timeout)?;
    while !all.is_empty() {
        for connection in &all {
            connection.send(&reversed(&connection.recv()?))?;
        }
        all.pop().as_ref().map_or(Ok(()), drain)?;
    }
    drain(control)
}
