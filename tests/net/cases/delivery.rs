//! With default settings, nothing is lost and no loss passes for an orderly end.

use std::time::{Duration, Instant};
use std::{env, thread};

use testkit::{Child, Fabric, Impairment, PATIENCE, on_both, on_roce, rerun, role};
use ucma::ErrorKind;
use ucma::net::{Config, Protocol};

use super::{Connection, connect, exchange, listen, pair};
use crate::support::{assert_fails, assert_nothing_is_left, pattern};

on_both!(
    a_receiver_that_is_busy_gets_all_and_then_the_end,
    a_message_of_any_size_up_to_the_limit_arrives_whole,
    two_ends_that_only_send_wait_and_lose_nothing,
    a_killed_peer_is_no_orderly_end,
    one_direction_can_end_alone,
    probes_never_end_a_healthy_connection,
);
on_both!(
    guest: an_exit_delivers_across_an_outage,
    a_close_that_gives_up_is_no_orderly_end,
    an_idle_connection_on_a_dead_link_is_dropped_at_once,
);
on_roce!(a_flush_returns_while_another_thread_keeps_sending, a_panic_is_no_orderly_end);

#[track_caller]
fn assert_receives(connection: &Connection, count: usize, size: usize) {
    (0..count)
        .for_each(|index| assert!(*connection.recv().unwrap() == *pattern(index, size), "message {index}"));
}

/// The receiver makes no call until the sender is gone.
fn a_receiver_that_is_busy_gets_all_and_then_the_end(fabric: Fabric) {
    // No probe's timer may help it along.
    let (client, server) = pair(fabric, &Config::new().keep_alive(Duration::MAX).io_timeout(PATIENCE));
    assert_eq!((client.protocol(), server.protocol()), (Protocol::Ucma, Protocol::Ucma));
    (0..100).for_each(|index| client.send(&pattern(index, 100)).unwrap());
    (0..100).for_each(|index| server.send(&pattern(index, 100)).unwrap());
    assert_receives(&client, 100, 100);
    client.close().unwrap();
    assert_receives(&server, 100, 100);
    assert!(server.next_message().unwrap().is_none());
    server.close().unwrap();
}

fn a_message_of_any_size_up_to_the_limit_arrives_whole(fabric: Fabric) {
    const LIMIT: usize = 1 << 20;
    let (client, server) = pair(fabric, &Config::new().max_message_size(LIMIT));
    for size in [4096, 4097, 8188, 8189, 65_533, LIMIT] {
        client.send(&pattern(0, size)).unwrap();
        assert_receives(&server, 1, size);
    }
    assert_fails(client.send(&vec![0; LIMIT + 1]), ErrorKind::TooLarge, "max_message_size");
    exchange(&client, &server);

    client.send(&pattern(0, 5000)).unwrap();
    assert_eq!(*server.recv().unwrap().into_buffer(), *pattern(0, 5000));
}

fn two_ends_that_only_send_wait_and_lose_nothing(fabric: Fabric) {
    const SIZE: usize = 30_000;
    let config = Config::new().max_unread(100_000).io_timeout(Duration::from_millis(500));
    let (client, server) = pair(fabric, &config);
    let fill = |connection: &Connection| {
        let (count, error) =
            (0..).find_map(|index| Some((index, connection.send(&pattern(index, SIZE)).err()?))).unwrap();
        assert!(error.kind() == ErrorKind::TimedOut && count < 12, "after {count}: {error}");
        count
    };
    let counts = [fill(&client), fill(&server)];
    let patiently = |call: &dyn Fn() -> ucma::Result<Vec<u8>>| loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            outcome => break outcome.unwrap(),
        }
    };
    for (sender, receiver, count) in [(&client, &server, counts[0]), (&server, &client, counts[1])] {
        (0..count)
            .for_each(|index| assert!(patiently(&|| receiver.recv().map(Vec::from)) == pattern(index, SIZE)));
        // Nothing comes of the message that timed out part way.
        patiently(&|| sender.send(b"next").map(|()| Vec::new()));
        assert_eq!(patiently(&|| receiver.recv().map(Vec::from)), b"next");
    }
}

fn a_killed_peer_is_no_orderly_end(fabric: Fabric) {
    if role().is_some() {
        let client = Connection::connect_with(env::var("SERVER").unwrap(), &Config::new()).unwrap();
        client.send(b"so far").unwrap();
        return thread::sleep(PATIENCE);
    }
    let listener = listen(fabric, &Config::new());
    let client = Child::spawn(rerun("client").env("SERVER", listener.local_addr().to_string()));
    let server = listener.accept().unwrap();
    assert_eq!(&*server.recv().unwrap(), b"so far");
    drop(client.kill());
    assert_fails(server.next_message(), ErrorKind::ConnectionReset, "its process died");
}

fn a_panic_is_no_orderly_end(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    exchange(&client, &server);
    let half_done = move || {
        client.send(b"first of two").unwrap();
        std::panic::resume_unwind(Box::new(()));
    };
    assert!(thread::spawn(half_done).join().is_err());
    assert_eq!(&*server.recv().unwrap(), b"first of two");
    assert_fails(server.next_message(), ErrorKind::ConnectionReset, "before the peer had finished");
}

fn one_direction_can_end_alone(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    client.send(b"question").unwrap();
    client.shutdown().unwrap();
    assert_fails(client.send(b"more"), ErrorKind::Disconnected, "shut down");
    assert_eq!(&*server.recv().unwrap(), b"question");
    assert!(server.next_message().unwrap().is_none());
    (0..40).for_each(|index| server.send(&pattern(index, 100)).unwrap());
    server.close().unwrap();
    assert_receives(&client, 40, 100);
    assert!(client.next_message().unwrap().is_none());
    client.close().unwrap();

    let (plain, _server) = pair(fabric, &Config::new().protocol(Protocol::Plain));
    assert_fails(plain.shutdown(), ErrorKind::Unsupported, "plain");
}

/// A sender that hears nothing is probing all the time, and so is a receiver in the middle of a long write.
fn probes_never_end_a_healthy_connection(fabric: Fabric) {
    use ucma::verbs::{Access, Region};
    for protocol in [Protocol::Ucma, Protocol::Plain] {
        let (client, server) =
            pair(fabric, &Config::new().protocol(protocol).keep_alive(Duration::from_millis(1)));
        let region = Region::new(server.protection_domain(), 1 << 18, Access::REMOTE_WRITE).unwrap();
        (0..8).for_each(|_| client.write(&[7; 1 << 18], region.remote()).unwrap());
        exchange(&client, &server);
    }
}

fn an_exit_delivers_across_an_outage(fabric: Fabric) {
    const COUNT: usize = 12;
    let config = Config::new().ack_timeout(testkit::ack_timeout(18)).close_timeout(PATIENCE);
    if let Some(role) = role() {
        let client = Connection::connect_with(env::var("SERVER").unwrap(), &config).unwrap();
        client.send(b"ready").unwrap();
        std::io::stdin().lines().next();
        (0..COUNT).for_each(|index| client.send(&pattern(index, 4000)).unwrap());
        println!("sent");
        if role == "exit" {
            std::process::exit(0);
        }
        return;
    }
    let (listener, link) = (listen(fabric, &config), Impairment::new(fabric, ""));
    for role in ["exit", "return"] {
        let mut client = Child::spawn(rerun(role).env("SERVER", listener.local_addr().to_string()));
        let server = listener.accept().unwrap();
        server.recv().unwrap();
        link.change("loss 100%");
        client.send_line("go");
        client.wait_for_line("sent");
        thread::sleep(Duration::from_millis(400));
        link.change("");
        assert_receives(&server, COUNT, 4000);
        assert!(server.next_message().unwrap().is_none(), "{role}");
        client.wait().assert_success();
    }
}

fn a_close_that_gives_up_is_no_orderly_end(fabric: Fabric) {
    let link = Impairment::new(fabric, "");
    let impatient = Config::new().close_timeout(Duration::from_millis(200));
    let (client, server) =
        connect(&listen(fabric, &Config::new().keep_alive(Duration::from_millis(500))), &impatient);
    exchange(&client, &server);
    link.change("loss 100%");
    client.send(b"lost").unwrap();
    assert_fails(client.close(), ErrorKind::TimedOut, "did not take all that was sent");
    link.change("");
    // TCP may deliver it all after all. An orderly end then comes behind the message, and never in its place.
    match server.next_message() {
        Ok(message) => assert!(fabric.is_iwarp() && &*message.unwrap() == b"lost"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}"),
    }
}

fn an_idle_connection_on_a_dead_link_is_dropped_at_once(fabric: Fabric) {
    let link = Impairment::new(fabric, "");
    let (client, server) =
        pair(fabric, &Config::new().close_timeout(PATIENCE).ack_timeout(testkit::ack_timeout(19)));
    exchange(&client, &server);
    client.flush().and(server.flush()).unwrap();
    client.send(b"ping").unwrap();
    server.recv().unwrap();
    thread::sleep(Duration::from_millis(500));
    link.change("loss 100%");
    let start = Instant::now();
    drop((client, server));
    assert!(start.elapsed() < Duration::from_secs(10), "it waited for the link");
    link.change("");
    assert_nothing_is_left();
}

fn a_flush_returns_while_another_thread_keeps_sending(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().queue_depth(4).close_timeout(PATIENCE));
    thread::scope(|scope| {
        scope.spawn(|| while server.next_message().unwrap().is_some() {});
        scope.spawn(|| while client.send(&[7; 20_000]).is_ok() {});
        (0..10).for_each(|_| client.flush().unwrap());
        client.close().unwrap();
    });
}

mod long {
    use super::*;

    on_both!(guest: by_default_a_dead_link_is_found_in_about_a_minute);

    fn by_default_a_dead_link_is_found_in_about_a_minute(fabric: Fabric) {
        let link = Impairment::new(fabric, "");
        let (client, server) = pair(fabric, &Config::new().io_timeout(Duration::from_secs(120)));
        exchange(&client, &server);
        link.change("loss 100%");
        let start = Instant::now();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::ConnectionReset);
        println!("found after {:?}", start.elapsed());
    }
}
