//! `ucma ping`.

pub mod protocol;

use std::time::Duration;

use serde_json::json;
use ucma::net::{Connection, Incoming};

use crate::client::{self, Client};
use crate::endpoint::Endpoint;
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::server::{self, Server};
use crate::timings::{self, Timings};
use crate::{interrupt, units};

// Both are rping's.
const PORT: u16 = 7174;
const SIZE: usize = 64;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "ucma ping [OPTIONS] <HOST[:PORT]>\n       ucma ping [OPTIONS] --listen [<ADDRESS:PORT>]"
)]
pub struct Args {
    /// The listener: a name, 192.0.2.1, [2001:db8::1]:7174 or fe80::1%eth0. The default port is 7174
    #[arg(value_name = "HOST[:PORT]", value_parser = Endpoint::parse_peer, required_unless_present = "listen")]
    peer: Option<Endpoint>,
    /// Wait for clients. The default is every address, and port 7174; port 0 takes any free one
    #[arg(short, long, value_name = "ADDRESS:PORT", value_parser = Endpoint::parse_local)]
    #[arg(num_args = 0..=1, default_missing_value = "*", conflicts_with = "peer")]
    listen: Option<Endpoint>,
    /// Stop after this many rounds. A listener ends after one client, which must make at least this many
    #[arg(short, long, value_name = "N", value_parser = units::parse_count)]
    count: Option<u64>,
    /// The bytes of each round, such as 100 or 4K [default: 64]. For a listener, the most that it allows
    #[arg(short, long, value_name = "BYTES", value_parser = units::parse_size)]
    size: Option<usize>,
    /// The pause between rounds, such as 200ms [default: 1s, or none with --count]
    #[arg(short, long, value_name = "TIME", value_parser = units::parse_time, conflicts_with = "listen")]
    interval: Option<Duration>,
    /// Leave out the line for each round
    #[arg(short, long, conflicts_with = "listen")]
    quiet: bool,
    #[command(flatten)]
    options: client::Options,
}

pub fn run(args: &Args, output: Output) -> Result {
    interrupt::catch()?;
    match (&args.listen, &args.peer) {
        (Some(local), _) => listen(local, args, output),
        (None, Some(peer)) => ping(peer, args, output),
        (None, None) => unreachable!("the parser requires one of them"),
    }
}

fn ping(peer: &Endpoint, args: &Args, output: Output) -> Result {
    let config = protocol::configure(args.options.config());
    let client = Client::connect("ping", peer.with_default_port(PORT), config)?;
    client.announce(output);

    let (size, mut times) = (args.size.unwrap_or(SIZE), Timings::new());
    let outcome = exchange(&client.connection, size, args, &mut times, output).map_err(interrupt::explain);
    let rounds = times.count();
    let table = timings::table([("round trip", &times)]);
    output.record(
        "ping_summary",
        json!({ "rounds": rounds, "bytes": size, "round_trip_us": times.to_json() }),
        format!(
            "{} of {} came back intact{table}",
            units::counted(rounds, "round"),
            units::size(size as u64)
        ),
    );
    let closed = client.connection.close();
    match outcome {
        // Without a count, that is how a ping ends.
        Err(failure) if failure.exit == Exit::Interrupted && args.count.is_none() && rounds > 0 => Ok(()),
        Err(failure) if failure.exit == Exit::Peer && rounds == 0 && size > SIZE => {
            Err(failure.hint(format!("the listener may not allow this size; `rping -s` needs `-S {size}`")))
        }
        outcome => outcome.and(closed.map_err(Failure::from)),
    }
}

fn exchange(
    connection: &Connection,
    size: usize,
    args: &Args,
    times: &mut Timings,
    output: Output,
) -> Result {
    let pause = args.interval.unwrap_or(Duration::from_secs(args.count.is_none().into()));
    let pinger = protocol::Pinger::new(connection, size)?;
    for round in 1..=args.count.unwrap_or(u64::MAX) {
        if round > 1 {
            interrupt::sleep(pause);
        }
        if interrupt::has_come() {
            return Err(Failure::interrupted());
        }
        let time = pinger.round(round)?;
        times.add(time);
        if !args.quiet {
            let fields = json!({ "round": round, "bytes": size, "round_trip_us": units::micros(time) });
            let text = format!("round {round}: {} in {}", units::size(size as u64), units::time(time));
            output.record("round", fields, text);
        }
    }
    Ok(())
}

fn listen(local: &Endpoint, args: &Args, output: Output) -> Result {
    let config = protocol::configure(args.options.listener_config());
    let server = Server::bind(local, PORT, &config, output)?;
    let serve = |incoming: Incoming| {
        let (peer, mut rounds) = (incoming.peer_addr(), 0);
        let max_size = args.size.unwrap_or(units::MAX_SIZE);
        let answered =
            server::accept(incoming, &config, |client| protocol::answer(client, max_size, &mut rounds));
        let outcome = answered.and_then(|()| match args.count {
            Some(count) if rounds < count => {
                Err(Failure::new(Exit::Peer, format!("the client left after {rounds} of {count} rounds")))
            }
            _ => Ok(()),
        });
        server.report(peer, json!({ "rounds": rounds }), &units::counted(rounds, "round"), &outcome);
        outcome
    };
    match args.count {
        Some(_) => server.serve_one(serve),
        None => server.serve_all(|incoming| drop(serve(incoming))),
    }
}
