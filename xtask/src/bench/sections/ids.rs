//! The cost of ids and events.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads, time};

pub fn memory(workloads: &Workloads) -> Result<Vec<Row>> {
    let ours = Figures::of(workloads.rust("memory", "1000"))?;
    let theirs = Figures::of(workloads.c("ids", "memory 1000"))?;
    let row = |what, name, unit| {
        anyhow::Ok(Row::new(what, ours.get(name)?, unit).against("librdmacm", theirs.get(name)?))
    };
    let round_trip = Figures::of(workloads.rust("allocations", "100"))?.get("round_trip")?;
    Ok(vec![
        row("Heap for an idle id", "idle_id", "B")?.gain_of(2.0),
        row("Allocations for an event", "event", "")?.at_most(0.0),
        Row::new("Allocations for four posts and their polls", round_trip, "").at_most(0.0),
    ])
}

pub fn scale(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let mut unfetched = 0.0;
    for (what, workload) in [("idle", "idle"), ("with an event unfetched", "unfetched")] {
        let (few, many) = (time(workloads.rust(workload, "5000"))?, time(workloads.rust(workload, "50000"))?);
        rows.push(
            Row::new(format!("One of 50,000 ids, {what}"), many, "µs")
                .against("one of 5,000", few)
                .at_most(1.2 * few),
        );
        unfetched = few;
    }
    let theirs = time(workloads.c("ids", "unfetched 5000"))?;
    rows.push(
        Row::new("One of 5,000 ids, with an event unfetched", unfetched, "µs").against("librdmacm", theirs),
    );
    Ok(rows)
}
