//! Messages on a `Connection`.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Workloads, time};

/// Arguments for so many bytes at a time, and enough of them to time.
fn run_of(size: usize) -> String {
    format!("{size} {}", ((1 << 20) / size).clamp(1, 200_000))
}

pub fn against_c(workloads: &Workloads) -> Result<Vec<Row>> {
    let ours = |interface: &str, size| time(workloads.rust(&format!("flood-{interface}"), &run_of(size)));
    let c = |way: &str, size| time(workloads.c("rate", &format!("{way} {}", run_of(size))));
    let row =
        |measure: &str, ours, theirs| Row::new(measure, ours, "µs").against("C, a send for each", theirs);
    let (short, singly) = (ours("blocking", 48)?, c("singly", 48)?);
    let trips = [workloads.rust("message-round-trip", "48 500"), workloads.c("rate", "round-trip 48 500")];
    let [trip, trip_in_c] = trips.map(time);
    Ok(vec![
        row("`Connection`, 48 B", short, singly).gain_of(4.0),
        row("The same under tokio", ours("tokio", 48)?, singly).gain_of(4.0),
        row("`Stream`, writes of 48 B", ours("stream", 48)?, singly).gain_of(4.0),
        row("`Connection`, 300 B", ours("blocking", 300)?, c("singly", 300)?).gain_of(2.0),
        row("`Connection`, 4,000 B", ours("blocking", 4000)?, c("singly", 4000)?).gain_of(0.95),
        Row::new("`Connection`, 48 B", short, "µs").against("C that packs by hand", c("packed", 48)?),
        row("Round trip, 48 B", trip?, trip_in_c?).gain_of(0.95),
        Row::new("The tail of a burst of 1,000", time(workloads.rust("flood-tail", "48 1000"))? / 1e3, "ms")
            .at_most(5.0),
    ])
}

pub fn through_each_interface(workloads: &Workloads) -> Result<Vec<Row>> {
    let flood = |interface: &str, size| time(workloads.rust(&format!("flood-{interface}"), &run_of(size)));
    let mut rows = Vec::new();
    for (label, size) in [("1 B", 1), ("777 B", 777), ("70 kB", 70_000)] {
        let blocking = flood("blocking", size)?;
        for (name, interface) in [
            ("tokio", "tokio"),
            ("`poll_fd`", "poll"),
            ("Halves", "halves"),
            ("Four threads", "threads"),
            ("`shared_queues`", "shared"),
        ] {
            rows.push(
                Row::new(format!("{name}, {label}"), flood(interface, size)?, "µs")
                    .against("blocking", blocking),
            );
        }
    }
    for (label, run) in [("1 B", "1 200"), ("70 kB", "70000 20")] {
        let [ours, tcp] = [1, 0].map(|is_rdma| time(workloads.rust("grpc", &format!("{run} {is_rdma}"))));
        rows.push(Row::new(format!("A call with tonic, {label}"), ours?, "µs").against("over TCP", tcp?));
    }
    let large = run_of(64 << 20);
    let bare = time(workloads.rust("connection-write", &large))? / 1e3;
    for (name, workload) in
        [("A message", "flood-blocking"), ("`write`", "copying-write"), ("`read`", "copying-read")]
    {
        let ours = time(workloads.rust(workload, &large))? / 1e3;
        rows.push(
            Row::new(format!("{name}, 64 MiB"), ours, "ms")
                .against("a write with no copy", bare)
                .gain_of(0.9),
        );
    }
    Ok(rows)
}
