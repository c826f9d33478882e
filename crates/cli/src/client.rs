//! What the clients of `ping`, `bench` and `selftest` share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use ucma::ErrorKind;
use ucma::net::{Config, Connection, SetupTimes};

use crate::endpoint::Endpoint;
use crate::failure::{Failure, Result};
use crate::output::{BOLD, Output};
use crate::{interrupt, units};

/// After an interrupt, the time for the exchange in progress to end by itself.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How long to wait for the connection, and then for each answer
    #[arg(short, long, value_name = "TIME", default_value = "10s", value_parser = units::parse_nonzero_time)]
    pub timeout: Duration,
    /// Connect from this address, and so through its device
    #[arg(long, value_name = "ADDRESS", value_parser = Endpoint::parse_source, conflicts_with = "listen")]
    pub source: Option<SocketAddr>,
}

impl Options {
    pub fn config(&self) -> Config {
        let config = Config::new().connect_timeout(self.timeout).io_timeout(self.timeout);
        self.source.into_iter().fold(config, Config::local_addr)
    }

    /// A listener waits as long as a client likes between rounds, but not for a host that is gone.
    pub fn listener_config(&self) -> Config {
        Config::new().connect_timeout(self.timeout).keep_alive(self.timeout)
    }
}

/// A connection that an interrupt ends.
pub struct Client {
    pub connection: Arc<Connection>,
    _closer: interrupt::Guard,
}

impl Client {
    /// `command` is the one that the peer should be running.
    pub fn connect(command: &str, target: String, config: Config) -> Result<Self> {
        let outcome = interrupt::abandonable(move || Connection::connect_with(target, &config))?;
        let connection = Arc::new(outcome.map_err(|error| {
            match error.kind() {
                ErrorKind::ConnectionRefused => Failure::from(error)
                    .hint(format!("run `ucma {command} --listen` on the peer, with the same port")),
                ErrorKind::TimedOut | ErrorKind::Unreachable => {
                    Failure::from(error).hint("run `ucma doctor HOST` at each end, naming the other")
                }
                _ => error.into(),
            }
        })?);
        Ok(Self { _closer: interrupt::close_after(GRACE, &connection), connection })
    }

    pub fn announce(&self, output: Output) {
        let (local, peer) =
            (self.connection.local_addr().to_string(), self.connection.peer_addr().to_string());
        let device = self.connection.protection_domain().device().name();
        let mut text = format!("connected to {BOLD}{peer}{BOLD:#} from {local} on {device}");
        let mut setup = Value::Null;
        for (step, time) in self.connection.setup_times().into_iter().flat_map(named_steps) {
            text += &format!("\n  {:<16}{:>9}", step.replace('_', " "), units::time(time));
            setup[step] = units::micros(time).into();
        }
        output.record(
            "connected",
            json!({ "local": local, "peer": peer, "device": device, "setup_us": setup }),
            text,
        );
    }
}

pub fn named_steps(times: &SetupTimes) -> impl Iterator<Item = (&'static str, Duration)> {
    times.steps().map(|(step, time)| (step.name(), time)).chain([("total", times.total())])
}
