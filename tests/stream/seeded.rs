//! Random sizes, paces and moments of closing. `UCMA_SEED` repeats the choices.

use std::io::{IoSlice, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::Duration;

use testkit::{Fabric, Rng, on_both, rng};
use ucma::net::{Config, Stream};

use crate::pair::{assert_closed, config, pair_with, random_bytes};

on_both!(both_directions_deliver_exactly, closing_at_any_point_loses_nothing);

/// From 1 byte to 128 KiB, with every magnitude as likely.
pub fn random_size(rng: &mut Rng) -> usize {
    let magnitude = rng.u32(0..=17);
    rng.usize(1..=1 << magnitude)
}

pub fn random_config(rng: &mut Rng) -> Config {
    let (send, receive) = (random_size(rng) * 2, random_size(rng) * 2);
    config().stream_buffers(send, receive).max_inline([0, 64][rng.usize(..2)])
}

/// Writes until all is written or the stream is closed, and says how much it took.
fn write_randomly(mut stream: &Stream, bytes: &[u8], mut rng: Rng) -> usize {
    let mut written = 0;
    while written < bytes.len() {
        let piece = &bytes[written..bytes.len().min(written + random_size(&mut rng))];
        let (first, second) = piece.split_at(rng.usize(..=piece.len()));
        let slices = [IoSlice::new(first), IoSlice::new(second)];
        match if rng.bool() { stream.write(piece) } else { stream.write_vectored(&slices) } {
            Ok(len) => written += len,
            Err(error) => {
                assert_closed(&error);
                break;
            }
        }
    }
    written
}

/// Reads up to `limit` bytes, now and then dawdling if it `is_slow`.
fn read_randomly(mut stream: &Stream, limit: usize, is_slow: bool, mut rng: Rng) -> Vec<u8> {
    let (mut bytes, mut piece) = (Vec::new(), vec![0; 1 << 17]);
    loop {
        let len = stream.read(&mut piece[..random_size(&mut rng).min(limit - bytes.len())]).unwrap();
        if len == 0 {
            return bytes;
        }
        bytes.extend_from_slice(&piece[..len]);
        if is_slow && rng.u8(..16) == 0 {
            thread::sleep(Duration::from_millis(rng.u64(1..8)));
        }
    }
}

/// Both ends write `len` bytes at once, and one reads slowly.
pub fn exchange(client: &Stream, server: &Stream, len: usize, rng: &mut Rng) {
    let is_server_slow = rng.bool();
    thread::scope(|scope| {
        for (from, to, is_slow) in [(client, server, is_server_slow), (server, client, !is_server_slow)] {
            let (bytes, for_writer, for_reader) = (random_bytes(rng, len), rng.fork(), rng.fork());
            let reader = scope.spawn(move || read_randomly(to, usize::MAX, is_slow, for_reader));
            scope.spawn(move || {
                assert_eq!(write_randomly(from, &bytes, for_writer), len);
                from.shutdown(Shutdown::Write).unwrap();
                assert!(reader.join().unwrap() == bytes, "wrong bytes arrived");
            });
        }
    });
    client.close().unwrap();
    server.close().unwrap();
}

/// One end closes in the midst of traffic both ways. The other gets exactly what its writes had taken.
pub fn close_midway(fabric: Fabric, rng: &mut Rng) {
    let (client, server) = pair_with(fabric, &random_config(rng));
    let (leaver, stayer) = if rng.bool() { (&client, &server) } else { (&server, &client) };
    let [outward, inward] = [(); 2].map(|()| random_bytes(rng, 400_000));
    let (limit, is_slow) = (random_size(rng) - 1, rng.bool());
    let [first, second, third] = [(); 3].map(|()| rng.fork());
    thread::scope(|scope| {
        let written = scope.spawn(|| write_randomly(leaver, &outward, first));
        scope.spawn(|| write_randomly(stayer, &inward, second));
        let arrived = scope.spawn(|| read_randomly(stayer, usize::MAX, is_slow, third));
        assert!(read_randomly(leaver, limit, false, rng.fork()) == inward[..limit], "wrong bytes arrived");
        leaver.close().unwrap();
        let (written, arrived) = (written.join().unwrap(), arrived.join().unwrap());
        assert_eq!(arrived.len(), written);
        assert!(arrived == outward[..written], "wrong bytes arrived");
    });
}

pub fn exchange_randomly(fabric: Fabric, rng: &mut Rng) {
    let (client, server) = pair_with(fabric, &random_config(rng));
    exchange(&client, &server, rng.usize(..600_000), rng);
}

fn both_directions_deliver_exactly(fabric: Fabric) {
    let mut rng = rng();
    (0..3).for_each(|_| exchange_randomly(fabric, &mut rng));
}

fn closing_at_any_point_loses_nothing(fabric: Fabric) {
    let mut rng = rng();
    (0..8).for_each(|_| close_midway(fabric, &mut rng));
}
