//! Checked bytes over links that delay, lose and reorder packets.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::thread;

use testkit::{Fabric, Impairment, assert_offsets, mixed_pieces, offsets, on_both};
use ucma::net::Stream;

use crate::pair::{config, pair, pair_with};

on_both!(guest: mixed_writes_cross_a_delayed_and_lossy_link, a_small_ring_fills_a_large_one);

testkit::on_roce!(guest: reordered_packets_only_slow_it_down);

fn write_pieces(mut stream: &Stream, salt: u64, pieces: &[Range<usize>]) {
    pieces.iter().for_each(|piece| stream.write_all(&offsets(salt, piece.clone())).unwrap());
    stream.shutdown(Shutdown::Write).unwrap();
}

fn read_all(mut stream: &Stream, salt: u64, total: usize) {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes.len(), total);
    assert_offsets(salt, 0, &bytes);
}

/// Both ends write at once.
fn exchange((client, server): (Stream, Stream), pieces: &[Range<usize>]) {
    let total = pieces.last().unwrap().end;
    thread::scope(|scope| {
        for (salt, writer, reader) in [(1, &client, &server), (2, &server, &client)] {
            scope.spawn(move || write_pieces(writer, salt, pieces));
            scope.spawn(move || read_all(reader, salt, total));
        }
    });
}

fn mixed_writes_cross_a_delayed_and_lossy_link(fabric: Fabric) {
    let (ends, total) = (pair(fabric), if fabric.is_iwarp() { 16 << 20 } else { 1 << 20 });
    let _link = Impairment::new(fabric, "delay 5ms loss 0.1%");
    exchange(ends, &mixed_pieces(&mut testkit::rng(), total, 100_000));
}

/// The sender laps its ring several times while TCP still holds the first bytes.
fn a_small_ring_fills_a_large_one(fabric: Fabric) {
    let ends = pair_with(fabric, &config().stream_buffers(128 << 10, 1 << 20));
    let _link = Impairment::new(fabric, "delay 5ms");
    let pieces: Vec<_> = (0..2 << 20).step_by(8192).map(|start| start..start + 8192).collect();
    exchange(ends, &pieces);
}

/// Soft-RoCE spends a retry on each packet that is out of order, and renews them only at the end of a write.
fn reordered_packets_only_slow_it_down(fabric: Fabric) {
    let (link, ends) = (Impairment::new(fabric, ""), pair(fabric));
    link.change("delay 2ms reorder 10%");
    exchange(ends, &mixed_pieces(&mut testkit::rng(), 400_000, 200_000));
}
