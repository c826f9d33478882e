//! Two hosts with several rails.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ucma_sim::{Adapter, Fabric, Host, Link, Process, Simulation};
use ucma_transfer::{Endpoint, Listener, Session};

use crate::common::End;

pub const ADDRESS: &str = "server:7471";

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
pub fn on_both(test: fn(&Fabric)) {
    for adapter in [Adapter::ROCE, Adapter::IWARP] {
        Simulation::new().adapter(adapter).time_limit(Duration::from_secs(300)).run(test);
    }
}

pub struct Rig {
    pub client: Host,
    pub server: Host,
    /// One way, each leads from the client to the server.
    pub links: Vec<Link>,
}

impl Rig {
    /// Each rail is a network of its own.
    pub fn new(fabric: &Fabric, rails: u8) -> Self {
        let (client, server) = (fabric.host("client"), fabric.host("server"));
        (1..rails).for_each(|network| drop((client.add_device(network), server.add_device(network))));
        let links =
            (0..rails.into()).map(|rail| fabric.link(&client.device(rail), &server.device(rail))).collect();
        Self { client, server, links }
    }

    /// A client and a server with all rails up. The test drives both.
    pub fn connect(&self) -> [End; 2] {
        self.connect_processes().0
    }

    /// With the processes to which their threads belong.
    pub fn connect_processes(&self) -> ([End; 2], [Process<()>; 2]) {
        let (server, accepted) =
            hand_over(&self.server, |endpoint| Listener::bind(endpoint, ADDRESS)?.accept());
        let (client, connected) = hand_over(&self.client, |endpoint| Session::connect(endpoint, ADDRESS));
        let ends = [connected, accepted].map(|end| end.recv().unwrap());
        ends.iter().for_each(|end| end.await_rails(self.links.len()));
        thread::sleep(ms(1));
        (ends, [client, server])
    }
}

fn hand_over(
    host: &Host,
    open: fn(&Endpoint) -> ucma::Result<Session>,
) -> (Process<()>, mpsc::Receiver<End>) {
    let (sender, receiver) = mpsc::channel();
    let process = host.spawn(move || {
        let endpoint = Endpoint::new().unwrap();
        drop(sender.send(End { session: open(&endpoint).unwrap(), endpoint }));
    });
    (process, receiver)
}
