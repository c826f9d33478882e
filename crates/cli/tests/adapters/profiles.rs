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

fn passes_selftest(adapter: &str, fabric: Fabric) {
    let mut command = ucma(&format!("selftest --json --device {}", fabric.device));
    let records = Records::from(run(imitating(adapter, &mut command))).exits(0);
    assert_eq!(records.one("adapter")["firmware"], format!("imitated {adapter}"));
    assert_eq!(
        records.one("adapter")["driver"].as_str().or(Some("-")),
        row(adapter).split_whitespace().nth(1)
    );
    let revokes = row(adapter).contains("revokes_rights");
    assert_eq!(records.one("selftest_summary")["ok"], 19 + u32::from(revokes));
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
