//! `ucma-transfer`.

use std::path::Path;

use anyhow::Result;

use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads, time};

const LEN: usize = 8 << 20;

pub fn of_transfers(workloads: &Workloads) -> Result<Vec<Row>> {
    // Only the guest has links to slow down and to cut.
    let mut rows = if Path::new("/dev/rails").exists() { on_limited_rails(workloads)? } else { Vec::new() };

    let blocks = |arguments| Figures::of(workloads.rust("rails-blocks", arguments));
    let chained = |arguments| time(workloads.c("reads", arguments));
    let scattered =
        Row::new("One of 1,000 scattered blocks, 16 KiB", blocks("16384 1000")?.get("time")?, "µs");
    rows.push(scattered.against("C with chained reads", chained("16384 1000")?).gain_of(0.95));
    let large = Row::new("One block of 64 MiB", blocks("67108864 1")?.get("time")?, "µs");
    rows.push(large.against("the same, in 64 reads", chained("1048576 64")? * 64.0).gain_of(0.95));

    let small = time(workloads.rust("rails-small", "4096 256"))?;
    let round_trips = |size| Ok::<_, anyhow::Error>(3.0 * time(workloads.rust("message-round-trip", size))?);
    let small = || Row::new("A transfer of 4 KiB", small, "µs");
    rows.push(
        small().against("3 round trips of 4 KiB on a `Connection`", round_trips("4096 256")?).gain_of(1.0),
    );
    rows.push(small().against("3 round trips of 64 B", round_trips("64 256")?));

    let peers = |count| Figures::of(workloads.rust("rails-peers", count));
    for (what, against, many, few) in [
        ("One of 20,000 blocks, 64 B", "one of 2,000", blocks("64 20000")?, blocks("64 2000")?),
        ("One of 100 sessions, with 64 KiB", "one of 10", peers("100")?, peers("10")?),
    ] {
        for (measure, figure, unit) in [(what, "time", "µs"), ("Its heap", "heap", "B")] {
            rows.push(
                Row::new(measure, many.get(figure)?, unit).against(against, few.get(figure)?).gain_of(0.95),
            );
        }
    }
    Ok(rows)
}

fn on_limited_rails(workloads: &Workloads) -> Result<Vec<Row>> {
    let run = |cut_after: u32, rates: &str| {
        Figures::of(workloads.rust("rails-limited", &format!("{LEN} {cut_after} {rates}")))
    };
    let seconds = |rates| run(0, rates)?.get("seconds");
    // What links of so many Mbit/s in all would take if packets had no headers.
    let ideal = |rate: f64| LEN as f64 * 8e-6 / rate;

    let cut = run(1000, "12 12")?;
    // Until the cut both rails work, and then one.
    let allowed = ideal(12.0) - cut.get("cut")?;
    Ok(vec![
        Row::new("8 MiB over four rails of 12 Mbit/s", seconds("12 12 12 12")?, "s")
            .against("one rail", seconds("12")?)
            .gain_of(3.6),
        Row::new("Over rails of 12 and 4 Mbit/s", seconds("12 4")?, "s")
            .against("16 Mbit/s with no headers", ideal(16.0))
            .gain_of(0.9),
        Row::new("Lost when one of two rails is cut", cut.get("seconds")? - allowed, "s").at_most(2.0),
        Row::new("Until the healed rail is in use", cut.get("healed")?, "s").at_most(3.0),
    ])
}
