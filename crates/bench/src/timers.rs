//! The cases in which a program on librdmacm waits for one of the kernel's timers.

use std::thread;
use std::time::Duration;

use ucma::cm::EventKind;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::Buffer;
use ucma::{Address, ErrorKind};

use crate::net::{connect_all, serving};
use crate::pair::Host;
use crate::{Figures, Result};

pub fn unanswered_disconnect(local: Address, deadline: usize) -> Result<Figures> {
    let host = Host::new(local)?;
    let config = Config::new().local_addr(local).close_timeout(milliseconds(deadline));
    let (client, _server) = thread::scope(|scope| -> Result<_> {
        let server = scope.spawn(|| host.accept());
        Ok((Connection::connect_with(host.server, &config)?, server.join().expect("the server panicked")?))
    })?;
    host.expect(EventKind::Established)?;
    Figures::of_once(1, || Ok(client.close()?))
}

pub fn unanswered_request(local: Address, deadline: usize) -> Result<Figures> {
    let host = Host::new(local)?;
    let config = Config::new().local_addr(local).connect_timeout(milliseconds(deadline));
    Figures::of_once(1, || match Connection::connect_with(host.server, &config) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
        outcome => Err(format!("the connect should have timed out: {outcome:?}").into()),
    })
}

/// The time from posting a receive to its completion, when the message was sent `delay` earlier.
pub fn late_receive(local: Address, delay: usize) -> Result<Figures> {
    let config = Config::new().local_addr(local).receive_buffers(0, 0);
    let listener = Listener::bind_with(local, &config)?;
    let (client, server) = thread::scope(|scope| -> Result<_> {
        let server = scope.spawn(|| listener.accept());
        let client = Connection::connect_with(listener.local_addr(), &config);
        Ok((client.inspect_err(|_| listener.shutdown())?, server.join().expect("the server panicked")?))
    })?;
    let mut figures = Figures::default();
    for _ in 0..5 {
        let buffer = Buffer::new(server.protection_domain(), 64)?;
        client.send(b"early")?;
        thread::sleep(milliseconds(delay));
        figures.time(1, || Ok(server.start_recv(buffer)?.wait()?))?;
    }
    Ok(figures)
}

/// The time until `count` clients that start at once are all connected, with default settings.
pub fn burst(local: Address, count: usize) -> Result<Figures> {
    let config = Config::new().local_addr(local);
    serving(&Listener::bind(local)?, 1, |listener| {
        Figures::of_once(1, || connect_all(listener, &config, count, count))
    })
}

fn milliseconds(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}
