//! How long a `Connection` waits for a peer that is slow or silent.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Workloads, time};

pub fn of_connection(workloads: &Workloads) -> Result<Vec<Row>> {
    let row = |what, workload, argument| {
        anyhow::Ok(Row::new(what, time(workloads.rust(workload, argument))? / 1e3, "ms"))
    };
    Ok(vec![
        row(
            "The peer never answers a disconnect; the close deadline is 2 s",
            "unanswered-disconnect",
            "2000",
        )?,
        row("The server never answers a request; the connect deadline is 2 s", "unanswered-request", "2000")?,
        row("From a receive posted 200 ms late to its message", "late-receive", "200")?.at_most(20.0),
        row("1,000 clients at once, until all are connected", "burst", "1000")?,
    ])
}
