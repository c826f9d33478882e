use std::ops::Range;
use std::thread;
use std::time::Duration;

use testkit::{Fabric, Impairment, PATIENCE, eventually, on_both, on_roce, rng};
use ucma::ErrorKind;
use ucma::net::Config;
use ucma::verbs::{Access, Region, RemoteRegion};

use super::{Connection, exchange, pair};
use crate::support::{assert_fails, pattern};

on_both!(scattered_ranges_go_there_and_back_beside_messages, a_bad_list_moves_nothing);
on_both!(guest: a_transfer_that_times_out_keeps_its_ranges_until_it_lands);
on_roce!(a_refused_range_fails_the_transfer);

fn region(connection: &Connection, bytes: Vec<u8>) -> Region {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::READ_SINK;
    Region::register(connection.protection_domain(), bytes, access).unwrap()
}

fn scattered_ranges_go_there_and_back_beside_messages(fabric: Fabric) {
    const SIZE: usize = 3 << 19;
    // Short ones across a page boundary, an empty one, and one that has to be cut.
    let mut places: Vec<Range<usize>> =
        (1..60).map(|page| page * 4096 - 9..page * 4096 + page % 40).collect();
    places.extend([5..5, 300_000..SIZE]);
    rng().shuffle(&mut places);

    for depth in [1, 16] {
        let (client, server) = pair(fabric, &Config::new().queue_depth(depth));
        let (sent, mut expected) = (pattern(1, SIZE), vec![0; SIZE]);
        let (source, sink) = (region(&client, sent.clone()), region(&client, vec![0; SIZE]));
        let far = region(&server, vec![0; SIZE]);
        // Here they lie one after another.
        let (mut ranges, mut offset) = (Vec::new(), 0);
        for place in &places {
            ranges.push((offset..offset + place.len(), far.remote().slice(place.start..).unwrap()));
            expected[place.clone()].copy_from_slice(&sent[offset..offset + place.len()]);
            offset += place.len();
        }

        thread::scope(|scope| {
            scope.spawn(|| (0..5).for_each(|_| exchange(&client, &server)));
            client.write_ranges(&source, &ranges, PATIENCE).unwrap();
            client.read_ranges(&sink, &ranges, PATIENCE).unwrap();
        });
        assert!(far.into_inner::<Vec<u8>>().unwrap() == expected);
        assert!(sink.into_inner::<Vec<u8>>().unwrap()[..offset] == sent[..offset]);
        client.close().unwrap();
    }
}

fn a_bad_list_moves_nothing(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    let (near, far) = (region(&client, vec![1; 8]), region(&server, vec![0; 4]));
    let write = |last| client.write_ranges(&near, &[(0..4, far.remote()), (last, far.remote())], PATIENCE);
    assert_fails(write(6..9), ErrorKind::InvalidInput, "range 1, 6..9, is not within");
    assert_fails(write(0..5), ErrorKind::TooLarge, "range 1 has 5 bytes");
    assert_fails(
        client.write_ranges(&far, &[(0..4, far.remote())], PATIENCE),
        ErrorKind::InvalidInput,
        "another protection domain",
    );
    client.read_ranges(&near, &[], PATIENCE).unwrap();
    exchange(&client, &server);
    assert_eq!(far.into_inner::<Vec<u8>>().unwrap(), [0; 4]);
}

fn a_transfer_that_times_out_keeps_its_ranges_until_it_lands(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    let (near, far) = (region(&client, vec![0; 8]), region(&server, vec![1; 4]));
    exchange(&client, &server);
    let outage = Impairment::new(fabric, "loss 100%");
    let outcome = client.read_ranges(&near, &[(4..8, far.remote())], Duration::from_millis(50));
    assert_fails(outcome, ErrorKind::TimedOut, "read the peer's memory");
    assert_fails(near.write_at(4, b"new"), ErrorKind::InvalidState, "unfinished work");
    near.write_at(0, b"free").unwrap();

    drop(outage);
    eventually("the read has landed", || client.flush().is_ok() && near.write_at(4, b"new").is_ok());
    assert_eq!(near.into_inner::<Vec<u8>>().unwrap(), b"freenew\x01");
}

fn a_refused_range_fails_the_transfer(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    let (near, far) = (region(&client, vec![1; 8]), region(&server, vec![0; 8]));
    let mut ranges = vec![(0..8, far.remote()); 100];
    ranges[43].1 = RemoteRegion::new(far.remote().address() + 4, 8, far.remote().key());
    assert_fails(
        client.write_ranges(&near, &ranges, PATIENCE),
        ErrorKind::PermissionDenied,
        "refused access",
    );
}
