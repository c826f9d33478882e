//! What the listeners of `ping`, `bench` and `selftest` share.

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use ucma::net::{Config, Connection, Incoming, Listener, Message};
use ucma::{Address, ErrorKind};

use crate::endpoint::Endpoint;
use crate::failure::{Exit, Failure, Result};
use crate::output::{BAD, BOLD, Output};
use crate::{interrupt, units};

/// Each has a thread. More are rejected.
const MAX_CLIENTS: u64 = 1024;

pub struct Server {
    listeners: Arc<[Listener]>,
    output: Output,
    clients: AtomicU64,
    failures: AtomicU64,
    _stopper: interrupt::Guard,
}

impl Server {
    pub fn bind(endpoint: &Endpoint, default_port: u16, config: &Config, output: Output) -> Result<Self> {
        let addresses =
            endpoint.look_up(default_port).map_err(|failure| Failure { exit: Exit::Host, ..failure })?;
        let mut listeners = vec![Listener::bind_with(addresses.as_slice(), config)?];
        // A listener for each family, because one on `::` rejects IPv4 clients on Soft-iWARP.
        if endpoint.is_any_host() {
            let address = (Ipv6Addr::UNSPECIFIED, listeners[0].local_addr().port());
            match Listener::bind_with(address, &config.clone().only_v6(true)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error.into()),
                // IPv6 may be turned off.
                outcome => listeners.extend(outcome),
            }
        }
        for local in listeners.iter().map(|listener| listener.local_addr().to_string()) {
            output.record(
                "listening",
                json!({ "local": local }),
                format!("listening on {BOLD}{local}{BOLD:#}"),
            );
        }
        let listeners = Arc::<[Listener]>::from(listeners);
        let shared = Arc::clone(&listeners);
        let _stopper = interrupt::then(move || shared.iter().for_each(Listener::shutdown));
        Ok(Self { listeners, output, clients: 0.into(), failures: 0.into(), _stopper })
    }

    /// Serves the first client and turns the others away.
    pub fn serve_one(&self, serve: impl FnOnce(Incoming) -> Result) -> Result {
        let mut first = OnceLock::new();
        let listened = self.each_request(|incoming| {
            let _ = first.set(incoming);
            self.shutdown();
        });
        let outcome = listened.and_then(|()| serve(first.take().ok_or_else(Failure::interrupted)?));
        self.summarise();
        outcome.map_err(interrupt::explain)
    }

    /// Serves clients side by side until interrupted. A client's failure is its own.
    pub fn serve_all(&self, serve: impl Fn(Incoming) + Sync) -> Result {
        let (serve, active) = (&serve, &AtomicU64::new(0));
        let outcome = thread::scope(|scope| {
            self.each_request(|incoming| {
                let peer = incoming.peer_addr();
                let started = if active.fetch_add(1, Relaxed) < MAX_CLIENTS {
                    let work = move || {
                        serve(incoming);
                        active.fetch_sub(1, Relaxed);
                    };
                    thread::Builder::new().spawn_scoped(scope, work).map(drop).map_err(Failure::from)
                } else {
                    Err(reject(incoming, Failure::new(Exit::Host, "too many clients")))
                };
                if started.is_err() {
                    active.fetch_sub(1, Relaxed);
                    self.report(peer, json!({}), "not served", &started);
                }
            })
        });
        self.summarise();
        outcome
    }

    /// Returns when the listeners are shut down, or one of them fails.
    fn each_request(&self, take: impl Fn(Incoming) + Sync) -> Result {
        let failure = OnceLock::new();
        let fail = |cause: Failure| {
            let _ = failure.set(cause);
            self.shutdown();
        };
        let listen = |listener: &Listener| loop {
            match listener.next() {
                Ok(incoming) => take(incoming),
                Err(error) if error.kind() == ErrorKind::Shutdown => return,
                Err(error) => return fail(error.into()),
            }
        };
        thread::scope(|scope| {
            for listener in &*self.listeners {
                if let Err(error) = thread::Builder::new().spawn_scoped(scope, || listen(listener)) {
                    fail(error.into());
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn shutdown(&self) {
        self.listeners.iter().for_each(Listener::shutdown);
    }

    /// Tells of a client that has left. `fields` and `text` say what it did.
    pub fn report(&self, peer: Address, mut fields: Value, text: &str, outcome: &Result) {
        let failure = outcome.clone().err().map(interrupt::explain);
        let error =
            failure.filter(|failure| failure.exit != Exit::Interrupted).map(|failure| failure.message);
        self.clients.fetch_add(1, Relaxed);
        self.failures.fetch_add(error.is_some().into(), Relaxed);
        let ending = error.as_ref().map(|error| format!(", {BAD}failed:{BAD:#} {error}")).unwrap_or_default();
        (fields["peer"], fields["error"]) = (peer.to_string().into(), error.into());
        self.output.record("client", fields, format!("{peer}: {text}{ending}"));
    }

    fn summarise(&self) {
        let (clients, failures) = (self.clients.load(Relaxed), self.failures.load(Relaxed));
        let text = format!("{}, {failures} failed", units::counted(clients, "client"));
        self.output.record("listener_summary", json!({ "clients": clients, "failed": failures }), text);
    }
}

/// Accepts, and runs `serve` on a connection that an interrupt closes.
pub fn accept(incoming: Incoming, config: &Config, serve: impl FnOnce(&Connection) -> Result) -> Result {
    let connection = match incoming.accept_with(config) {
        Ok(connection) => Arc::new(connection),
        Err(refusal) => {
            let failure = Failure::from(refusal.error().clone());
            return Err(refusal
                .into_request()
                .into_iter()
                .fold(failure, |failure, back| reject(back, failure)));
        }
    };
    let _closer = interrupt::close_after(Duration::ZERO, &connection);
    serve(&connection)
}

/// Tells the client why, as far as every transport has room.
pub fn reject(incoming: Incoming, failure: Failure) -> Failure {
    const ROOM: usize = 148;
    let reason = failure.message.as_bytes();
    let _ = incoming.reject(&reason[..reason.len().min(ROOM)]);
    failure
}

/// The next message, or `None` if the client has closed the connection.
pub fn next_message(connection: &Connection) -> Result<Option<Message>> {
    match connection.recv() {
        Err(error) if error.kind() == ErrorKind::Disconnected => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
