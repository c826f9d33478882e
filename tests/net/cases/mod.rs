//! Cases for whichever front end the parent module names.

mod bulk;
mod closing;
mod delivery;
mod endings;
mod handshakes;
mod impaired;
mod limits;
mod many_peers;
mod refusals;
mod seeded;
mod status;
mod transfers;

use std::thread;

pub use super::front_end::*;
use testkit::Fabric;
use ucma::net::Config;

fn listen(fabric: Fabric, config: &Config) -> Listener {
    Listener::bind_with(fabric.v4(0), config).unwrap()
}

/// A client and a server.
fn connect(listener: &Listener, config: &Config) -> (Connection, Connection) {
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        // Else the scope would wait for the server for ever, and hide the failure.
        let client =
            Connection::connect_with(listener.local_addr(), config).inspect_err(|_| listener.shutdown());
        (client.unwrap(), server.join().unwrap())
    })
}

fn pair(fabric: Fabric, config: &Config) -> (Connection, Connection) {
    connect(&listen(fabric, config), config)
}

#[track_caller]
fn exchange(client: &Connection, server: &Connection) {
    client.send(b"ping").unwrap();
    assert_eq!(&*server.recv().unwrap(), b"ping");
    server.send(b"pong").unwrap();
    assert_eq!(&*client.recv().unwrap(), b"pong");
}
