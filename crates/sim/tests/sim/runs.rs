//! What a run promises: its clock, its seed, its reports, and that it stays to itself.

use std::panic::catch_unwind;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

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

/// The branches that `select!` has chosen, the order in which tasks ran, and that in which they were dropped.
fn choices(seed: u64) -> Vec<u32> {
    struct Witness(mpsc::Sender<u32>, u32);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(self.1).unwrap();
        }
    }

    let (log, choices) = mpsc::channel();
    Simulation::new().seeds(seed..seed + 1).run(move |_| {
        for mut builder in
            [tokio::runtime::Builder::new_current_thread(), tokio::runtime::Builder::new_multi_thread()]
        {
            builder.worker_threads(3).enable_all().build().unwrap().block_on(async {
                for task in 0..7 {
                    let witness = Witness(log.clone(), task);
                    tokio::spawn(async move {
                        for _ in 0..8 {
                            let branch = tokio::select! { () = async {} => 100, () = async {} => 200 };
                            witness.0.send(branch + task).unwrap();
                            tokio::task::yield_now().await;
                        }
                        std::future::pending::<()>().await;
                    });
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            });
        }
    });
    choices.try_iter().collect()
}

#[test]
fn one_seed_gives_tokio_the_same_choices_whatever_else_uses_it() {
    let alone = choices(1);
    assert_eq!(alone.len(), 2 * 7 * 9);
    block_on(async { tokio::spawn(async {}).await.unwrap() });
    let runs = thread::scope(|scope| {
        [1, 2, 1, 1].map(|seed| scope.spawn(move || choices(seed))).map(|run| run.join().unwrap())
    });
    assert_eq!(runs.map(|run| run == alone), [true, false, true, true]);
}

#[test]
fn the_date_is_simulated() {
    ucma_sim::run(|_| {
        let seconds = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert_eq!(seconds(), 1_893_456_000);
        thread::sleep(Duration::from_secs(600));
        assert_eq!(seconds(), 1_893_456_600);
    });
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
fn a_deadlock_names_each_thread_with_its_host_and_its_call() {
    let report = failure_of(Simulation::new(), |fabric| {
        let server = echo_server(fabric);
        let idler = fabric.host("idle").spawn(|| {
            let (_sender, receiver) = mpsc::channel::<()>();
            thread::Builder::new()
                .name("parker".into())
                .spawn(|| {
                    loop {
                        thread::park()
                    }
                })
                .unwrap();
            receiver.recv()
        });
        fabric.host("cold").spawn(|| thread::sleep(Duration::from_secs(1))).freeze();
        let _ = (server.join(), idler);
    });
    let lines: Vec<_> = report.lines().collect();
    for (thread, host, state, call, file) in [
        ("test", "test", "waits", "join", "runs.rs"),
        ("server", "server", "waits", "accept", "support.rs"),
        ("idle", "idle", "waits", "recv", "runs.rs"),
        ("parker", "idle", "waits", "park", "runs.rs"),
        ("cold", "cold", "is frozen", "sleep", "runs.rs"),
    ] {
        let who = format!("thread {thread:?} of the process on {host:?}");
        let what = lines.windows(2).find(|pair| pair[0].contains(&who)).map_or("", |pair| pair[1]);
        assert!([state, call, file].iter().all(|words| what.contains(words)), "{who} in {report}");
    }
}

#[test]
fn a_run_ends_at_its_time_limit() {
    let simulation = Simulation::new().time_limit(Duration::from_secs(60));
    let report = failure_of(simulation, |_| thread::sleep(Duration::from_secs(61)));
    assert!(report.contains("time limit of 60s") && report.contains("sleep"), "{report}");
}

#[test]
fn a_panic_on_any_host_fails_the_run() {
    let report =
        failure_of(Simulation::new(), |fabric| drop(fabric.host("a").spawn(|| assert_eq!(1 + 1, 3))));
    assert!(report.contains("left: 2"), "{report}");
}

#[test]
fn a_panic_that_nobody_joins_fails_the_run() {
    let in_thread: fn(&Fabric) = |fabric| {
        fabric.host("a").spawn(|| drop(thread::spawn(|| panic!("unheard"))));
    };
    let in_task: fn(&Fabric) = |fabric| {
        fabric.expect_panic("another");
        let server = fabric.host("a").spawn(|| {
            block_on(async {
                tokio::spawn(async { panic!("unheard") });
                std::future::pending::<()>().await
            })
        });
        server.join();
    };
    let behind_own_hook: fn(&Fabric) = |fabric| {
        std::panic::set_hook(Box::new(|panic| eprintln!("{panic}")));
        fabric.host("a").spawn(|| drop(thread::spawn(|| panic!("unheard"))));
    };
    for test in [in_thread, in_task, behind_own_hook] {
        let report = failure_of(Simulation::new().seeds(7..8), test);
        assert!(
            ["unheard", "on \"a\"", "UCMA_SIM_SEED="].iter().all(|words| report.contains(words)),
            "{report}"
        );
    }
}

#[test]
fn a_test_can_expect_a_panic() {
    ucma_sim::run(|fabric| {
        fabric.expect_panic("planned");
        assert!(thread::spawn(|| panic!("as planned")).join().is_err());
        let server = fabric.host("server").spawn(|| {
            let connection = std::mem::ManuallyDrop::new(Listener::bind(SERVER).unwrap().accept().unwrap());
            assert_ne!(*connection.recv().unwrap(), *b"ping", "planned too");
        });
        assert_eq!(
            ping(&Connection::connect(SERVER).unwrap()).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert!(server.is_finished());
    });
    let report = failure_of(Simulation::new(), |fabric| fabric.expect_panic("planned"));
    assert!(report.contains("\"planned\" was expected"), "{report}");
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
