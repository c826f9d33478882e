//! Messages on a `Connection`.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Workloads, time};

pub fn on_connection(workloads: &Workloads) -> Result<Vec<Row>> {
    let large = format!("{} 1", 16 << 20);
    Ok(vec![
        Row::new("Round trip, 64 B", time(workloads.rust("message-round-trip", "64 500"))?, "µs"),
        Row::new("One way, 64 B", time(workloads.rust("message-one-way", "64 2000"))?, "µs"),
        Row::new("One way, 16 MiB", time(workloads.rust("message-one-way", &large))?, "µs")
            .against("an RDMA write", time(workloads.rust("connection-write", &large))?)
            .gain_of(0.9),
    ])
}
