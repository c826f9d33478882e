//! `ucma bench`.

mod budget;
mod listener;
mod protocol;
mod setup;
mod transfer;

use std::time::Duration;

use serde_json::json;

use crate::client::{self, Client};
use crate::endpoint::Endpoint;
use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::{choice, interrupt, units};
use budget::Budget;
use protocol::{Request, Test};

const PORT: u16 = 7175;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "ucma bench [OPTIONS] <HOST[:PORT]>\n       ucma bench [OPTIONS] --listen [<ADDRESS:PORT>]"
)]
pub struct Args {
    /// The listener: a name, 192.0.2.1, [2001:db8::1]:7175 or fe80::1%eth0. The default port is 7175
    #[arg(value_name = "HOST[:PORT]", value_parser = Endpoint::parse_peer, required_unless_present = "listen")]
    peer: Option<Endpoint>,
    /// Serve clients until Ctrl-C. The default is every address, and port 7175; port 0 takes any free one
    #[arg(short, long, value_name = "ADDRESS:PORT", value_parser = Endpoint::parse_local)]
    #[arg(num_args = 0..=1, default_missing_value = "*")]
    #[arg(conflicts_with_all = ["peer", "tests", "duration", "count", "size", "parallel", "depth", "busy_poll"])]
    listen: Option<Endpoint>,
    /// What to measure, separated by commas
    #[arg(long = "test", value_name = "TEST", value_delimiter = ',', value_parser = choice::of::<Test>())]
    #[arg(default_value = "setup,latency,write,read")]
    tests: Vec<Test>,
    /// How long each test runs
    #[arg(short, long, value_name = "TIME", default_value = "3s", value_parser = units::parse_nonzero_time)]
    duration: Duration,
    /// Run each test for this many connections or operations instead
    #[arg(short, long, value_name = "N", value_parser = units::parse_count, conflicts_with = "duration")]
    count: Option<u64>,
    /// The bytes of each operation, such as 100 or 1M [default: 64 for latency, 64K for write and read]
    #[arg(short, long, value_name = "BYTES", value_parser = units::parse_size)]
    size: Option<usize>,
    /// How many connections are set up at a time
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::parse_width)]
    parallel: u32,
    /// How many writes or reads are in flight
    #[arg(long, value_name = "N", default_value = "16", value_parser = units::parse_width)]
    depth: u32,
    /// Spin instead of sleeping for completions, at both ends
    #[arg(long)]
    busy_poll: bool,
    #[command(flatten)]
    options: client::Options,
}

pub fn run(args: &Args, output: Output) -> Result {
    interrupt::catch()?;
    match (&args.listen, &args.peer) {
        (Some(local), _) => listener::run(local, &args.options.listener_config(), output),
        (None, Some(peer)) => measure_all(peer, args, output).map_err(interrupt::explain),
        (None, None) => unreachable!("the parser requires one of them"),
    }
}

fn measure_all(peer: &Endpoint, args: &Args, output: Output) -> Result {
    let mut target = peer.with_default_port(PORT);
    for (index, &test) in args.tests.iter().enumerate() {
        let size = args.size.unwrap_or(if test == Test::Latency { 64 } else { 64 << 10 });
        let request = Request { test, size, busy_poll: args.busy_poll, is_repeat: false };
        let config = |request: Request| {
            request.configure(args.options.config()).queue_depth(args.depth).private_data(request.encode())
        };
        let client = Client::connect("bench", target, config(request))?;
        let connection = &*client.connection;
        let remote = protocol::decode_reply(connection.peer_private_data())?;
        if index == 0 {
            client.announce(output);
        }
        // A name may have several addresses, and all tests should measure the same one.
        target = connection.peer_addr().to_string();

        let budget = || Budget::start(test.name(), args.count, args.duration, output);
        match test {
            // Meanwhile `client` keeps the devices of both ends open, as any busy program would.
            Test::Setup => {
                let config = config(Request { is_repeat: true, ..request });
                setup::measure(connection.peer_addr(), &config, args.parallel, budget(), output)?;
            }
            Test::Latency => transfer::latency(connection, size, budget, output)?,
            Test::Write | Test::Read => {
                transfer::bandwidth(connection, request, remote, args.depth, budget, output)?
            }
        }
        connection.close()?;
        if interrupt::has_come() {
            return Err(Failure::interrupted());
        }
    }
    Ok(())
}

/// The fields that every test's result has, and its rate.
fn rate(count: u64, elapsed: Duration) -> (serde_json::Value, f64) {
    let per_second = count as f64 / elapsed.as_secs_f64().max(f64::MIN_POSITIVE);
    (json!({ "count": count, "elapsed_us": units::micros(elapsed), "per_second": per_second }), per_second)
}
