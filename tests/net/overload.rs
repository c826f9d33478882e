//! A server lives on, whatever well-formed clients bring.

use std::thread;
use std::time::Duration;

use testkit::{Cgroup, Child, Fabric, PATIENCE, ScratchDevice, eventually_eq, on_both, rerun, role};
use ucma::net::{Config, Connection, Listener, Stream, StreamListener, tokio};
use ucma::verbs::{Device, ProtectionDomain};
use ucma::{ErrorKind, Result};

use crate::runtime::runtime;
use crate::support::{assert_fails, limit_locked_memory, pattern};

on_both!(
    guest: a_container_that_runs_out_of_device_objects_rejects_and_recovers,
    a_client_on_a_device_with_no_domain_is_rejected_by_every_way_to_accept,
    busy_clients_leave_locked_memory_for_a_new_one,
    the_memory_of_busy_clients_yields_to_a_new_one,
);
on_both!(a_huge_message_is_refused_at_once);

fn echo(connection: Connection) -> Result<()> {
    while let Some(message) = connection.next_message()? {
        connection.send(&message)?;
    }
    connection.close()
}

/// The README's server, which prints its rejections at each line of input.
fn serve(fabric: Fabric, config: &Config) {
    let listener = Listener::bind_with(fabric.v4(0), config).unwrap();
    println!("listening on {}", listener.local_addr());
    thread::scope(|scope| {
        scope.spawn(|| std::io::stdin().lines().for_each(|_| println!("{:?}", listener.stats().rejected)));
        loop {
            let connection = listener.accept().unwrap();
            thread::spawn(move || echo(connection));
        }
    })
}

fn start(role: &str) -> (Child, String) {
    let mut server = Child::spawn(&mut rerun(role));
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    (server, address)
}

fn visit(address: &str) -> Result<Connection> {
    let client = Connection::connect(address)?;
    client.send(b"ping")?;
    assert_eq!(&*client.recv()?, b"ping");
    Ok(client)
}

fn a_container_that_runs_out_of_device_objects_rejects_and_recovers(fabric: Fabric) {
    if role().is_some() {
        return serve(fabric, &Config::new());
    }
    let cgroup = Cgroup::new(&[("rdma.max", &format!("{} hca_object=60", fabric.device))]);
    let (mut server, address) = start("server");
    cgroup.add(server.id());
    let (served, rejected): (Vec<_>, Vec<_>) = (0..40).map(|_| visit(&address)).partition(Result::is_ok);
    server.send_line("");
    server.wait_for_line(&format!("exhausted: {}, overloaded: 0, unsuitable: 0, failed: 0", rejected.len()));
    assert!(served.len() >= 8 && rejected.len() >= 20);
    rejected.into_iter().for_each(|outcome| drop(assert_fails(outcome, ErrorKind::Rejected, "rdma.max")));
    drop(served);
    testkit::eventually("a new client is served", || visit(&address).is_ok());
    drop(server.kill());
}

fn a_client_on_a_device_with_no_domain_is_rejected_by_every_way_to_accept(fabric: Fabric) {
    let other = ScratchDevice::new(fabric.transport);
    let domain = ProtectionDomain::new(&Device::open_by_name(fabric.device).unwrap()).unwrap();
    let config = Config::new().protection_domain(&domain);
    let knock = |port: u16, connect: fn(std::net::SocketAddr) -> Result<()>| {
        assert_fails(connect(other.fabric().v4(port)), ErrorKind::Rejected, "none of the given domains");
        connect(fabric.v4(port)).unwrap();
    };
    let connect = |address| Connection::connect(address).map(drop);

    thread::scope(|scope| {
        let listener = Listener::bind_with("0.0.0.0:0", &config).unwrap();
        let port = listener.local_addr().port();
        let client = scope.spawn(move || (knock(port, connect), knock(port, connect)));
        drop(listener.accept().unwrap());
        testkit::eventually("a client is accepted", || listener.try_accept().unwrap().is_some());
        client.join().unwrap();
        assert_eq!(listener.stats().rejected.unsuitable, 2);
    });
    thread::scope(|scope| {
        runtime().block_on(async {
            let listener = tokio::Listener::bind_with("0.0.0.0:0", &config).await.unwrap();
            let port = listener.local_addr().port();
            let client = scope.spawn(move || knock(port, connect));
            let _server = listener.accept().await.unwrap();
            client.join().unwrap();
            assert_eq!(listener.stats().rejected.unsuitable, 1);
        })
    });
    let listener = StreamListener::bind_with("0.0.0.0:0", &config).unwrap();
    knock(listener.local_addr().port(), |address| Stream::connect(address).map(drop));
    listener.accept_timeout(PATIENCE).unwrap();
    eventually_eq(|| listener.stats().rejected.unsuitable, 1);
}

/// Runs `test` while so many clients echo long messages without pause.
fn under_flood(address: &str, clients: usize, len: usize, test: impl FnOnce()) {
    let (flooders, message) =
        ((0..clients).map(|_| visit(address).unwrap()).collect::<Vec<_>>(), pattern(1, len));
    thread::scope(|scope| {
        for client in &flooders {
            let echoes =
                || client.send(&message).and_then(|()| client.recv()).map(|echo| assert!(*echo == *message));
            scope.spawn(move || {
                assert_eq!(
                    std::iter::repeat_with(echoes).find_map(Result::err).unwrap().kind(),
                    ErrorKind::ConnectionAborted
                )
            });
        }
        while flooders.iter().all(|client| client.stats().messages_received < 2) {
            thread::sleep(Duration::from_millis(50));
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        flooders.iter().for_each(Connection::abort);
        outcome.unwrap();
    });
}

fn busy_clients_leave_locked_memory_for_a_new_one(fabric: Fabric) {
    if let Some(role) = role() {
        limit_locked_memory(8 << 20);
        return serve(fabric, &Config::new().shared_queues(role == "shared"));
    }
    for (role, clients, len) in [("own", 10, 1_000_000), ("shared", 30, 200_000)] {
        let (_server, address) = start(role);
        under_flood(&address, clients, len, || (0..3).for_each(|_| drop(visit(&address).unwrap())));
    }
}

/// Twelve idle connections fill nine tenths of the limit, and the budget is a quarter.
fn the_memory_of_busy_clients_yields_to_a_new_one(fabric: Fabric) {
    if role().is_some() {
        limit_locked_memory(1 << 20);
        return serve(fabric, &Config::new());
    }
    let (_server, address) = start("server");
    under_flood(&address, 1, 300_000, || drop((0..11).map(|_| visit(&address).unwrap()).collect::<Vec<_>>()));
}

fn a_huge_message_is_refused_at_once(fabric: Fabric) {
    if role().is_some() {
        return serve(fabric, &Config::new());
    }
    let (_server, address) = start("server");
    // Its pages are never touched.
    let huge = memmap2::MmapOptions::new().len(900_000_000).no_reserve_swap().map_anon().unwrap();
    for client in [(); 4].map(|()| visit(&address).unwrap()) {
        assert_fails(client.send(&huge), ErrorKind::TooLarge, "67108864 of the peer's `max_message_size`");
        client.close().unwrap();
    }
    visit(&address).unwrap();
}
