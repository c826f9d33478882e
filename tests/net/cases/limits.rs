use std::fs::File;

use testkit::{Fabric, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::Config;

use super::{Connection, connect, exchange, listen};
use crate::support::{assert_fails, pattern, set_limit};

on_both!(running_out_of_descriptors_fails_only_the_new_connection);
on_both!(guest: running_out_of_locked_memory_fails_only_the_new_connection);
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

fn limit_locked_memory_to_a_mebibyte() {
    set_limit(libc::RLIMIT_MEMLOCK, 1 << 20);
    // Root has no limit, so become nobody.
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

fn running_out_of_locked_memory_fails_only_the_new_connection(fabric: Fabric) {
    limit_locked_memory_to_a_mebibyte();
    let listener = listen(fabric, &Config::new());
    let (client, server) = connect(&listener, &Config::new());
    let greedy = Config::new().receive_buffers(16, 1 << 20);
    assert_fails(
        Connection::connect_with(listener.local_addr(), &greedy),
        ErrorKind::ResourceExhausted,
        "ulimit -l",
    );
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
    limit_locked_memory_to_a_mebibyte();
    let listener = listen(fabric, &Config::new().receive_buffers(1, SIZE));
    let (client, server) = connect(&listener, &Config::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..6).for_each(|number| client.send(&pattern(number, SIZE)).unwrap()));
        std::thread::sleep(std::time::Duration::from_millis(200));
        (0..6).for_each(|number| assert!(*server.recv().unwrap() == *pattern(number, SIZE)));
    });
}
