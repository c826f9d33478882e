//! What connections and listeners tell of themselves.

use std::thread;

use testkit::{Fabric, eventually_eq, on_both};
use ucma::ErrorKind;
use ucma::net::{Config, Protocol, Stats};
use ucma::verbs::{Access, Region, Work};

use super::{connect, exchange, listen, pair};
use crate::support::{assert_fails, locked_bytes, pattern};

on_both!(counters_add_up, the_limits_are_the_peers, the_end_can_be_awaited_with_no_receive_buffers);

fn moved(stats: Stats) -> [u64; 6] {
    let Stats {
        messages_sent, bytes_sent, messages_received, bytes_received, bytes_written, bytes_read, ..
    } = stats;
    [messages_sent, bytes_sent, messages_received, bytes_received, bytes_written, bytes_read]
}

fn counters_add_up(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let (client, server) = connect(&listener, &Config::new());
    assert_eq!(client.stats().locked_bytes + server.stats().locked_bytes, locked_bytes());

    let region =
        Region::new(server.protection_domain(), 100, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    client.write(&[1; 100], region.remote()).unwrap();
    client.read(&mut [0; 70], region.remote()).unwrap();
    client.send(&pattern(0, 200_000)).unwrap();
    client.start(Work::send(b"abc")).unwrap().wait().unwrap();
    client.flush().unwrap();
    let message = bytes::Bytes::from(server.recv().unwrap());
    assert!(message == pattern(0, 200_000));
    assert_eq!(moved(client.stats()), [2, 200_003, 0, 0, 100, 70]);
    assert!(client.stats().credit_waits > 0 && client.stats().work_in_flight == 0);
    eventually_eq(|| (moved(server.stats()), server.stats().unread_messages), ([0, 0, 2, 200_003, 0, 0], 1));

    let short = server.recv().unwrap();
    assert_eq!(short.as_ptr(), bytes::Bytes::from(short).as_ptr());
    client.close().and(server.close()).unwrap();
    let (second_client, second_server) = connect(&listener, &Config::new());
    exchange(&second_client, &second_server);
    thread::scope(|scope| {
        scope.spawn(|| super::Connection::connect_with(listener.local_addr(), &Config::new()).unwrap_err());
        eventually_eq(|| listener.stats().pending, 1);
        listener.next().unwrap().reject(b"no").unwrap();
    });
    let stats = listener.stats();
    assert_eq!((stats.requests, stats.pending, stats.accepted, stats.open), (3, 0, 2, 1));
    assert_eq!(moved(stats.connections), [1, 4, 3, 200_007, 0, 0]);
    assert_eq!(stats.connections.locked_bytes, second_server.stats().locked_bytes);
}

fn the_limits_are_the_peers(fabric: Fabric) {
    let listener = listen(fabric, &Config::new().receive_buffers(10, 1000).max_message_size(5000));
    let limits = connect(&listener, &Config::new().queue_depth(7)).0.limits();
    assert_eq!(
        (limits.max_message_size, limits.peer_buffer_size, limits.window),
        (Some(5000), Some(1000), Some(8))
    );
    assert!(limits.max_inline >= 64 && limits.queue_depth == 7 && limits.read_depths.initiator == 16);
    let plain = connect(&listener, &Config::new().protocol(Protocol::Plain)).0.limits();
    assert_eq!((plain.max_message_size, plain.peer_buffer_size, plain.window), (None, None, None));
}

fn the_end_can_be_awaited_with_no_receive_buffers(fabric: Fabric) {
    for config in [Config::new().receive_buffers(0, 0), Config::new()] {
        let (client, server) = pair(fabric, &config);
        thread::scope(|scope| {
            let waiter = scope.spawn(|| server.closed());
            let region = Region::new(server.protection_domain(), 8, Access::REMOTE_READ).unwrap();
            client.read(&mut [0; 8], region.remote()).unwrap();
            assert!(!waiter.is_finished());
            client.close().unwrap();
            waiter.join().unwrap().unwrap();
        });
        client.closed().unwrap();
    }

    let (client, server) = pair(fabric, &Config::new());
    client.send(b"unread").unwrap();
    let crash = move || {
        let _dropped_by_the_panic = client;
        std::panic::resume_unwind(Box::new(()));
    };
    assert!(thread::spawn(crash).join().is_err());
    assert_fails(server.closed(), ErrorKind::ConnectionReset, "before the peer had finished");
    assert_eq!(&*server.recv().unwrap(), b"unread");
}
