//! Races and faults on the real kernel. `cargo xtask stress` runs it in the guest.
//!
//! Three threads take RoCE handshakes to a random step, migrate ids, and drop them while an event is on its way.
//! Four threads fetch those events and check each one. Six more make `net` connections over RoCE and iWARP,
//! within the process and with another, and compare echoed data. Meanwhile packets are lost, delayed and
//! duplicated, the other process is killed, devices are removed and added, descriptors run out, and signals
//! interrupt every thread.
//!
//! Before that, on both transports, [`traffic`] checks data of every kind over a bad link, and [`siege`] tries a server
//! under limits.
//!
//! The link's queueing discipline stays in place throughout. Adding or removing one under traffic can put
//! Soft-RoCE's management queue pair into its error state on Linux 6.12, and no handshake works after that.
//!
//! A step that takes three minutes counts as a hang. Afterwards every server must answer again. The kernel's
//! ids, queue pairs, completion queues, regions and protection domains, and the process's threads and
//! descriptors, must be back where they began, and the heap within 16 KiB. The kernel's log must show no
//! warning, no oops, and no destroy that took ten seconds.

mod connections;
mod faults;
mod fetchers;
mod leaks;
mod races;
mod siege;
mod tally;
mod traffic;

use std::process::{self, Command};
use std::time::Instant;
use std::{env, panic, thread};

use clap::Parser;
use testkit::{CountingAllocator, Fabric, KernelLog, Rng, ScratchDevice, free_port};
use ucma::verbs::Device;

use self::connections::{Server, Targets};
use self::faults::{Fault, Faults, Rig};
use self::fetchers::Channels;
use self::leaks::Holdings;
use self::tally::{CONNECTIONS, DESTROYS, Tally, VAGUE_ERRORS};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const RACERS: usize = 3;
const CLIENTS: usize = 6;

/// Destroys ids against their events and makes connections, under faults, and then looks for leaks.
/// UCMA_SEED repeats a run's choices, though not its timing.
#[derive(Debug, Parser)]
struct Args {
    #[command(flatten)]
    goals: Goals,
    /// The faults to cause [default: all]
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Be the peer that gets killed: serve on the first port, and dial the second
    #[arg(long, hide = true, num_args = 2)]
    peer: Vec<u16>,
    /// Be the server under limits
    #[arg(long, hide = true)]
    besieged: Option<String>,
    /// How many KiB to move in each way, over a link with delay and loss
    #[arg(long, default_value_t = 8192)]
    traffic: usize,
    /// How many clients flood the server under limits, and how many stall
    #[arg(long, default_value_t = 30)]
    besiegers: usize,
    /// How many new clients it must serve meanwhile
    #[arg(long, default_value_t = 100)]
    visitors: usize,
}

#[derive(Clone, Copy, Debug, clap::Args)]
struct Goals {
    /// How many ids to drop while an event is on its way to them
    #[arg(long, default_value_t = 100_000)]
    destroys: u64,
    /// How many connections must exchange checked data
    #[arg(long, default_value_t = 20_000)]
    connections: u64,
    /// Stop after this long, even if short of those counts
    #[arg(long)]
    seconds: Option<u64>,
}

fn main() {
    let args = Args::parse();
    testkit::require_guest();
    // Otherwise the other threads would wait for the one that failed.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        eprint!("{}", tally::stuck_threads());
        process::exit(1);
    }));
    let mut rng = testkit::rng();
    if let [own_port, other_port] = args.peer[..] {
        connections::be_peer(own_port, other_port, rng);
    }

    if let Some(address) = &args.besieged {
        siege::serve(address);
    }
    let mut logs = [KernelLog::mark(), KernelLog::mark()];
    let rig = Rig::new();
    let fabrics = [Fabric::roce(), Fabric::iwarp()];
    // It checks its server for leaks. Its many clients fill this process's bounded caches, so it comes first.
    fabrics.into_iter().for_each(|fabric| siege::lay(fabric, args.besiegers, args.visitors));
    // What is built once, on first use, is no leak.
    storm(&rig, &[], Goals { destroys: 50, connections: 20, seconds: None }, &mut rng);
    let before = Holdings::now();
    for fabric in fabrics {
        rig.impaired(fabric, traffic::LINK, || traffic::check(fabric, args.traffic << 10, &mut rng));
    }
    let faults = if args.faults.is_empty() { clap::ValueEnum::value_variants() } else { &args.faults[..] };
    let start = Instant::now();
    let summary = storm(&rig, faults, args.goals, &mut rng);
    println!("After {:.0?}:\n{summary}", start.elapsed());
    let vague_errors = summary.get(VAGUE_ERRORS);
    drop(summary);
    before.assert_restored();
    logs[0].assert_clean();
    let is_slow_destroy = |message: &String| message.contains("cm_destroy_id_wait_timeout");
    assert_eq!(logs[1].messages().into_iter().find(is_slow_destroy), None, "a destroy blocked in the kernel");
    assert_eq!(vague_errors, 0, "errors that blame the caller, or name no cause");
    println!("No hang, crash, leak or misdelivered event, and the kernel's log is clean.");
}

/// Runs until both goals are met and each fault has struck.
fn storm(rig: &Rig, faults: &[Fault], goals: Goals, rng: &mut Rng) -> Tally {
    // Opening a device costs more than a connection, and the removable ones exercise that.
    let _devices = connections::lasting().map(|fabric| Device::open_by_name(fabric.device).unwrap());
    // Before the peer starts, which dials at once.
    let idle = testkit::Resources::current();

    let (tally, channels) = (Tally::default(), Channels::open());
    let (server, peer_port) = (Server::bind(0), free_port());
    let mut peer = Command::new(env::current_exe().expect("a program has a path"));
    peer.args(["--peer", &peer_port.to_string(), &server.port().to_string()]);
    let mut saboteur = Faults::new(faults, rig, peer, rng.fork());
    let targets =
        Targets::new(server.port(), Some(peer_port), &rig.removable.each_ref().map(ScratchDevice::fabric));
    let (steady, unsteady) = (Fabric::roce(), rig.removable[0].fabric());

    let start = Instant::now();

    thread::scope(|services| {
        channels.spawn_fetchers(services, &tally);
        server.spawn_workers(services, &tally);
        thread::scope(|work| {
            let (tally, channels, targets) = (&tally, &channels, &targets);
            for mut rng in (0..RACERS).map(|_| rng.fork()) {
                let race = move || races::race(channels, steady, unsteady, tally, &mut rng);
                work.spawn(move || tally.work_towards(DESTROYS, goals.destroys, race));
            }
            for mut rng in (0..CLIENTS).map(|_| rng.fork()) {
                let visit = move || targets.visit_any(tally, &mut rng);
                work.spawn(move || tally.work_towards(CONNECTIONS, goals.connections, visit));
            }
            work.spawn(|| {
                saboteur.strike_until(tally, || {
                    let is_late = goals.seconds.is_some_and(|limit| start.elapsed().as_secs() >= limit);
                    is_late
                        || tally.get(DESTROYS) >= goals.destroys
                            && tally.get(CONNECTIONS) >= goals.connections
                });
                tally.finish();
            });
            tally.watch();
        });
        targets.assert_all_work(rng);
        drop(saboteur);
        // While the descriptors are open, since closing them would destroy whatever had leaked.
        leaks::assert_only_the_listener_is_left(idle);
        channels.shutdown();
        server.shutdown();
    });
    tally
}
