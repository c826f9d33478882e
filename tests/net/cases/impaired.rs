//! Healthy connections on links that are not.

use std::io::IoSlice;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Fabric, Impairment, PATIENCE, assert_offsets, mixed_pieces, offsets, on_both, on_roce, shell};
use ucma::net::Config;
use ucma::verbs::{Access, Buffer, Region, Work};

use super::{Connection, exchange, listen, pair};

on_both!(guest: every_kind_of_traffic_crosses_a_delayed_and_lossy_link, a_busy_connection_outlasts_an_outage);
on_both!(an_empty_read_disturbs_no_sender);
on_roce!(guest: ends_with_different_mtus_use_the_smaller);

/// Each piece goes as a message, and is then written and read back, by turns with and without a copy.
fn every_kind_of_traffic_crosses_a_delayed_and_lossy_link(fabric: Fabric) {
    let (mut rng, total) = (testkit::rng(), if fabric.is_iwarp() { 2 << 20 } else { 512 << 10 });
    let link = Impairment::new(fabric, "");
    let (client, server) = pair(fabric, &Config::new());
    let far =
        Region::new(server.protection_domain(), total, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
    let near = Region::new(client.protection_domain(), total, Access::READ_SINK).unwrap();
    let pieces = mixed_pieces(&mut rng, total, 100_000);
    link.change("delay 2ms loss 0.1%");
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut message = Vec::new();
            for piece in &pieces {
                server.recv_into(&mut message).unwrap();
                assert_eq!(message.len(), piece.len());
                assert_offsets(1, piece.start, &message);
            }
        });
        for piece in &pieces {
            let bytes = offsets(1, piece.clone());
            let (front, back) = bytes.split_at(rng.usize(..=bytes.len()));
            client.send_vectored(&[front, &[], back].map(IoSlice::new)).unwrap();
        }
    });

    let place = |piece: &std::ops::Range<usize>| (piece.clone(), far.remote().slice(piece.clone()).unwrap());
    let (copied, direct): (Vec<_>, Vec<_>) = pieces.iter().map(place).partition(|_| rng.u8(..4) == 0);
    near.write_at(0, &offsets(2, 0..total)).unwrap();
    client.write_ranges(&near, &direct, PATIENCE).unwrap();
    near.write_at(0, &vec![0; total]).unwrap();
    copied.iter().for_each(|(piece, to)| client.write(&offsets(2, piece.clone()), *to).unwrap());
    client.read_ranges(&near, &direct, PATIENCE).unwrap();
    let mut back = vec![0; total];
    near.read_at(0, &mut back).unwrap();
    copied.iter().for_each(|(piece, from)| client.read(&mut back[piece.clone()], *from).unwrap());
    assert_offsets(2, 0, &back);
}

/// Reordered answers can make Soft-RoCE fail the queue pair, and report the read that it was at as a success.
fn a_read_that_succeeds_is_whole(fabric: Fabric) {
    const LEN: usize = 16_001;
    let link = Impairment::new(fabric, "");
    for salt in 0..4 {
        link.change("");
        let (client, server) = pair(fabric, &Config::new());
        let far = Region::new(server.protection_domain(), LEN, Access::REMOTE_READ).unwrap();
        far.write_at(0, &offsets(salt, 0..LEN)).unwrap();
        link.change("delay 2ms reorder 5%");
        let read = || {
            client.start(Work::read(Buffer::new(client.protection_domain(), LEN).unwrap(), far.remote())).ok()
        };
        let deadline = Instant::now() + Duration::from_secs(1);
        while Instant::now() < deadline
            && let Some(reads) = (0..8).map(|_| read()).collect::<Option<Vec<_>>>()
        {
            for bytes in reads.into_iter().filter_map(|mut read| read.wait().ok()?.into_buffer()) {
                assert!(*bytes == offsets(salt, 0..LEN), "a read has succeeded with bytes missing");
            }
        }
    }
}

fn a_busy_connection_outlasts_an_outage(fabric: Fabric) {
    let link = Impairment::new(fabric, "");
    let (client, server) = pair(fabric, &Config::new());
    exchange(&client, &server);
    link.change("loss 100%");
    thread::scope(|scope| {
        scope.spawn(|| client.send(&offsets(1, 0..200_000)).and_then(|()| client.flush()).unwrap());
        thread::sleep(Duration::from_secs(5));
        link.change("");
        assert!(*server.recv().unwrap() == offsets(1, 0..200_000));
    });
}

fn an_empty_read_disturbs_no_sender(fabric: Fabric) {
    let (client, owner) = pair(fabric, &Config::new());
    let region = Region::new(owner.protection_domain(), 8, Access::REMOTE_READ).unwrap();
    let sink = Region::new(client.protection_domain(), 8, Access::READ_SINK).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (0..30).for_each(|_| owner.send(&[7; 64 << 10]).unwrap()));
        for _ in 0..30 {
            client.read(&mut [], region.remote()).unwrap();
            let read = Work::read(sink.slice(..).unwrap(), region.remote().slice(..0).unwrap());
            assert_eq!(client.start(read).unwrap().wait().unwrap().byte_len(), 0);
            assert_eq!(client.recv().unwrap().len(), 64 << 10);
        }
    });
}

fn ends_with_different_mtus_use_the_smaller(fabric: Fabric) {
    struct Jumbo(&'static str);
    impl Drop for Jumbo {
        fn drop(&mut self) {
            shell(&format!("ip link set {} mtu 1500", self.0));
        }
    }

    for interface in [Fabric::roce_peer().interface.name, fabric.interface.name] {
        let _jumbo = Jumbo(interface);
        shell(&format!("ip link set {interface} mtu 9000"));
        let (client, server) = pair(fabric, &Config::new());
        for (from, to) in [(&client, &server), (&server, &client)] {
            from.send(&offsets(1, 0..20_000)).unwrap();
            assert!(*to.recv().unwrap() == offsets(1, 0..20_000));
        }
    }
}

mod long {
    use super::*;

    on_roce!(guest: lost_packets_fail_no_close_after_an_orderly_end, a_read_that_succeeds_is_whole);

    fn lost_packets_fail_no_close_after_an_orderly_end(fabric: Fabric) {
        // Linux 6.1 resends every 2 s, so with the default a goodbye gets three tries, and one in 5,000 loses all.
        let config = Config::new().close_timeout(Duration::from_secs(15));
        let (listener, _link) = (listen(fabric, &config), Impairment::new(fabric, "loss 3%"));
        // A client whose connect loses a packet waits seconds for the kernel to resend it.
        let visit = || {
            let client = Connection::connect_with(listener.local_addr(), &config)?;
            client.send(b"ping").and_then(|()| client.recv()).and_then(|_| client.close())
        };
        let echo = |server: Connection| {
            while let Some(message) = server.next_message()? {
                server.send(&message)?;
            }
            server.close()
        };
        thread::scope(|scope| {
            // Else the server would wait for ever for the visits of a client that has failed.
            let visits = || (0..10).try_for_each(|_| visit()).inspect_err(|_| listener.shutdown());
            let clients: Vec<_> = (0..40).map(|_| scope.spawn(visits)).collect();
            let servers: Vec<_> = (0..400)
                .map_while(|_| listener.accept().ok())
                .map(|server| scope.spawn(move || echo(server)))
                .collect();
            clients.into_iter().chain(servers).for_each(|end| end.join().unwrap().unwrap());
        });
    }
}
