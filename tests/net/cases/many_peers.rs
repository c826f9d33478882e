//! Connections that share completion queues.

use std::thread;
use std::time::Duration;

use testkit::{
    Fabric, Impairment, assert_offsets, eventually, mixed_pieces, offsets, on_both, on_roce, open_descriptors,
};
use ucma::ErrorKind;
use ucma::net::{Config, Pool, Protocol};
use ucma::verbs::{Access, Buffer, Region, Work};

use super::{connect, exchange, listen};
use crate::support::{assert_fails, assert_nothing_is_left, locked_bytes, pattern};

on_both!(
    an_idle_connection_locks_a_page_and_has_no_descriptor,
    a_peer_that_floods_or_stalls_starves_no_other,
    each_keeps_its_own_domain_and_ends_alone,
);
on_both!(guest: a_flood_crosses_a_delayed_and_lossy_link_and_leaves_nothing_locked);
on_roce!(a_pool_keeps_shared_queues_apart);

fn shared() -> Config {
    Config::new().shared_queues(true)
}

fn an_idle_connection_locks_a_page_and_has_no_descriptor(fabric: Fabric) {
    const COUNT: usize = 20;
    let (listener, config) = (listen(fabric, &shared()), shared().protocol(Protocol::Ucma));
    let first = connect(&listener, &config);
    exchange(&first.0, &first.1);
    let (descriptors, locked) = (open_descriptors(), locked_bytes());

    let pairs: Vec<_> = (0..COUNT).map(|_| connect(&listener, &config)).collect();
    for (index, (client, server)) in pairs.iter().enumerate() {
        let message = pattern(index, [0, 508, 509, 5000, 100_000][index % 5]);
        client.send(&message).unwrap();
        server.send(&server.recv().unwrap()).unwrap();
        assert!(*client.recv().unwrap() == *message, "message {index}");
    }
    // On iWARP the byte that probes read has a page of its own.
    let each = if fabric.is_iwarp() { 8192 } else { 4096 };
    eventually("the spares are freed", || locked_bytes() - locked == 2 * COUNT * each);
    assert_eq!(listener.stats().connections.locked_bytes, (1 + COUNT) * each);
    assert!(open_descriptors() <= descriptors + 1);
    drop((listener, first, pairs));
    assert_nothing_is_left();
}

/// Most of these messages are queued, and are cut wherever a frame ends.
fn a_flood_crosses_a_delayed_and_lossy_link_and_leaves_nothing_locked(fabric: Fabric) {
    let link = Impairment::new(fabric, "");
    let (client, server) = connect(&listen(fabric, &shared()), &shared().protocol(Protocol::Ucma));
    let (pieces, idle) = (mixed_pieces(&mut testkit::rng(), 512 << 10, 8300), locked_bytes());
    link.change("delay 2ms loss 0.1%");
    thread::scope(|scope| {
        scope.spawn(|| pieces.iter().for_each(|piece| client.send(&offsets(1, piece.clone())).unwrap()));
        for piece in &pieces {
            let message = server.recv().unwrap();
            assert_eq!(message.len(), piece.len());
            assert_offsets(1, piece.start, &message);
        }
    });
    assert_eq!(server.stats().bytes_received, 512 << 10);
    eventually("the large buffers are freed", || locked_bytes() == idle);
}

fn a_peer_that_floods_or_stalls_starves_no_other(fabric: Fabric) {
    let listener = listen(fabric, &shared().max_unread(8192).io_timeout(Duration::from_secs(1)));
    let impatient = Config::new().max_unread(8192).io_timeout(Duration::from_secs(1));
    let (flooder, flooded) = connect(&listener, &impatient);
    let (staller, stalled) = connect(&listener, &impatient);
    for sender in [&flooder, &stalled] {
        let error = (0..1000).find_map(|index| sender.send(&pattern(index, 3000)).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
    assert!(stalled.stats().credit_waits > 0);

    // A plain peer cannot send in parts, and so gets buffers of the usual size.
    for config in [Config::new(), Config::new().protocol(Protocol::Plain)] {
        let (client, server) = connect(&listener, &config);
        client.send(&pattern(0, 4096)).unwrap();
        let message = std::iter::repeat_with(|| server.recv()).take(30).find_map(Result::ok).unwrap();
        assert!(*message == *pattern(0, 4096));
    }
    assert!(*flooded.recv().unwrap() == *pattern(0, 3000) && *staller.recv().unwrap() == *pattern(0, 3000));
}

fn each_keeps_its_own_domain_and_ends_alone(fabric: Fabric) {
    let listener = listen(fabric, &shared());
    let [(owner, its_server), (stranger, other_server)] = [(); 2].map(|()| connect(&listener, &shared()));
    let region = Region::new(its_server.protection_domain(), 8, Access::REMOTE_READ).unwrap();
    assert!(stranger.read(&mut [0; 8], region.remote()).is_err());
    let error = assert_fails(other_server.closed(), ErrorKind::ConnectionReset, "refused an access");
    assert!(!error.to_string().contains("is gone"), "it never had a region: {error}");
    owner.read(&mut [0; 8], region.remote()).unwrap();
    exchange(&owner, &its_server);
}

fn a_pool_keeps_shared_queues_apart(fabric: Fabric) {
    let pool = Pool::new(4);
    let config = shared().pool(&pool).receive_buffers(0, 0);
    let listener = listen(fabric, &config);
    for round in 0..2 {
        let (client, server) = connect(&listener, &config);
        assert_eq!(pool.len(), 0);
        let offer = || server.start_recv(Buffer::new(server.protection_domain(), 8).unwrap()).unwrap();
        let [mut filled, mut unused] = [offer(), offer()];
        client.start(Work::send(&[round][..])).unwrap().wait().unwrap();
        client.close().and(server.close()).unwrap();
        assert_eq!(filled.wait().unwrap().buffer().unwrap()[..], [round]);
        assert!(unused.wait().unwrap_err().into_parts().1.is_some());
        assert_eq!(pool.len(), 2);
        // Timewait.
        thread::sleep(Duration::from_secs(if round == 0 { 4 } else { 0 }));
    }
}
