//! The list of scenarios, each a client and the server that answers it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Incoming};
use ucma_transfer::RailStats;

use super::dialogue::{ask_port, drain, echo_messages, tell};
use super::exclusion::{self, Measure};
use super::{driver, lifetime, memory, messages, rails, stream};
use crate::failure::{Exit, Failure, Result};
use crate::server;

/// Starts the private data of a request, before the scenario's number, and of an answer.
const GREETING: &[u8] = b"ucma selftest 1\n";
const REJECTION: &[u8] = b"rejected, as the scenario asks";

/// A scenario's place is its number in a request, so new ones come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Connect,
    Reject,
    Messages,
    ReadsAndWrites,
    Stream,
    Pool,
    KeepAlive,
    Rails,
    LongMessage,
    FullWindow,
    Packing,
    SharedQueues,
    Batches,
    KilledPeer,
    Fence,
    Revocation,
    Endings,
    Delivery,
    ReadDepths,
    Solicited,
}

/// How a scenario has ended, if not in a failure.
#[derive(Clone, Debug)]
pub enum Finding {
    Passed,
    Skipped(&'static str),
    /// They have yet to be judged.
    Rails(Vec<RailStats>),
}

/// Where a client finds its listener.
#[derive(Clone, Debug)]
pub struct Route {
    pub listener: SocketAddr,
    pub config: Config,
    pub timeout: Duration,
    /// This end's addresses for rails. Empty for all.
    pub rails: Vec<IpAddr>,
}

impl Scenario {
    /// With their names, in the order of their numbers.
    const NAMED: [(Self, &str); 20] = [
        (Self::Connect, "connect"),
        (Self::Reject, "reject"),
        (Self::Messages, "messages"),
        (Self::ReadsAndWrites, "reads_and_writes"),
        (Self::Stream, "stream"),
        (Self::Pool, "pool"),
        (Self::KeepAlive, "keep_alive"),
        (Self::Rails, "rails"),
        (Self::LongMessage, "long_message"),
        (Self::FullWindow, "full_window"),
        (Self::Packing, "packing"),
        (Self::SharedQueues, "shared_queues"),
        (Self::Batches, "batches"),
        (Self::KilledPeer, "killed_peer"),
        (Self::Fence, "fence"),
        (Self::Revocation, "revocation"),
        (Self::Endings, "endings"),
        (Self::Delivery, "delivery"),
        (Self::ReadDepths, "read_depths"),
        (Self::Solicited, "solicited"),
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::NAMED.into_iter().map(|(scenario, _)| scenario)
    }

    pub fn name(self) -> &'static str {
        Self::NAMED[self as usize].1
    }

    pub fn parse(name: &str) -> Result<Self, String> {
        let expected = || format!("expected one of {}", Self::NAMED.map(|(_, name)| name).join(", "));
        Self::all().find(|scenario| scenario.name() == name).ok_or_else(expected)
    }

    /// The one that a client asks for.
    pub fn requested(incoming: &Incoming) -> Result<Self> {
        let number = incoming.private_data().strip_prefix(GREETING).and_then(<[u8]>::first);
        let &number = number
            .ok_or_else(|| Failure::new(Exit::Data, "this is `ucma selftest`, and the client is not"))?;
        let unknown = || Failure::new(Exit::Data, "the listener's `ucma` is too old for this scenario");
        Self::all().nth(number.into()).ok_or_else(unknown)
    }

    /// Plays the client.
    pub fn run(self, route: &Route) -> Result<Finding> {
        let Route { config, timeout, .. } = route;
        let connect = |config: &Config| self.connect(route, config);
        let exclude = |measures| {
            let is_tried = exclusion::intrude(&connect(config)?, route.listener, measures, *timeout)?;
            Ok(if is_tried {
                Finding::Passed
            } else {
                Finding::Skipped("nothing relies on it with this driver")
            })
        };
        let outcome = match self {
            Self::Connect => Ok(connect(config)?.close()?),
            Self::Reject => be_rejected(route),
            Self::Messages => messages::exchange(&connect(config)?),
            Self::ReadsAndWrites => memory::write_and_read(&connect(config)?),
            Self::Stream => stream::send(&connect(config)?, route.listener, config),
            Self::Pool => lifetime::reuse(connect, config, *timeout),
            Self::KeepAlive => lifetime::stay_idle(connect, config, *timeout),
            Self::Rails => return use_rails(&connect(config)?, route).map(Finding::Rails),
            Self::LongMessage => messages::send_long(&connect(config)?),
            Self::FullWindow => messages::fill_window(&connect(config)?, route.listener, config),
            Self::Packing => messages::send_many(&connect(config)?),
            Self::SharedQueues => messages::share_queues(&connect(config)?, route.listener, config),
            Self::Batches => memory::scatter_and_gather(&connect(config)?, *timeout),
            Self::KilledPeer => lifetime::survive(&connect(config)?),
            Self::Fence | Self::Revocation | Self::Endings => return exclude(self.measures()),
            Self::Delivery => {
                let patient = config.clone().close_timeout(*timeout);
                messages::send_and_leave(&connect(config)?, route.listener, &patient)
            }
            Self::ReadDepths => driver::offer_read_depths(connect, config),
            Self::Solicited => driver::await_solicited(&connect(config)?, route.listener, *timeout),
        };
        outcome.map(|()| Finding::Passed)
    }

    /// Plays the server.
    pub fn answer(self, incoming: Incoming, config: &Config, timeout: Duration, own: &[IpAddr]) -> Result {
        if self == Self::Reject {
            return incoming.reject(REJECTION).map_err(|refusal| refusal.error().clone().into());
        }
        let mut answer = config.clone().private_data(GREETING);
        if self == Self::ReadDepths {
            answer = driver::matching_read_depths(answer);
        }
        server::accept(incoming, &answer, |connection| match self {
            Self::Connect | Self::Reject | Self::Messages | Self::Pool | Self::LongMessage => {
                echo_messages(connection)
            }
            Self::ReadsAndWrites | Self::Batches => memory::offer(connection),
            Self::Stream => stream::echo(connection, config, timeout),
            Self::KeepAlive => tell(connection, b"").and_then(|()| drain(connection)),
            Self::Rails => {
                rails::reverse(connection, own, timeout, |port| tell(connection, &port.to_be_bytes()))?;
                drain(connection)
            }
            Self::FullWindow => messages::echo_when_told(connection, config, timeout),
            Self::Packing => messages::digest_many(connection),
            Self::SharedQueues => messages::echo_in_turn(connection, config, timeout),
            Self::KilledPeer => lifetime::die(connection),
            Self::Fence | Self::Revocation | Self::Endings => {
                exclusion::defend(connection, config, self.measures(), timeout)
            }
            Self::Delivery => messages::digest_after_the_end(connection, config, timeout),
            Self::ReadDepths => driver::tell_read_depths(connection),
            Self::Solicited => driver::solicit(connection, config, timeout),
        })
    }

    fn measures(self) -> &'static [Measure] {
        match self {
            Self::Fence => &[Measure::Fence],
            Self::Revocation => &[Measure::Revocation],
            _ => &[Measure::Close, Measure::Drop, Measure::Abort],
        }
    }

    fn request(self, route: &Route, config: &Config) -> ucma::Result<Connection> {
        let request = [GREETING, &[self as u8]].concat();
        Connection::connect_with(route.listener, &config.clone().private_data(request))
    }

    fn connect(self, route: &Route, config: &Config) -> Result<Connection> {
        let connection = self.request(route, config)?;
        if !connection.peer_private_data().starts_with(GREETING) {
            return Err(Failure::new(Exit::Data, "the listener is not `ucma selftest`"));
        }
        Ok(connection)
    }
}

fn be_rejected(route: &Route) -> Result {
    match Scenario::Reject.request(route, &route.config) {
        Ok(_) => Err(Failure::new(Exit::Data, "the connection was accepted")),
        Err(error) if error.kind() == ErrorKind::Rejected && error.private_data().starts_with(REJECTION) => {
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}

fn use_rails(connection: &Connection, route: &Route) -> Result<Vec<RailStats>> {
    let listener = ask_port(connection, route.listener)?;
    let tried = rails::exercise(connection, listener, &route.rails, route.timeout)?;
    connection.close()?;
    Ok(tried)
}
