//! Byte streams.

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Workloads, time};
use crate::paths;

pub fn against_rstream(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (label, size, trips, writes) in
        [("64 B", 64, 500, 2000), ("4 KiB", 4096, 200, 500), ("1 MiB", 1 << 20, 2, 3)]
    {
        for (what, arguments, pieces) in [
            ("Round trip", format!("{size} 1 {trips}"), 2.0),
            ("Streamed write", format!("{size} {writes} 1"), 1.0),
        ] {
            let ours = pieces * time(workloads.rust("stream", &arguments))?;
            let theirs = pieces * time(workloads.rust("rstream", &arguments))?;
            rows.push(
                Row::new(format!("{what}, {label}"), ours, "µs").against("rstream", theirs).gain_of(1.0),
            );
            if size == 64 {
                let mut on_ours = workloads.rust("rstream", &arguments);
                on_ours.env("LD_LIBRARY_PATH", paths::build()?.with_file_name("dist/lib"));
                rows.push(
                    Row::new("The same by `rstream` on our C library", pieces * time(on_ours)?, "µs")
                        .against("rstream", theirs),
                );
            }
        }
    }
    Ok(rows)
}
