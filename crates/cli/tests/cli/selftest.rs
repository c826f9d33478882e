//! `ucma selftest` on the soft devices as they are. `tests/adapters` has it under the profiles.

use testkit::{Fabric, Rails, Transport, free_port, in_guest, on_both, on_roce};

use crate::support::{interrupt, json, listen, text};

in_guest!(every_device_passes_alone, a_cut_rail_is_named);
on_both!(two_processes_pass);
on_roce!(a_missing_or_strange_listener_is_named);

fn every_device_passes_alone() {
    let records = json("selftest").exits(0);
    let adapters = records.all("adapter");
    assert_eq!(adapters[0]["driver"], "rxe");
    // Soft-iWARP cannot revoke access.
    let on_iwarp = adapters.iter().filter(|adapter| adapter["driver"] == "siw").count();
    assert_eq!(records.one("selftest_summary")["ok"], 20 * adapters.len() - on_iwarp);
    assert!(text(&records.one("host")["libibverbs"]).starts_with("1."));
}

fn two_processes_pass(fabric: Fabric) {
    let (listener, address) = listen(&format!("selftest --listen {}", fabric.v4(0)));
    let passes = if fabric.transport == Transport::Roce { 20 } else { 19 };
    assert_eq!(json(&format!("selftest {address}")).exits(0).one("selftest_summary")["ok"], passes);
    assert_eq!(interrupt(listener).exits(0).one("listener_summary")["failed"], 0);
}

fn a_cut_rail_is_named() {
    let rails = Rails::new(Transport::Roce, 3);
    rails.impair(1, "loss 100%");
    let (_listener, address) =
        listen("selftest --listen 198.19.0.2:0 --rails 198.19.0.2,198.19.1.2,198.19.2.2");
    let records =
        json(&format!("selftest {address} --only rails --rails [198.19.0.1,198.19.1.1,198.19.2.1]"));
    let records = records.fails(4, "198.19.1.1 to 198.19.1.2: cannot");
    let statuses: Vec<_> = records.all("rail").iter().map(|rail| text(&rail["status"]).to_owned()).collect();
    assert_eq!(statuses, ["ok", "failed", "ok"]);
}

fn a_missing_or_strange_listener_is_named(fabric: Fabric) {
    let records = json(&format!("selftest {}", fabric.v4(free_port()))).fails(4, "connect on");
    assert!(text(&records.one("error")["hint"]).contains("ucma selftest --listen"));
    assert_eq!(records.one("selftest_summary")["skipped"], 19);

    let (_listener, address) = listen(&format!("ping --listen {}", fabric.v4(0)));
    json(&format!("selftest {address} --only connect")).fails(5, "the listener is not `ucma selftest`");
}
