//! The core scenarios under every profile.

use std::process::Command;

use testkit::{Child, Fabric, build_dir, free_port, on_iwarp, on_roce, run};

use crate::support::{Records, ucma};
use crate::{imitating, row};

macro_rules! profiles {
    ($on:ident: $($name:ident),+) => {
        $on!(guest: $($name),+);
        $(fn $name(fabric: Fabric) {
            passes_selftest(stringify!($name), fabric);
            runs_c_programs(stringify!($name), fabric);
        })+
    };
}

profiles!(on_roce: mlx5, mlx5_without_ece, mlx4, bnxt_re, irdma_e810_roce, qedr_roce, hns, mana, ionic, unknown);
profiles!(on_iwarp: irdma_e810_iwarp, irdma_x722, cxgb4, qedr_iwarp, erdma);
on_roce!(guest: selftest_catches_corruption, selftest_catches_a_device_without_queue_pairs);

fn selftest(adapter: &str, fabric: Fabric) -> Records {
    run(imitating(adapter, &mut ucma(&format!("selftest --json --device {}", fabric.device)))).into()
}

fn passes_selftest(adapter: &str, fabric: Fabric) {
    let records = selftest(adapter, fabric).exits(0);
    assert_eq!(records.one("adapter")["firmware"], format!("imitated {adapter}"));
    assert_eq!(
        records.one("adapter")["driver"].as_str().or(Some("-")),
        row(adapter).split_whitespace().nth(1)
    );
    assert_eq!(records.one("selftest_summary")["ok"], 8);
}

/// `rping` covers `rdma_*`, and `rstream` the sockets. Each checks its data.
fn runs_c_programs(adapter: &str, fabric: Fabric) {
    let library = build_dir().with_file_name("dist").join("lib");
    assert!(library.join("librdmacm.so.1").exists(), "the C library is not built: run `cargo xtask test`");
    for (server, client, proof) in [
        ("rping -C2 -V -s -a", "rping -C2 -Vv -c -a", "rdma-ping-1"),
        ("rstream -Tb -Tv -S40 -C8 -I1 -b", "rstream -Tb -Tv -S40 -C8 -I1 -s", "\ncustom"),
    ] {
        let address = fabric.v4(free_port());
        let start = |line: &str| {
            let line = format!("{line} {} -p {}", address.ip(), address.port());
            let words: Vec<_> = line.split(' ').collect();
            let mut command = Command::new(words[0]);
            Child::spawn(imitating(adapter, command.args(&words[1..]).env("LD_LIBRARY_PATH", &library)))
        };
        let mut server = start(server);
        server.wait_until_listening(address.port());
        let client = start(client).wait().success();
        assert!(client.stdout.contains(proof), "{client:?}");
        server.wait().assert_success();
    }
}

fn statuses(records: &Records) -> Vec<&str> {
    records.all("scenario").iter().map(|record| record["status"].as_str().unwrap()).collect()
}

fn selftest_catches_corruption(fabric: Fabric) {
    let records =
        selftest("rxe corrupts_data", fabric).fails(5, "messages on rxe0/1: the data came back wrong: byte");
    assert_eq!(statuses(&records), ["ok", "ok", "failed", "failed", "failed", "failed", "ok", "ok"]);
}

fn selftest_catches_a_device_without_queue_pairs(fabric: Fabric) {
    let records = selftest("rxe refuses_queue_pairs", fabric).fails(3, "cannot create a queue pair");
    assert_eq!(
        statuses(&records),
        ["failed", "skipped", "skipped", "skipped", "skipped", "skipped", "skipped", "skipped"]
    );
}
