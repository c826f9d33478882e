//! The fuzzers' drivers on seeded random bytes, and the inputs with which they found faults.

use std::panic;

use ucma_model::fuzz;

/// Runs `check` on random inputs, and prints the one that fails.
fn on_random_bytes<T>(runs: usize, longest: usize, check: fn(&[u8]) -> T) -> Vec<T> {
    let mut rng = testkit::rng();
    let run = |_| {
        let mut data = vec![0; rng.usize(..longest)];
        rng.fill(&mut data);
        panic::catch_unwind(|| check(&data))
            .unwrap_or_else(|_| panic!("failed on b\"{}\"", data.escape_ascii()))
    };
    (0..runs).map(run).collect()
}

#[test]
fn no_sequence_of_calls_loses_misdelivers_or_leaks() {
    let runs = on_random_bytes(3000, 2000, fuzz::calls);
    let total = |count: fn(&fuzz::Reach) -> usize| runs.iter().map(count).sum::<usize>();
    let reached = [total(|run| run.established), total(|run| run.stale), total(|run| run.orphans)];
    eprintln!("connections, stale events and orphans: {reached:?}");
    assert!(reached.iter().all(|&count| count > 10), "the inputs miss the races");
}

#[test]
fn no_reply_of_the_kernel_causes_a_panic() {
    on_random_bytes(10_000, 1000, fuzz::decode);
}

#[test]
fn a_damaged_address_is_refused_or_prints_as_it_parses() {
    let mut rng = testkit::rng();
    let addresses = ["192.0.2.1:7471", "[2001:db8::1]:7471", "[fe80::1%lo]:7471", "[::ffff:1.2.3.4%1]:0"];
    for address in addresses.iter().cycle().take(4000) {
        let mut text = address.as_bytes().to_vec();
        let at = rng.usize(..text.len());
        text.splice(at..at + rng.usize(..2), rng.choice(*b"[]:%.019afx \0\n\x1b"));
        fuzz::decode(&text);
    }
}
