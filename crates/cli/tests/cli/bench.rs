//! `ucma bench`.

use std::process::Command;

use testkit::{Child, Fabric, on_both, on_roce, run};

use crate::support::{PROGRAM, Records, interrupt, json, listen, number, ucma};

on_both!(every_test_runs_its_count);
on_roce!(
    a_test_cut_short_still_reports,
    a_terminal_gets_a_progress_bar,
    ping_and_bench_tell_each_other_apart
);

fn every_test_runs_its_count(fabric: Fabric) {
    let (server, address) = listen(&format!("bench --listen {}", fabric.v4(0)));
    let results = json(&format!("bench {address} --count 10 --size 5000 --parallel 3 --depth 4")).exits(0);
    for test in ["setup", "latency", "write", "read"].map(|name| results.one(name)) {
        assert_eq!(test["count"], 10, "{test}");
        assert!(
            (number(&test["per_second"]) * number(&test["elapsed_us"]) / 1e6 - 10.0).abs() < 0.01,
            "{test}"
        );
    }
    let (steps, read) = (&results.one("setup")["steps_us"], results.one("read"));
    for times in
        [&steps["handshake"], &steps["total"], &steps["close"], &results.one("latency")["round_trip_us"]]
    {
        let figures = ["min", "p50", "p90", "p99", "p999", "max"].map(|name| number(&times[name]));
        assert!(figures[0] > 0.0 && figures.is_sorted(), "{times}");
    }
    assert_eq!((number(&read["bytes_per_second"]) / number(&read["per_second"])).round(), 5000.0);

    let server = interrupt(server).exits(0);
    let summary = server.one("listener_summary");
    assert_eq!((number(&summary["clients"]), number(&summary["failed"])), (4.0, 0.0));
}

fn a_test_cut_short_still_reports(fabric: Fabric) {
    let (server, address) = listen(&format!("bench --listen {}", fabric.v4(0)));
    let start = |tests: &str| {
        let mut client = Child::spawn(&mut ucma(&format!("bench {address} --test {tests} -d 1h --json")));
        client.wait_for_line("connected");
        client
    };
    let results = interrupt(start("write,latency")).exits(130);
    assert_eq!((results.all("write").len(), results.all("latency").len()), (1, 0));

    let client = start("setup");
    interrupt(server).exits(0);
    assert_eq!(Records::from(client.wait()).exits(4).all("setup").len(), 1);
}

fn a_terminal_gets_a_progress_bar(fabric: Fabric) {
    let (_server, address) = listen(&format!("bench --listen {}", fabric.v4(0)));
    let arguments = format!("bench {address} --test latency --duration 200ms --busy-poll --timeout 1min");
    let piped = run(&mut ucma(&arguments)).success();
    assert!(piped.stdout.contains("round trips/s") && piped.stderr.is_empty(), "{piped:?}");
    let line = format!("'{PROGRAM}' {arguments}");
    let shown = run(Command::new("script").args(["-qec", &line, "/dev/null"]).env("TERM", "xterm")).success();
    assert!(shown.stdout.contains("]   0%") && shown.stdout.contains("round trips/s"), "{shown:?}");
}

fn ping_and_bench_tell_each_other_apart(fabric: Fabric) {
    let (bench, address) = listen(&format!("bench --listen {}", fabric.v4(0)));
    json(&format!("ping {address}")).fails(4, "ucma bench listens here");
    let (_ping, address) = listen(&format!("ping --listen {}", fabric.v4(0)));
    json(&format!("bench {address}")).fails(5, "not `ucma bench --listen`");
    assert!(interrupt(bench).exits(0).one("client")["test"].is_null());
}
