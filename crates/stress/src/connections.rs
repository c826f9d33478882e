//! Connections with queue pairs and checked data, between threads and with another process.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::{self, Scope};
use std::time::Duration;

use testkit::{Fabric, PATIENCE, Rng};
use ucma::net::{Config, Connection, Incoming, Listener};
use ucma::{Error, ErrorKind, Result};

use crate::tally::{CONNECTIONS, Tally, VAGUE_ERRORS};

const WORKERS: usize = 8;
const MESSAGE: usize = 2048;

/// Shorter than the kernel's resends, so that a lost packet makes one end give up on the other.
const IMPATIENCE: Duration = Duration::from_secs(2);

/// The first byte of a request's private data tells the server what to do. A token follows.
const ECHO: u8 = 1;
const REJECT: u8 = 2;
const IGNORE: u8 = 3;
const HANG_UP: u8 = 4;
const TOKEN: usize = 8;

fn config(patience: Duration) -> Config {
    let config = Config::new().receive_buffers(2, MESSAGE).queue_depth(2);
    config.connect_timeout(patience).io_timeout(patience).close_timeout(patience)
}

/// Faults make calls fail, but never with an error that blames the caller or the installation, or names no cause.
fn count_failure(tally: &Tally, side: &str, error: &Error) {
    use ErrorKind::*;
    let is_vague = matches!(
        error.kind(),
        InvalidInput | InvalidState | NotInstalled | Protocol | ProcessChanged | Other
    );
    tally.add(format!("{side} failures: {:?}", error.kind()));
    if is_vague {
        tally.add(VAGUE_ERRORS);
        eprintln!("a vague error of the {side}: {error:?}");
    }
}

/// Echoes on every device, those added later included.
#[derive(Debug)]
pub struct Server(Listener);

impl Server {
    pub fn bind(port: u16) -> Self {
        let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
        Self(Listener::bind_with(address, &config(IMPATIENCE).reuse_address(true)).unwrap())
    }

    pub fn port(&self) -> u16 {
        self.0.local_addr().port()
    }

    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    pub fn spawn_workers<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, tally: &'scope Tally) {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                loop {
                    match self.0.next().and_then(|incoming| tally.step(|| serve(incoming))) {
                        Err(error) if error.kind() == ErrorKind::Shutdown => return,
                        Err(error) if error.kind() != ErrorKind::Disconnected => {
                            count_failure(tally, "server", &error);
                        }
                        _ => {}
                    }
                }
            });
        }
    }
}

fn serve(incoming: Incoming) -> Result<()> {
    let (order, token) = (incoming.private_data()[0], incoming.private_data()[1..][..TOKEN].to_vec());
    match order {
        REJECT => Ok(incoming.reject(&token)?),
        IGNORE => Ok(()),
        HANG_UP => Ok(incoming.accept().map(drop)?),
        _ => {
            let connection = incoming.accept()?;
            loop {
                let message = connection.recv()?;
                assert!(message.starts_with(&token), "a message reached the wrong connection");
                connection.send(&message)?;
            }
        }
    }
}

/// The devices that are never removed.
pub fn lasting() -> [Fabric; 3] {
    [Fabric::roce(), Fabric::roce_peer(), Fabric::iwarp()]
}

/// The servers to dial.
#[derive(Debug)]
pub struct Targets(Vec<SocketAddr>);

impl Targets {
    pub fn new(port: u16, peer_port: Option<u16>, removable: &[Fabric]) -> Self {
        let lasting = lasting();
        let ours = lasting.iter().chain(removable).map(|fabric| fabric.v4(port));
        let peers =
            peer_port.into_iter().flat_map(|port| [Fabric::roce().v4(port), Fabric::iwarp().v4(port)]);
        Self(ours.chain(peers).collect())
    }

    pub fn visit_any(&self, tally: &Tally, rng: &mut Rng) {
        let target = self.0[rng.usize(..self.0.len())];
        let order = [REJECT, IGNORE, HANG_UP].get(rng.usize(..24)).copied().unwrap_or(ECHO);
        // Some give up in the middle of the handshake.
        let patience = if rng.u8(..16) == 0 { Duration::from_micros(rng.u64(..20_000)) } else { IMPATIENCE };
        match visit(target, order, patience, rng) {
            Ok(()) => tally.add(CONNECTIONS),
            Err(error) => {
                count_failure(tally, "client", &error);
                // A missing device or peer fails at once, and would have this thread spin.
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Once the faults have ended, no harm may last.
    pub fn assert_all_work(&self, rng: &mut Rng) {
        for &target in &self.0 {
            testkit::eventually(&format!("{target} echoes"), || visit(target, ECHO, PATIENCE, rng).is_ok());
        }
    }
}

fn visit(target: SocketAddr, order: u8, patience: Duration, rng: &mut Rng) -> Result<()> {
    let mut message = vec![0; rng.usize(TOKEN..=MESSAGE)];
    rng.fill(&mut message);
    let token = &message[..TOKEN];
    let config = config(patience).private_data([&[order], token].concat());
    let connection = Connection::connect_with(target, &config).inspect_err(|error| {
        let said = error.private_data();
        assert!(
            said.starts_with(token) || said.iter().all(|&byte| byte == 0),
            "a stranger's rejection: {error}"
        );
    })?;
    assert!(matches!(order, ECHO | HANG_UP), "a request that was never accepted connected");
    connection.send(&message)?;
    assert!(*connection.recv()? == *message, "the echo differs");
    match rng.u8(..3) {
        0 => connection.close(),
        // Dropped with a message in flight.
        1 => connection.send(&message),
        _ => Ok(()),
    }
}

/// Serves and dials until the process is killed.
pub fn be_peer(own_port: u16, other_port: u16, mut rng: Rng) -> ! {
    let (server, tally) = (Server::bind(own_port), Tally::default());
    let targets = Targets::new(other_port, None, &[]);
    println!("serving");
    thread::scope(|scope| {
        server.spawn_workers(scope, &tally);
        loop {
            targets.visit_any(&tally, &mut rng);
            thread::sleep(Duration::from_millis(50));
        }
    })
}
