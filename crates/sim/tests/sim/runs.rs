//! What a run promises: its clock, its seed, its reports, and that it stays to itself.

use std::panic::catch_unwind;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ucma::ErrorKind;
use ucma::cm::{EventChannel, PortSpace};
use ucma::net::{Connection, Listener};
use ucma::verbs::{CompletionQueue, Device, ProtectionDomain, QueuePair};
use ucma_sim::{Adapter, Fabric, Simulation};

use crate::support::{SERVER, block_on, echo, echo_server, pattern, ping};

fn failure_of(simulation: Simulation, test: fn(&Fabric)) -> String {
    *catch_unwind(|| simulation.run(test)).unwrap_err().downcast().unwrap()
}

/// Who got which answer when, with threads and tasks racing.
fn history(seed: u64) -> Vec<(usize, Duration)> {
    let history = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&history);
    Simulation::new().seeds(seed..seed + 1).run(move |fabric| {
        let start = Instant::now();
        let server = fabric.host("server").spawn(|| {
            let listener = Listener::bind(SERVER).unwrap();
            thread::scope(|scope| {
                for connection in (0..3).map(|_| listener.accept().unwrap()) {
                    scope.spawn(move || echo(&connection).unwrap());
                }
            });
        });
        let client = async |number| {
            let connection = ucma::net::tokio::Connection::connect(SERVER).await.unwrap();
            for _ in 0..5 {
                connection.send(b"ping").await.unwrap();
                connection.recv().await.unwrap();
                log.lock().unwrap().push((number, start.elapsed()));
            }
        };
        block_on(async { tokio::join!(client(0), client(1), client(2)) });
        server.join();
    });
    history.lock().unwrap().clone()
}

#[test]
fn one_seed_gives_one_run_even_beside_others() {
    let runs = thread::scope(|scope| {
        [1, 1, 1, 2].map(|seed| scope.spawn(move || history(seed))).map(|run| run.join())
    });
    let [first, second, third, other] = runs.map(Result::unwrap);
    assert_eq!(first.len(), 15);
    assert_eq!((&first, &first), (&second, &third));
    assert_ne!(first, other);
}

#[test]
fn every_way_to_wait_takes_simulated_time() {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    Simulation::new().time_limit(10 * DAY).run(|_| {
        let start = Instant::now();
        thread::sleep(DAY);
        let (_sender, receiver) = mpsc::channel::<()>();
        receiver.recv_timeout(DAY).unwrap_err();
        assert_eq!(EventChannel::open().unwrap().next_timeout(DAY).unwrap_err().kind(), ErrorKind::TimedOut);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        runtime.block_on(runtime.spawn(async { tokio::time::sleep(DAY).await })).unwrap();
        assert_eq!(start.elapsed().as_secs(), 4 * DAY.as_secs());

        let cq = CompletionQueue::new(&Device::open_by_name("sim0").unwrap(), 1).unwrap();
        while start.elapsed() < 4 * DAY + Duration::from_secs(5) {
            assert!(cq.poll().unwrap().is_none());
        }
    });
}

#[test]
fn other_threads_keep_the_real_machine() {
    let is_simulated = || Device::list().is_ok_and(|all| all.iter().any(|device| device.name() == "sim0"));
    ucma_sim::run(move |_| assert!(is_simulated() && thread::spawn(is_simulated).join().unwrap()));
    assert!(!is_simulated());
}

#[test]
fn a_lock_may_be_held_across_a_wait() {
    ucma_sim::run(|_| {
        let (total, barrier) = (Mutex::new(0), Barrier::new(3));
        let add = || {
            barrier.wait();
            let mut total = total.lock().unwrap();
            thread::sleep(Duration::from_secs(1));
            *total += 1;
        };
        let start = Instant::now();
        thread::scope(|scope| drop([(); 3].map(|()| scope.spawn(add))));
        assert_eq!((total.into_inner().unwrap(), start.elapsed().as_secs()), (3, 3));
    });
}

#[test]
fn a_deadlock_is_reported_with_its_seed() {
    let report = failure_of(Simulation::new().seeds(7..8), |fabric| drop(echo_server(fabric).join()));
    assert!(report.contains("wait for good") && report.contains("\"server\""), "{report}");
    assert!(report.contains("UCMA_SIM_SEED="), "{report}");
}

#[test]
fn a_run_ends_at_its_time_limit() {
    let simulation = Simulation::new().time_limit(Duration::from_secs(60));
    let report = failure_of(simulation, |_| thread::sleep(Duration::from_secs(61)));
    assert!(report.contains("time limit of 60s"), "{report}");
}

#[test]
fn a_panic_on_any_host_fails_the_run() {
    let report =
        failure_of(Simulation::new(), |fabric| drop(fabric.host("a").spawn(|| assert_eq!(1 + 1, 3))));
    assert!(report.contains("left: 2"), "{report}");
}

#[test]
fn leaks_are_reported() {
    let report = failure_of(Simulation::new(), |fabric| {
        echo_server(fabric);
        std::mem::forget(Connection::connect(SERVER).unwrap());
    });
    for words in ["on \"test\"", "left 1 id", "left 1 queue pair", "registration"] {
        assert!(report.contains(words) && !report.contains("\"server\""), "{report}");
    }
}

#[test]
fn what_is_not_modelled_is_unsupported() {
    ucma_sim::run(|_| {
        assert_eq!(
            EventChannel::open().unwrap().create_id(PortSpace::Udp).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        let device = Device::open_by_name("sim0").unwrap();
        let (pd, cq) = (ProtectionDomain::new(&device).unwrap(), CompletionQueue::new(&device, 1).unwrap());
        assert_eq!(
            QueuePair::builder(&pd, &cq).datagram().build().unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        assert_eq!(Connection::connect("nowhere:7471").unwrap_err().kind(), ErrorKind::Unreachable);
    });
}

#[test]
fn the_manual_shows_tests_that_run() {
    assert!(include_str!("../../../../README.md").contains(include_str!("readme.rs")));
    assert!(include_str!("../../../../docs/testing.md").contains(include_str!("killed_peer.rs")));
}

#[test]
fn a_host_reaches_itself_as_localhost() {
    ucma_sim::run(|fabric| {
        let server = fabric.host("test").spawn(|| echo(&Listener::bind("localhost:7471")?.accept()?));
        ping(&Connection::connect("localhost:7471").unwrap()).unwrap();
        server.join().unwrap();
    });
}

#[test]
fn connections_work_within_each_adapters_limits() {
    for &adapter in Adapter::ALL {
        Simulation::new().adapter(adapter).run(move |fabric| {
            let driver = Device::open_by_name("sim0").unwrap().driver().unwrap();
            assert!(adapter.name().starts_with(driver), "{driver}");
            let server = echo_server(fabric);
            let client = Connection::connect(SERVER).unwrap();
            for len in [1, 100, 50_000] {
                client.send(&pattern(len, len)).unwrap();
                assert_eq!(*client.recv().unwrap(), *pattern(len, len));
            }
            client.close().unwrap();
            server.join().unwrap();
        });
    }
    ucma_sim::run(|fabric| {
        let small = fabric.host_with("small", Adapter::named(" IRDMA_x722").unwrap()).spawn(|| {
            let device = Device::open_by_name("sim0")?;
            let builder =
                QueuePair::builder(&ProtectionDomain::new(&device)?, &CompletionQueue::new(&device, 1)?);
            builder.clone().max_inline(48).build().unwrap();
            builder.max_inline(49).build().map(drop)
        });
        assert_eq!(small.join().unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}
