//! Messages of random sizes with random pauses, under packet loss and kills.

use std::time::Duration;
use std::{env, thread};

use testkit::{Child, Fabric, Impairment, PATIENCE, Rng, on_both, rerun, rng, role};
use ucma::ErrorKind;
use ucma::net::Config;

use super::{Connection, listen, pair};
use crate::support::pattern;

on_both!(guest: every_byte_arrives_under_loss);
on_both!(no_kill_passes_for_an_orderly_end);

fn every_byte_arrives_under_loss(fabric: Fabric) {
    both_ways(fabric, 18, 30);
}

fn no_kill_passes_for_an_orderly_end(fabric: Fabric) {
    kills(fabric, 4);
}

mod long {
    use super::*;

    on_both!(guest: sixteen_mebibytes_arrive_under_loss, none_of_many_kills_passes_for_an_orderly_end);

    fn sixteen_mebibytes_arrive_under_loss(fabric: Fabric) {
        both_ways(fabric, 24, 30);
    }

    fn none_of_many_kills_passes_for_an_orderly_end(fabric: Fabric) {
        kills(fabric, 40);
    }
}

/// Sizes of every order of magnitude up to 2 to the power of `bits`, with both extremes.
fn sizes(seed: u64, bits: u32, count: usize) -> Vec<usize> {
    let mut rng = Rng::with_seed(seed);
    let mut sizes: Vec<_> = (2..count).map(|_| 1 << rng.u32(..=bits)).collect();
    sizes.iter_mut().for_each(|size| *size = rng.usize(..=*size));
    sizes.extend([0, 1 << bits]);
    rng.shuffle(&mut sizes);
    sizes
}

fn pause(rng: &mut Rng) {
    thread::sleep(Duration::from_millis(rng.u64(..8).pow(2) * u64::from(rng.bool())));
}

fn send_all(connection: &Connection, sizes: &[usize], mut rng: Rng) {
    for (index, &size) in sizes.iter().enumerate() {
        connection.send(&pattern(index, size)).unwrap();
        pause(&mut rng);
    }
}

/// How many came, and how the connection then ended.
fn receive_all(connection: &Connection, sizes: &[usize], mut rng: Rng) -> (usize, ucma::Result<()>) {
    let mut index = 0;
    loop {
        match connection.next_message() {
            Ok(Some(message)) => assert!(*message == *pattern(index, sizes[index]), "message {index}"),
            end => return (index, end.map(drop)),
        }
        index += 1;
        pause(&mut rng);
    }
}

fn both_ways(fabric: Fabric, bits: u32, count: usize) {
    let mut rng = rng();
    let link = Impairment::new(fabric, "");
    let config = Config::new()
        .ack_timeout(testkit::ack_timeout(16))
        .close_timeout(PATIENCE)
        .max_unread(1 << rng.u32(10..=bits));
    let (client, server) = pair(fabric, &config);
    link.change(if bits > 20 { "loss 0.1%" } else { "loss 0.5%" });
    let plans = [(); 2].map(|()| sizes(rng.u64(..), bits, count));
    thread::scope(|scope| {
        for (sender, receiver, sizes) in [(&client, &server, &plans[0]), (&server, &client, &plans[1])] {
            let (for_sender, for_receiver) = (rng.fork(), rng.fork());
            scope.spawn(move || {
                send_all(sender, sizes, for_sender);
                sender.shutdown().unwrap();
            });
            scope.spawn(move || {
                let (received, end) = receive_all(receiver, sizes, for_receiver);
                assert!(received == count && end.is_ok(), "after {received}: {end:?}");
            });
        }
    });
    link.change("");
    client.close().and(server.close()).unwrap();
}

fn kills(fabric: Fabric, rounds: usize) {
    const COUNT: usize = 12;
    if let Some(seed) = role() {
        let client = Connection::connect_with(env::var("SERVER").unwrap(), &Config::new()).unwrap();
        let seed = seed.parse().unwrap();
        return send_all(&client, &sizes(seed, 17, COUNT), Rng::with_seed(seed));
    }
    let (mut rng, listener) = (rng(), listen(fabric, &Config::new()));
    for _ in 0..rounds {
        let (seed, delay) = (rng.u64(..), Duration::from_millis(rng.u64(..30).pow(2)));
        let client = Child::spawn(rerun(&seed.to_string()).env("SERVER", listener.local_addr().to_string()));
        let server = listener.accept().unwrap();
        let killer = thread::spawn(move || {
            thread::sleep(delay);
            drop(client);
        });
        match receive_all(&server, &sizes(seed, 17, COUNT), rng.fork()) {
            (received, Ok(())) => assert_eq!(received, COUNT, "an orderly end after a missing message"),
            (_, Err(error)) => assert!(
                matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted),
                "{error}"
            ),
        }
        killer.join().unwrap();
    }
}
