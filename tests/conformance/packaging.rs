//! What the library needs to build, and what it loads.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use testkit::{Child, Fabric, on_roce, run};
use ucma::cm::{EventKind, Params};

use crate::pair::Pair;
use crate::support::*;

on_roce!(only_verbs_loads_a_library_and_never_librdmacm);

fn cargo(arguments: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(arguments.split(' ')).args([
        "--offline",
        "-p",
        "ucma",
    ]);
    Child::spawn(&mut cargo).with_patience(Duration::from_secs(600)).wait().success().stdout
}

#[test]
fn nothing_compiles_c_or_reads_a_header() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert!(!root.join("build.rs").exists());
    let manifest = std::fs::read_to_string(root.join("Cargo.toml")).unwrap();
    assert!(!manifest.lines().any(|line| line.starts_with("build =") || line.starts_with("links =")));

    let tree = cargo("tree --edges normal,build --prefix none");
    let names: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(names.contains(&"zerocopy"), "{tree}");
    for name in names {
        assert!(
            !["cc", "cmake", "bindgen", "pkg-config"].contains(&name) && !name.ends_with("-sys"),
            "{tree}"
        );
    }
}

#[test]
fn without_default_features_it_calls_no_c_library_but_libc() {
    let messages = cargo("build --lib --no-default-features --message-format json");
    let archive = messages.split('"').rfind(|text| text.ends_with("/libucma.rlib")).unwrap();
    let undefined = run(Command::new("nm").args(["--undefined-only", archive])).stdout;
    let symbols: Vec<_> = undefined.lines().filter_map(|line| line.trim().strip_prefix("U ")).collect();
    assert!(symbols.contains(&"writev"), "{undefined}");
    for symbol in symbols {
        assert!(
            !["dlopen", "dlsym", "ibv_", "rdma_"].iter().any(|start| symbol.starts_with(start)),
            "{symbol}"
        );
    }
}

fn only_verbs_loads_a_library_and_never_librdmacm(fabric: Fabric) {
    let is_mapped = |name: &str| std::fs::read_to_string("/proc/self/maps").unwrap().contains(name);
    let server = Server::new(fabric.v4(0));
    let client = Client::phantom(server.address);
    let _child = server.request().accept_manual(phantom_qp(), &Params::new()).unwrap();
    expect(&client.channel, EventKind::ConnectResponse);
    assert!(!is_mapped("libibverbs"));

    Pair::on(fabric).1.exchange();
    assert!(is_mapped("libibverbs") && !is_mapped("librdmacm"));
}
