//! A server with many peers.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads};

pub fn on_shared_queues(workloads: &Workloads) -> Result<Vec<Row>> {
    let run = |arguments| Figures::of(workloads.rust("peers", arguments));
    let (many, few, unshared) = (run("10000 1")?, run("100 1")?, run("100 0")?);
    Ok(vec![
        Row::new("Locked by 10,000 idle connections", many.get("locked")?, "MiB").at_most(32.0),
        Row::new("Descriptors with 10,000", many.get("descriptors")?, "").at_most(64.0),
        Row::new("A request, with 10,000 open", many.get("time")?, "µs")
            .against("with 100 open", few.get("time")?)
            .gain_of(1.0 / 1.2),
        Row::new("A request, with 100 open", few.get("time")?, "µs")
            .against("the server without `shared_queues`", unshared.get("time")?),
    ])
}
