//! What the tests share.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use ucma::net::{Connection, Listener};
use ucma_sim::{Adapter, Fabric, Process, Simulation};

pub const SERVER: &str = "server:7471";

/// Runs the test with each seed, on RoCE and on iWARP.
#[track_caller]
pub fn on_both(seeds: Range<u64>, test: fn(&Fabric)) {
    for adapter in [Adapter::ROCE, Adapter::IWARP] {
        Simulation::new().adapter(adapter).seeds(seeds.clone()).run(test);
    }
}

/// `len` bytes that depend on `seed` and on their position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (seed * 31 + index * 7 + index / 251) as u8).collect()
}

/// Sleeps for a time that is as likely to be a few microseconds as a few milliseconds.
pub fn pause(fabric: &Fabric, most_bits: u64) {
    thread::sleep(Duration::from_micros(fabric.random(0..2 << fabric.random(0..most_bits))));
}

pub fn echo(connection: &Connection) -> ucma::Result<()> {
    while let Some(message) = connection.next_message()? {
        connection.send(&message)?;
    }
    connection.close()
}

/// Serves one client.
#[track_caller]
pub fn echo_server(fabric: &Fabric) -> Process<ucma::Result<()>> {
    fabric.host("server").spawn(|| echo(&Listener::bind(SERVER)?.accept()?))
}

pub fn ping(connection: &Connection) -> ucma::Result<()> {
    connection.send(b"ping")?;
    assert_eq!(*connection.recv()?, *b"ping");
    Ok(())
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}
