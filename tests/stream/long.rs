//! Tests that take minutes in the guest.

use std::io::{Read, Write};
use std::{fs, thread};

use testkit::{CountingAllocator, Fabric, on_both, rng};

use crate::pair::{pair, random_bytes};
use crate::seeded::{close_midway, exchange_randomly};

on_both!(memory_stays_flat_over_a_gibibyte, many_random_streams);

/// From the page tables, since the counts in `status` lag by up to 64 pages for each thread.
fn resident_kib() -> usize {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn memory_stays_flat_over_a_gibibyte(fabric: Fabric) {
    /// Not a multiple of the ring's size, so that stale bytes would show.
    const BLOCK: usize = (1 << 20) + 1;
    const WARM_UP: usize = 8;
    let (mut client, mut server) = pair(fabric);
    let block = random_bytes(&mut rng(), BLOCK);
    let (before, after) = thread::scope(|scope| {
        scope.spawn(|| (0..WARM_UP + 1024).for_each(|_| client.write_all(&block).unwrap()));
        let mut arrived = vec![0; BLOCK];
        let mut usage_after = |blocks| {
            for _ in 0..blocks {
                server.read_exact(&mut arrived).unwrap();
                assert!(arrived == block, "wrong bytes arrived");
            }
            (CountingAllocator::live_bytes(), resident_kib())
        };
        (usage_after(WARM_UP), usage_after(1024))
    });
    eprintln!("heap bytes and resident KiB: {before:?} before, {after:?} after");
    assert!(after.0 <= before.0 + 4096 && after.1 <= before.1 + 64);
}

fn many_random_streams(fabric: Fabric) {
    let mut rng = rng();
    for _ in 0..40 {
        exchange_randomly(fabric, &mut rng);
        (0..5).for_each(|_| close_midway(fabric, &mut rng));
    }
}
