//! For each scenario of `ucma selftest`, a broken adapter that fails it.

use testkit::{Fabric, on_iwarp, on_roce, run};

use crate::imitating;
use crate::support::{Records, text, ucma};

on_roce!(guest: selftest_catches_corruption, selftest_catches_a_device_without_queue_pairs);
on_roce!(guest: selftest_catches_wrong_data, selftest_catches_silence, selftest_catches_open_memory);
on_iwarp!(guest: selftest_catches_reversed_read_depths);

fn selftest(faults: &str, arguments: &str, fabric: Fabric) -> Records {
    let mut command = ucma(&format!("selftest --json --device {} {arguments}", fabric.device));
    let healthy = if fabric.is_iwarp() { "qedr_iwarp" } else { "rxe" };
    run(imitating(&format!("{healthy} {faults}"), &mut command)).into()
}

fn statuses(records: &Records) -> Vec<&str> {
    records.all("scenario").iter().map(|record| text(&record["status"])).collect()
}

/// Checks that an adapter with `faults` fails `scenario` with those words, though it passes `messages`.
#[track_caller]
fn catches(faults: &str, scenario: &str, words: &str, fabric: Fabric) {
    let records = selftest(faults, &format!("--only messages,{scenario}"), fabric);
    assert!(text(&records.one("error")["message"]).starts_with(scenario), "{records:?}");
    assert!(text(&records.one("error")["message"]).contains(words), "{records:?}");
    assert_eq!(records.one("selftest_summary")["ok"], 1);
}

/// None of `packing`'s messages is long enough for this fault, unless they are packed.
fn selftest_catches_corruption(fabric: Fabric) {
    let only = "--only connect,messages,reads_and_writes,stream,packing,delivery";
    let records = selftest("corrupts_data", only, fabric);
    let records = records.fails(5, "messages on rxe0/1: the data came back wrong: byte");
    assert_eq!(statuses(&records), ["ok", "failed", "failed", "failed", "failed", "failed"]);
}

fn selftest_catches_a_device_without_queue_pairs(fabric: Fabric) {
    let records = selftest("refuses_queue_pairs", "", fabric).fails(3, "cannot create a queue pair");
    assert_eq!(statuses(&records), [&["failed"][..], &["skipped"; 19]].concat());
}

fn selftest_catches_wrong_data(fabric: Fabric) {
    catches("loses_rejection_data", "reject", "cannot connect", fabric);
    catches("corrupts_after_reset", "pool", "came back wrong", fabric);
    catches("shortens_reads", "rails", "came back wrong", fabric);
    catches("corrupts_long_sends", "long_message", "came back wrong", fabric);
    catches("empties_chained_writes", "batches", "came back wrong", fabric);
    let records = selftest("holds_12_receives", "--only connect,full_window --timeout 4s", fabric);
    assert_eq!(statuses(&records), ["ok", "failed"]);
}

/// These take until a timeout, so they run at once.
fn selftest_catches_silence(fabric: Fabric) {
    let cases = [
        ("loses_probes", "keep_alive", "no probe was sent"),
        ("misnumbers_completions", "shared_queues", "receive"),
        ("loses_disconnects", "killed_peer", "death went unreported"),
        ("ignores_solicited_arming", "solicited", "woke nobody"),
    ];
    std::thread::scope(|scope| {
        for (faults, scenario, words) in cases {
            let arguments = format!("--only {scenario} --timeout 4s");
            scope.spawn(move || selftest(faults, &arguments, fabric).fails(4, words));
        }
    });
}

fn selftest_catches_open_memory(fabric: Fabric) {
    let after = |what| format!("could change and read the listener's memory after {what}");
    catches("ignores_error_state", "fence", &after("a fence"), fabric);
    catches("keeps_rights", "revocation", &after("its rights"), fabric);
    let all = ["a close", "a drop", "an abort"].map(after).join("; the client ");
    catches("ignores_error_state outlives_destroy", "endings", &all, fabric);
}

fn selftest_catches_reversed_read_depths(fabric: Fabric) {
    catches("swaps_reply_depths", "read_depths", "the client was told the read depths in reverse", fabric);
}
