//! The workloads of `cargo xtask bench`, run as `ucma-bench WORKLOAD ADDRESS NUMBER...`.
//!
//! Each prints lines of a name and a number. Their peers, which do the same work in C, are in `c/`.

mod connect;
mod figures;
mod flood;
mod grpc;
mod ids;
mod items;
mod messages;
mod net;
mod pair;
mod peers;
mod rails;
mod stream;
mod timers;
mod transfer;

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use figures::Figures;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use testkit::CountingAllocator;
use ucma::Address;
use ucma::net::{Config, Protocol};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// For waits that are not what is measured.
const TIMEOUT: Duration = Duration::from_secs(60);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> Result {
    let words: Vec<_> = env::args().skip(1).collect();
    let [workload, ip, numbers @ ..] = words.as_slice() else {
        return Err("usage: ucma-bench WORKLOAD ADDRESS NUMBER...".into());
    };
    let ip: IpAddr = ip.parse()?;
    let local = Address::from(SocketAddr::new(ip, 0));
    let numbers = numbers.iter().map(|number| Ok(number.parse()?)).collect::<Result<Vec<usize>>>()?;
    // Each connection has a descriptor.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let figures = match (workload.as_str(), numbers.as_slice()) {
        ("connect", &[in_flight, count]) => connect::churn(local, in_flight, count),
        ("pool", &[in_flight, count]) => net::pool(local, Config::new(), in_flight, count),
        ("plain-pool", &[in_flight, count]) => {
            net::pool(local, Config::new().protocol(Protocol::Plain), in_flight, count)
        }
        ("connect-many", &[parallelism, count]) => net::connect_many(local, parallelism, count),
        ("peers", &[count, is_shared]) => peers::hold(local, count, is_shared != 0),
        ("peers-server", &[is_shared]) => peers::serve(local, is_shared != 0),
        ("memory", &[count]) => ids::memory(local, count),
        ("idle", &[count]) => ids::idle(count),
        ("unfetched", &[count]) => ids::unfetched(ip, count),
        ("send", &[size, count]) => transfer::round_trips(local, size, count),
        ("write", &[size, count]) => transfer::writes(local, size, count),
        ("scatter", &[size, count]) => transfer::scattered_blocks(local, size, count),
        ("message-round-trip", &[size, count]) => messages::round_trips(local, size, count),
        ("flood-tail", &[size, count]) => flood::tail(local, size, count),
        (name, &[size, count]) if name.starts_with("flood-") => {
            flood::through(&name["flood-".len()..], local, size, count)
        }
        ("grpc", &[size, count, is_rdma]) => grpc::calls(ip, size, count, is_rdma != 0),
        ("copying-write", &[size, count]) => messages::copies(local, size, count, false),
        ("copying-read", &[size, count]) => messages::copies(local, size, count, true),
        ("connection-write", &[size, count]) => messages::writes(local, size, count),

        ("rails-blocks", &[size, count]) => rails::blocks(ip, size, count),
        ("rails-small", &[size, count]) => rails::small(ip, size, count),
        ("rails-peers", &[count]) => rails::peers(ip, count),
        ("rails-limited", &[len, cut_after, ref rates @ ..]) => rails::limited(len, cut_after, rates),
        ("count-single-writes", &[rounds]) => items::single_writes(local, rounds),
        ("count-batched-writes", &[rounds]) => items::batched_writes(local, rounds),
        ("count-messages", &[rounds]) => items::messages(local, rounds),
        ("count-flood", &[rounds]) => items::flood(local, rounds),
        ("count-stream", &[rounds]) => items::stream(local, rounds),
        ("stream", &[size, count, turns]) => stream::ours(ip, stream::Run { size, count, turns }),
        ("stream-peer", &[port, size, count, turns]) => {
            stream::serve(ip, port, stream::Run { size, count, turns })
        }
        ("rstream", &[size, count, turns]) => stream::stock(ip, stream::Run { size, count, turns }),
        ("allocations", &[count]) => transfer::allocations(local, count),
        ("unanswered-disconnect", &[deadline]) => timers::unanswered_disconnect(local, deadline),
        ("unanswered-request", &[deadline]) => timers::unanswered_request(local, deadline),
        ("late-receive", &[delay]) => timers::late_receive(local, delay),
        ("burst", &[count]) => timers::burst(local, count),
        _ => Err(format!("there is no workload {workload:?} that takes {} numbers", numbers.len()).into()),
    };
    figures.map(Figures::print)
}
