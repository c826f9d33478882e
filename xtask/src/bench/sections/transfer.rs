//! The data path.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Workloads, time};

pub fn on_verbs(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (what, workload) in [("Send round trip", "send"), ("RDMA write", "write")] {
        for (label, arguments) in [("64 B", "64 512"), ("64 KiB", "65536 64")] {
            let ours = time(workloads.rust(workload, arguments))?;
            let theirs = time(workloads.c("transfer", &format!("{workload} {arguments}")))?;
            rows.push(
                Row::new(format!("{what}, {label}"), ours, "µs")
                    .against("C on libibverbs", theirs)
                    .gain_of(0.97),
            );
        }
    }
    let theirs = time(workloads.c("transfer", "scatter 16384 1000"))?;
    let ours = time(workloads.rust("scatter", "16384 1000"))?;
    rows.push(
        Row::new("One of 1,000 scattered blocks, 16 KiB", ours, "µs")
            .against("C with chained posts", theirs)
            .gain_of(0.98),
    );
    Ok(rows)
}
