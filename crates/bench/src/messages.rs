//! Messages on a `Connection` with default settings. Each end is a thread that makes blocking calls.

use std::thread;

use ucma::Address;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Access, Region, Work};

use crate::figures::ROUNDS;
use crate::{Figures, Result};

/// A client and its server.
pub fn connect(local: Address) -> Result<(Connection, Connection)> {
    connect_with(local, Config::new())
}

pub fn connect_with(local: Address, config: Config) -> Result<(Connection, Connection)> {
    let listener = Listener::bind_with(local, &config)?;
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept());
        let client = Connection::connect_with(listener.local_addr(), &config.local_addr(local));
        let client = client.inspect_err(|_| listener.shutdown())?;
        Ok((client, server.join().expect("the server panicked")?))
    })
}

/// Times rounds of `count` operations, in each of which the two ends do their parts.
pub fn converse<End: Sync>(
    (client, server): &(End, End),
    count: usize,
    ask: impl Fn(&End) -> Result,
    answer: impl Fn(&End) -> Result + Sync,
) -> Result<Figures> {
    thread::scope(|scope| {
        // A failure at one end would leave the other waiting.
        let exit = |error| -> ! {
            eprintln!("{error}");
            std::process::exit(1)
        };
        let serve = || (0..=ROUNDS).try_for_each(|_| answer(server));
        scope.spawn(move || serve().unwrap_or_else(|error| exit(error)));
        Ok(Figures::of_rounds(count, || ask(client)).unwrap_or_else(|error| exit(error)))
    })
}

pub fn round_trips(local: Address, size: usize, count: usize) -> Result<Figures> {
    let message = vec![1; size];
    let ask = |client: &Connection| {
        for _ in 0..count {
            client.send(&message)?;
            client.recv()?;
        }
        Ok(())
    };
    let echo = |server: &Connection| (0..count).try_for_each(|_| Ok(server.send(&server.recv()?)?));
    converse(&connect(local)?, count, ask, echo)
}

/// `Connection::write` or `read`, which copy.
pub fn copies(local: Address, size: usize, count: usize, reads: bool) -> Result<Figures> {
    let ((client, server), mut bytes) = (connect(local)?, vec![1; size]);
    let region = Region::new(server.protection_domain(), size, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let mut copy = |_| {
        if reads { client.read(&mut bytes, region.remote()) } else { client.write(&bytes, region.remote()) }
    };
    Figures::of_rounds(count, || Ok((0..count).try_for_each(&mut copy)?))
}

/// RDMA writes from one region to another, with no copy.
pub fn writes(local: Address, size: usize, count: usize) -> Result<Figures> {
    let (client, server) = connect(local)?;
    let source = Region::new(client.protection_domain(), size, Access::NONE)?;
    let target = Region::new(server.protection_domain(), size, Access::REMOTE_WRITE)?;
    Figures::of_rounds(count, || {
        for _ in 0..count {
            client.start(Work::write(source.slice(..)?, target.remote()))?.wait()?;
        }
        Ok(())
    })
}
