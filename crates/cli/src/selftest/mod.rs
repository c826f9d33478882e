//! `ucma selftest`.

mod dialogue;
mod driver;
mod exclusion;
mod intruder;
mod lifetime;
mod memory;
mod messages;
mod rails;
mod report;
mod scenarios;
mod stream;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use ucma::cm::{self, Interface};
use ucma::net::{Config, Incoming, Listener};
use ucma::verbs::Device;

use crate::endpoint::{Endpoint, is_link_local};
use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::server::{self, Server};
use crate::{client, interrupt, inventory, units};
use report::Report;
use scenarios::{Finding, Route, Scenario};

const PORT: u16 = 7176;

#[derive(Debug, clap::Args)]
#[command(
    override_usage = "ucma selftest [OPTIONS] [HOST[:PORT]]\n       ucma selftest [OPTIONS] --listen [<ADDRESS:PORT>]"
)]
pub struct Args {
    /// A listener on another host; the default port is 7176. Without one, each port connects to itself
    #[arg(value_name = "HOST[:PORT]", value_parser = Endpoint::parse_peer)]
    peer: Option<Endpoint>,
    /// Serve clients until Ctrl-C. The default is every address, and port 7176; port 0 takes any free one
    #[arg(short, long, value_name = "ADDRESS:PORT", value_parser = Endpoint::parse_local)]
    #[arg(num_args = 0..=1, default_missing_value = "*", conflicts_with = "peer")]
    listen: Option<Endpoint>,
    /// Test only this device, against itself
    #[arg(long, value_name = "NAME", value_parser = units::parse_name)]
    #[arg(conflicts_with_all = ["peer", "listen", "source"])]
    device: Option<String>,
    /// This end's addresses to try as rails to the other host; the default is all that have an RDMA device
    #[arg(long, value_name = "IP,IP", value_parser = ucma_transfer::parse_rails, conflicts_with = "device")]
    rails: Option<std::vec::Vec<IpAddr>>,
    /// Run only these scenarios
    #[arg(long, value_name = "NAME,NAME", value_parser = Scenario::parse, value_delimiter = ',', conflicts_with = "listen")]
    only: Vec<Scenario>,
    #[command(flatten)]
    options: client::Options,
}

pub fn run(args: &Args, output: Output) -> Result {
    interrupt::catch()?;
    let rails = args.rails.clone().unwrap_or_default();
    if let Some(local) = &args.listen {
        return listen(local, &args.options, &rails, output);
    }
    if args.peer.is_none() && args.rails.is_some() {
        return Err(Failure::new(Exit::Usage, "--rails needs a HOST or --listen"));
    }
    if args.peer.is_none() && args.options.source.is_some() {
        return Err(Failure::new(Exit::Usage, "--source needs a HOST; to test one device, use --device"));
    }
    let names = match &args.device {
        Some(name) => vec![Device::open_by_name(name)?.name().to_owned()],
        None => Device::list()?.iter().map(|device| device.name().to_owned()).collect(),
    };
    if names.is_empty() {
        return Err(
            Failure::new(Exit::Host, "this host has no RDMA device").hint("`ucma doctor` says what to do")
        );
    }
    let mut report = Report::start(output);
    let interfaces = cm::interfaces()?;
    for name in &names {
        let opened = Device::open_by_name(name).map_err(Failure::from);
        match (opened.and_then(|device| report.describe(&device).map(|()| device)), &args.peer) {
            (Ok(device), None) => test_ports(&device, &interfaces, args, &mut report)?,
            (Err(failure), None) => report.verdict(name, Scenario::Connect, Err(failure), Duration::ZERO),
            // The way to the peer may lead through another.
            (_, Some(_)) => {}
        }
    }
    if let Some(peer) = &args.peer {
        test_peer(peer, args, &rails, &mut report)?;
    }
    report.finish()
}

fn listen(local: &Endpoint, options: &client::Options, rails: &[IpAddr], output: Output) -> Result {
    let config = options.listener_config();
    let server = Server::bind(local, PORT, &config, output)?;
    server.serve_all(|incoming| {
        let peer = incoming.peer_addr();
        let name = Scenario::requested(&incoming).ok().map(Scenario::name);
        let outcome = answer(incoming, &config, options.timeout, rails);
        server.report(peer, json!({ "scenario": name }), name.unwrap_or("not served"), &outcome);
    })
}

fn answer(incoming: Incoming, config: &Config, timeout: Duration, rails: &[IpAddr]) -> Result {
    match Scenario::requested(&incoming) {
        Ok(scenario) => scenario.answer(incoming, config, timeout, rails),
        Err(failure) => Err(server::reject(incoming, failure)),
    }
}

fn test_peer(peer: &Endpoint, args: &Args, rails: &[IpAddr], report: &mut Report) -> Result {
    let options = &args.options;
    let route = |listener| Route {
        listener,
        config: options.config(),
        timeout: options.timeout,
        rails: rails.to_vec(),
    };
    let mut routes: Vec<_> = peer.look_up(PORT)?.into_iter().map(route).collect();
    // A name may have several addresses, and all scenarios should use the same one.
    let route = interrupt::abandonable(move || {
        let answers = |route: &Route| routes.len() == 1 || Scenario::Connect.run(route).is_ok();
        let best = routes.iter().position(answers).unwrap_or(0);
        routes.swap_remove(best)
    })?;
    run_all(&route.listener.to_string(), &args.only, report, move |scenario| {
        scenario.run(&route).map_err(|failure| match (scenario, failure.exit) {
            (Scenario::Connect, Exit::Peer) => failure.hint("run `ucma selftest --listen` on the peer"),
            _ => failure,
        })
    })
}

fn test_ports(device: &Device, all: &[Interface], args: &Args, report: &mut Report) -> Result {
    let served = inventory::served_by(device, all);
    for port in inventory::ports(device)? {
        let subject = format!("{}/{}", device.name(), port.number);
        let own = served.iter().filter(|interface| interface.device.port() == port.number);
        let addresses = own.map(|interface| interface.address);
        match addresses.min_by_key(|address| (is_link_local(*address), address.is_ipv6())) {
            _ if !port.is_active() => report.skip(&subject, Scenario::Connect, "the port is not active"),
            None => report.skip(&subject, Scenario::Connect, "the port has no IP address"),
            Some(address) => {
                let (config, timeout) = (args.options.config(), args.options.timeout);
                run_all(&subject, &args.only, report, move |scenario| {
                    run_alone(scenario, address, &config, timeout)
                })?;
            }
        }
    }
    Ok(())
}

/// Fails only when interrupted.
fn run_all(
    subject: &str,
    only: &[Scenario],
    report: &mut Report,
    run: impl Fn(Scenario) -> Result<Finding> + Send + Sync + 'static,
) -> Result {
    let run = Arc::new(run);
    let mut connects = true;
    for scenario in Scenario::all().filter(|scenario| only.is_empty() || only.contains(scenario)) {
        if !connects {
            report.skip(subject, scenario, "no connection was made");
            continue;
        }
        let (run, started) = (Arc::clone(&run), Instant::now());
        let outcome = interrupt::abandonable(move || run(scenario))?;
        if interrupt::has_come() {
            return Err(Failure::interrupted());
        }
        connects = scenario != Scenario::Connect || outcome.is_ok();
        match outcome {
            Ok(Finding::Skipped(reason)) => report.excuse(subject, scenario, reason),
            Ok(Finding::Rails(tried)) => {
                report.verdict(subject, scenario, rails::judge(&tried), started.elapsed());
                report.list_rails(&tried);
            }
            outcome => report.verdict(subject, scenario, outcome.map(drop), started.elapsed()),
        }
    }
    Ok(())
}

/// Plays both ends, from and to one address, so that nothing leaves this host.
fn run_alone(scenario: Scenario, address: SocketAddr, config: &Config, timeout: Duration) -> Result<Finding> {
    let listener = Listener::bind_with(address, config)?;
    let mut route =
        Route { listener: address, config: config.clone().local_addr(address), timeout, rails: Vec::new() };
    route.listener.set_port(listener.local_addr().port());

    let (failed, failures) = mpsc::channel();
    let serve = || {
        while let Ok(incoming) = listener.next() {
            let _ = answer(incoming, config, timeout, &[]).map_err(|failure| failed.send(failure));
        }
    };
    let client = thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, serve)?;
        let outcome = scenario.run(&route);
        listener.shutdown();
        outcome
    });
    match (client, failures.try_recv().ok()) {
        (client, None) => client,
        // The client saw only a rejection or a disconnect, if anything.
        (Ok(_) | Err(Failure { exit: Exit::Peer, .. }), Some(server)) if server.exit != Exit::Peer => {
            Err(at_the_listener(server))
        }
        (client, Some(server)) => client.and(Err(at_the_listener(server))),
    }
}

fn at_the_listener(failure: Failure) -> Failure {
    Failure { message: format!("at the listener: {}", failure.message), ..failure }
}
