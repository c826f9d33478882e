use std::fs::File;

use testkit::{Fabric, eventually, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::{Config, Protocol};
use ucma::verbs::{Access, Region};

use super::{Connection, connect, exchange, listen, pair};
use crate::support::{assert_fails, limit_locked_memory, locked_bytes, pattern, set_limit};

on_both!(running_out_of_descriptors_fails_only_the_new_connection);
on_both!(
    guest: running_out_of_locked_memory_fails_only_the_new_connection,
    the_usual_limit_on_locked_memory_stops_nothing,
    a_client_that_cannot_be_served_is_told_why_and_the_next_is_served,
);
on_both!(a_burst_leaves_little_memory_locked);
on_roce!(guest: a_send_waits_for_the_memory_of_an_earlier_one);

fn running_out_of_descriptors_fails_only_the_new_connection(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let (client, server) = connect(&listener, &Config::new());
    set_limit(libc::RLIMIT_NOFILE, 64);
    let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

    let outcome = Connection::connect_with(listener.local_addr(), &Config::new());
    assert_fails(outcome, ErrorKind::ResourceExhausted, "out of file descriptors");
    // A new thread has no eventfd to sleep on, and can get none.
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| server.recv().unwrap().to_vec());
        std::thread::sleep(std::time::Duration::from_millis(50));
        client.send(b"still here").unwrap();
        assert_eq!(waiter.join().unwrap(), b"still here");
    });

    drop(hoard);
    let (client, server) = connect(&listener, &Config::new());
    exchange(&client, &server);
}

fn running_out_of_locked_memory_fails_only_the_new_connection(fabric: Fabric) {
    limit_locked_memory(1 << 20);
    let listener = listen(fabric, &Config::new());
    let (client, server) = connect(&listener, &Config::new());
    let greedy = Config::new().receive_buffers(16, 1 << 20);
    assert_fails(
        Connection::connect_with(listener.local_addr(), &greedy),
        ErrorKind::ResourceExhausted,
        "ulimit -l",
    );
    exchange(&client, &server);
    let (client, server) = connect(&listener, &Config::new().protocol(Protocol::Plain));
    assert_fails(client.send(&vec![0; 2 << 20]), ErrorKind::ResourceExhausted, "ulimit -l");
    exchange(&client, &server);

    let address = listener.local_addr();
    let dialler = std::thread::spawn(move || Connection::connect_with(address, &Config::new()).unwrap());
    let failure = listener.next().unwrap().accept_with(&greedy).unwrap_err();
    assert_eq!(failure.error().kind(), ErrorKind::ResourceExhausted);
    let server = failure.into_request().unwrap().accept_with(&Config::new()).unwrap();
    exchange(&dialler.join().unwrap(), &server);
}

fn a_send_waits_for_the_memory_of_an_earlier_one(fabric: Fabric) {
    const SIZE: usize = 160 << 10;
    limit_locked_memory(1 << 20);
    let listener = listen(fabric, &Config::new().protocol(Protocol::Plain).receive_buffers(1, SIZE));
    let (client, server) = connect(&listener, &Config::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..6).for_each(|number| client.send(&pattern(number, SIZE)).unwrap()));
        std::thread::sleep(std::time::Duration::from_millis(200));
        (0..6).for_each(|number| assert!(*server.recv().unwrap() == *pattern(number, SIZE)));
    });
}

/// The region's owner is a process that has no limit.
fn the_usual_limit_on_locked_memory_stops_nothing(fabric: Fabric) {
    const SIZE: usize = 9 << 20;
    if testkit::role().is_some() {
        limit_locked_memory(8 << 20);
        let client = Connection::connect_with(std::env::var("SERVER").unwrap(), &Config::new()).unwrap();
        let remote = ucma::verbs::RemoteRegion::from_bytes(&client.recv().unwrap()).unwrap();
        let (bytes, mut back) = (pattern(1, SIZE), vec![0; SIZE]);
        client.write(&bytes, remote).unwrap();
        client.read(&mut back, remote).unwrap();
        assert!(back == bytes);

        let held: Vec<_> = (0..2100).map(|_| client.recv().unwrap()).collect();
        assert!(held.iter().enumerate().all(|(index, message)| **message == [index as u8]));
        return assert!(locked_bytes() < 6 << 20);
    }
    let listener = listen(fabric, &Config::new());
    let client =
        testkit::Child::spawn(testkit::rerun("client").env("SERVER", listener.local_addr().to_string()));
    let server = listener.accept().unwrap();
    let region =
        Region::new(server.protection_domain(), SIZE, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    server.send(&region.remote().to_bytes()).unwrap();
    let sent = (0..2100).try_for_each(|index| server.send(&[index as u8]));
    client.wait().assert_success();
    sent.unwrap();
}

fn a_client_that_cannot_be_served_is_told_why_and_the_next_is_served(fabric: Fabric) {
    limit_locked_memory(1 << 20);
    let listener = listen(fabric, &Config::new().receive_buffers(4, 100 << 10));
    let first = connect(&listener, &Config::new());
    std::thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept().unwrap());
        let outcome = Connection::connect_with(listener.local_addr(), &Config::new());
        assert_fails(outcome, ErrorKind::Rejected, "at the server, out of locked memory");
        drop(first);
        eventually("the memory is free", || locked_bytes() < 100 << 10);
        let client = Connection::connect_with(listener.local_addr(), &Config::new()).unwrap();
        exchange(&client, &server.join().unwrap());
    });
}

fn a_burst_leaves_little_memory_locked(fabric: Fabric) {
    const SIZE: usize = 5 << 20;
    let (client, server) = pair(fabric, &Config::new().receive_buffers(3, 256 << 10));
    let region = Region::new(server.protection_domain(), SIZE, Access::REMOTE_READ).unwrap();
    let before = locked_bytes();
    client.read(&mut vec![0; SIZE], region.remote()).unwrap();
    assert!(locked_bytes() <= before + (1 << 20));
    eventually("the sink is freed", || locked_bytes() <= before + 4096);
    let pass = |index| {
        client.send(&pattern(index, 1000)).unwrap();
        server.recv().unwrap()
    };
    let held: Vec<_> = (0..50).map(pass).collect();
    assert!(locked_bytes() <= before + (64 << 10));
    drop(held);

    client.send(&pattern(0, 1 << 20)).unwrap();
    assert_eq!(server.recv().unwrap().len(), 1 << 20);
    eventually("the spares are freed", || locked_bytes() <= before + 4096);
}
