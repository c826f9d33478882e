//! The README's server under limits on memory, locked memory, descriptors and device objects, with clients that flood,
//! clients that stall in mid-message, and more clients than fit.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use testkit::{Cgroup, Child, Fabric, OrderedLink, Resources, eventually_eq, offsets};
use ucma::net::{self, Connection, Listener};
use ucma::{ErrorKind, Result};

/// Long enough for large receives.
const FLOOD_LEN: usize = 250_000;
const NOBODY: u32 = 65534;

/// Serves until the process is killed.
pub fn serve(address: &str) -> ! {
    for (resource, limit) in [(libc::RLIMIT_MEMLOCK, 8 << 20), (libc::RLIMIT_NOFILE, 256)] {
        let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
        // SAFETY: the call reads the one struct.
        assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
    }
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
    let listener = Listener::bind(address).unwrap();
    println!("listening on {}", listener.local_addr());
    loop {
        let connection = listener.accept().unwrap();
        thread::spawn(move || {
            while let Some(message) = connection.next_message()? {
                connection.send(&message)?;
            }
            connection.close()
        });
    }
}

fn visit(address: &str) -> Result<Connection> {
    let client = Connection::connect(address)?;
    client.send(b"ping")?;
    assert_eq!(&*client.recv()?, b"ping");
    Ok(client)
}

/// So many clients flood and as many stall, while `visitors` come and go.
pub fn lay(fabric: Fabric, clients: usize, visitors: usize) {
    // A packet out of order costs Soft-RoCE a timeout of a second, which would swamp the differences in rate.
    let _link = OrderedLink::new();
    let objects = format!("{} hca_object={}", fabric.device, 7 * (2 * clients + 8) + 100);
    let cgroup = Cgroup::new(&[("memory.max", "1G"), ("rdma.max", &objects)]);
    let mut command = Command::new(env::current_exe().expect("a program has a path"));
    let mut server = Child::spawn(command.arg(format!("--besieged={}", fabric.v4(0))));
    let (address, pid) = (&server.wait_for_line("listening on ").replace("listening on ", ""), server.id());
    cgroup.add(pid);
    let holdings = || (Resources::of(pid), fs::read_dir(format!("/proc/{pid}/task")).unwrap().count());
    let idle = holdings();

    let (flooders, is_over) =
        ((0..clients).map(|_| visit(address).unwrap()).collect::<Vec<_>>(), AtomicBool::new(false));
    let echoes = || flooders.iter().map(|client| client.stats().messages_received).collect::<Vec<_>>();
    let (runtime, endless) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), vec![0; 60 << 20]);
    let stallers = runtime.block_on(net::tokio::Connection::connect_many(
        vec![address.as_str(); clients],
        &net::Config::new(),
        1,
    ));
    let stallers: Vec<_> = stallers.into_iter().map(Result::unwrap).collect();
    // Each send gets far enough to be given large receives, and is then never polled again.
    let mut stalled: Vec<_> = stallers.iter().map(|client| Box::pin(client.send(&endless))).collect();
    for send in &mut stalled {
        assert!(
            runtime.block_on(async { tokio::time::timeout(Duration::from_millis(100), send).await }).is_err()
        );
    }

    let rates = thread::scope(|scope| {
        for (salt, client) in (0..).zip(&flooders) {
            let (message, is_over) = (offsets(salt, 0..FLOOD_LEN), &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    assert!(
                        *client.send(&message).and_then(|()| client.recv()).unwrap() == message,
                        "the echo differs"
                    );
                }
            });
        }
        let before = echoes();
        (0..visitors)
            .for_each(|_| visit(address).and_then(|client| client.close()).expect("a new client is served"));
        let since =
            || echoes().into_iter().zip(&before).map(|(now, before)| now - before).collect::<Vec<_>>();
        while since().iter().sum::<u64>() < 6 * clients as u64 {
            thread::sleep(Duration::from_millis(100));
        }
        let rates = since();

        let mut crowd = Vec::new();
        let full = std::iter::repeat_with(|| visit(address))
            .find_map(|outcome| outcome.map(|client| crowd.push(client)).err());
        assert_eq!(full.as_ref().map(ucma::Error::kind), Some(ErrorKind::Rejected), "{full:?}");
        is_over.store(true, Ordering::Relaxed);
        rates
    });
    let (least, mean) =
        (rates.iter().min().copied().unwrap_or(0) as f64, rates.iter().sum::<u64>() as f64 / clients as f64);
    println!(
        "{}: {visitors} of {visitors} new clients served; the slowest flooder had {:.2} of the mean rate",
        fabric.device,
        least / mean
    );
    assert!(3.0 * least >= mean, "a client was starved: {rates:?}");

    drop(stalled);
    drop((flooders, stallers));
    visit(address).and_then(|client| client.close()).unwrap();
    eventually_eq(holdings, idle);
    assert!(server.is_running());
    drop(server.kill());
}
