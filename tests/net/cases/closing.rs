use std::thread;
use std::time::{Duration, Instant};

use testkit::{Child, Fabric, Netem, example, on_both, on_iwarp, on_roce, shell};
use ucma::ErrorKind;
use ucma::net::Config;
use ucma::verbs::{Buffer, Work};

use super::{Connection, connect, exchange, listen, pair};
use crate::support::{assert_fails, assert_nothing_is_left, pattern};

on_both!(
    what_was_sent_before_a_close_or_a_drop_arrives_before_the_end,
    every_posted_buffer_comes_back,
    a_close_wakes_every_waiter,
    a_peer_that_never_answers_holds_a_close_until_its_deadline,
    every_waiting_call_fails_when_the_peer_is_killed,
);
on_both!(guest: keep_alive_spares_a_quiet_peer_and_finds_a_dead_host);
on_iwarp!(guest: a_reply_that_crosses_a_close_loses_nothing);
on_roce!(a_close_reports_what_the_peer_never_took);

fn what_was_sent_before_a_close_or_a_drop_arrives_before_the_end(fabric: Fabric) {
    let config = Config::new().close_timeout(testkit::PATIENCE);
    let listener = listen(fabric, &config);
    for (server_speaks, closes) in [(false, true), (false, false), (true, true), (true, false)] {
        let (client, server) = connect(&listener, &config);
        let (speaker, hearer) = if server_speaks { (server, client) } else { (client, server) };
        (0..12).for_each(|index| speaker.send(&pattern(index, 4000)).unwrap());
        if closes {
            speaker.close().unwrap();
            speaker.close().unwrap();
            assert_fails(speaker.send(b"more"), ErrorKind::Disconnected, "closed at this end");
        }
        drop(speaker);
        (0..12).for_each(|index| assert_eq!(*hearer.recv().unwrap(), *pattern(index, 4000)));
        assert_fails(hearer.recv(), ErrorKind::Disconnected, "the peer closed");
        assert_fails(hearer.send(b"more"), ErrorKind::Disconnected, "the peer closed");
        hearer.close().unwrap();
    }
    drop(listener);
    assert_nothing_is_left();
}

fn every_posted_buffer_comes_back(fabric: Fabric) {
    let config = Config::new().receive_buffers(0, 0);
    let listener = listen(fabric, &config);
    for ending in ["the peer closes", "this end closes", "this end drops"] {
        let (client, server) = connect(&listener, &config);
        let pd = server.protection_domain().clone();
        let receives =
            [1, 2, 3, 4].map(|capacity| server.start_recv(Buffer::new(&pd, capacity).unwrap()).unwrap());
        match ending {
            "the peer closes" => client.close().unwrap(),
            "this end closes" => server.close().unwrap(),
            _ => drop(server),
        }
        let capacities = receives.map(|mut receive| {
            let (error, buffer) = receive.wait().unwrap_err().into_parts();
            assert_eq!(error.kind(), ErrorKind::Disconnected, "{ending}: {error}");
            buffer.unwrap().capacity()
        });
        assert_eq!(capacities, [1, 2, 3, 4], "{ending}");

        client.close().unwrap();
        let unsent = Buffer::new(client.protection_domain(), 5).unwrap();
        assert_eq!(client.start(Work::send(unsent)).unwrap_err().into_parts().1.unwrap().capacity(), 5);
    }
}

fn a_close_wakes_every_waiter(fabric: Fabric) {
    let (client, _server) = pair(fabric, &Config::new());
    thread::scope(|scope| {
        let waiters = [(); 3].map(|()| scope.spawn(|| client.recv()));
        thread::sleep(Duration::from_millis(100));
        client.close().unwrap();
        for waiter in waiters {
            assert_fails(waiter.join().unwrap(), ErrorKind::Disconnected, "closed at this end");
        }
    });
}

fn echo_server(fabric: Fabric) -> (Child, String) {
    let mut server = Child::spawn(example("echo_server").arg(fabric.v4(0).to_string()));
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    (server, address)
}

fn a_peer_that_never_answers_holds_a_close_until_its_deadline(fabric: Fabric) {
    let (mut server, address) = echo_server(fabric);
    let client =
        Connection::connect_with(address, &Config::new().close_timeout(Duration::from_millis(300))).unwrap();
    client.send(b"ping").unwrap();
    client.recv().unwrap();
    client.flush().unwrap();
    server.signal(libc::SIGSTOP);
    let start = Instant::now();
    client.close().unwrap();
    // The kernel would take 76 s to give up.
    assert!(start.elapsed() < Duration::from_secs(60));
}

fn every_waiting_call_fails_when_the_peer_is_killed(fabric: Fabric) {
    let (server, address) = echo_server(fabric);
    let reader = Connection::connect_with(&address, &Config::new()).unwrap();
    let poster = Connection::connect_with(&address, &Config::new().receive_buffers(0, 0)).unwrap();
    let mut receive = poster.start_recv(Buffer::new(poster.protection_domain(), 8).unwrap()).unwrap();
    thread::scope(|scope| {
        let waiters = [(); 2].map(|()| scope.spawn(|| reader.recv().is_err()));
        let operation = scope.spawn(|| receive.wait().unwrap_err().into_parts().1.is_some());
        assert!(!server.kill().status.success());
        assert!(waiters.into_iter().chain([operation]).all(|waiter| waiter.join().unwrap()));
    });
    assert!(reader.send(b"anyone?").is_err());
}

fn keep_alive_spares_a_quiet_peer_and_finds_a_dead_host(fabric: Fabric) {
    let interval = Duration::from_millis(100);
    let config = Config::new().keep_alive(interval).ack_timeout(testkit::ack_timeout(16));
    // Seven retries never end on Soft-RoCE, whoever asks for them.
    let (client, server) = connect(
        &listen(fabric, &config),
        &Config::new().retry_count(7).ack_timeout(testkit::ack_timeout(16)),
    );
    thread::sleep(interval * 5 / 2);
    exchange(&client, &server);

    // Soft-iWARP reaches its own address through the loopback interface.
    let cut = Netem::new("loss 100%");
    shell("tc qdisc add dev lo root netem loss 100%");
    let outcome = server.recv();
    shell("tc qdisc del dev lo root");
    drop(cut);
    // The words differ if a probe leaves just as the cut is made, and is refused rather than lost.
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn a_close_reports_what_the_peer_never_took(fabric: Fabric) {
    let listener = listen(fabric, &Config::new().receive_buffers(0, 0));
    let (client, _server) = connect(&listener, &Config::new().close_timeout(Duration::from_millis(200)));
    client.send(b"unheard").unwrap();
    assert_fails(client.close(), ErrorKind::TimedOut, "did not take all that was sent within 200ms");
    client.close().unwrap();

    let (client, server) = connect(&listener, &Config::new());
    client.send(b"unheard").unwrap();
    server.close().unwrap();
    assert!(client.flush().is_err());
}

/// A packet for a closed TCP socket resets it, with whatever it had yet to send.
fn a_reply_that_crosses_a_close_loses_nothing(fabric: Fabric) {
    const SIZE: usize = 60_000;
    let (client, server) =
        pair(fabric, &Config::new().receive_buffers(16, SIZE).close_timeout(testkit::PATIENCE));
    shell("tc qdisc add dev lo root netem delay 40ms");
    let receiver = thread::spawn(move || {
        let reply = |_: &ucma::net::Message| drop(server.send(b"got it"));
        std::iter::from_fn(|| server.recv().ok()).inspect(reply).count()
    });
    (0..12).for_each(|index| client.send(&pattern(index, SIZE)).unwrap());
    let closed = client.close();
    let received = receiver.join();
    shell("tc qdisc del dev lo root");
    closed.unwrap();
    assert_eq!(received.unwrap(), 12);
}
