//! Setting up and tearing down connections.

use std::process::Command;

use anyhow::{Result, ensure};

use super::instructions;
use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads, time};
use crate::paths;

/// Connections in a round: enough to even out the kernel's periodic work.
const COUNT: usize = 512;
/// Fewer, because a pool holds all that its rounds will use.
const POOLED_COUNT: usize = 128;
/// In each workload, with the one that warms up.
const ROUNDS: usize = 4;
const LIBRDMACM: &str = "librdmacm";

pub fn on_cm(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for in_flight in [1, 32] {
        let arguments = format!("{in_flight} {COUNT}");
        let ours = time(workloads.rust("connect", &arguments))?;
        let row = || Row::new(format!("`cm`, {in_flight} in flight"), ours, "µs");
        rows.push(row().against(LIBRDMACM, time(workloads.c("connect", &arguments))?));
        rows.push(row().against("the floor", time(workloads.c("floor", &arguments))?).gain_of(0.98));
        let polling = time(workloads.c("floor", &format!("{arguments} poll")))?;
        rows.push(row().against("the floor, waiting in `poll`", polling));
    }
    Ok(rows)
}

pub fn on_our_librdmacm(workloads: &Workloads) -> Result<Vec<Row>> {
    let library = paths::build()?.with_file_name("dist/lib/librdmacm.so.1");
    ensure!(library.exists(), "{} is missing", library.display());
    let on_stock = |arguments: &str| workloads.c("connect", arguments);
    let on_ours = |arguments: &str| {
        let mut command = on_stock(arguments);
        command.env("LD_LIBRARY_PATH", library.with_file_name(""));
        command
    };
    let mut rows = Vec::new();
    for in_flight in [1, 32] {
        let arguments = format!("{in_flight} {COUNT}");
        let ours = time(on_ours(&arguments))?;
        let row = || Row::new(format!("C on our `librdmacm.so.1`, {in_flight} in flight"), ours, "µs");
        rows.push(row().against(LIBRDMACM, time(on_stock(&arguments))?).gain_of(1.03));
        let floor = time(workloads.c("floor", &format!("{arguments} contract")))?;
        rows.push(row().against("the floor, with the C contract", floor));
    }
    let row = Row::new("User-space instructions for a connection", instructions_for_each(on_ours)?, "");
    rows.push(row.against(LIBRDMACM, instructions_for_each(on_stock)?).gain_of(1.0));
    Ok(rows)
}

/// Counts the program and libibverbs too. The difference between two runs leaves out what starting costs.
fn instructions_for_each(workload: impl Fn(&str) -> Command) -> Result<f64> {
    let (few, many) = (5, 30);
    let total = |count: usize| instructions::count(&workload(&format!("1 {count}"))).map(|(total, _)| total);
    Ok((total(many)? - total(few)?) / (ROUNDS * (many - few)) as f64)
}

pub fn calls(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (in_flight, most_writes) in [(1, 17.0), (32, 12.0)] {
        // Taking away a run with no connections leaves out the listener's calls.
        let count = |workload: &dyn Fn(&str) -> Command| -> Result<[f64; 2]> {
            let run = |count: usize| Figures::of(workloads.probed(workload(&format!("{in_flight} {count}"))));
            let (none, some) = (run(0)?, run(2 * in_flight)?);
            let each =
                |name| anyhow::Ok((some.get(name)? - none.get(name)?) / (ROUNDS * 2 * in_flight) as f64);
            Ok([each("cm_writes")?, each("modifies")?])
        };
        let [writes, modifies] = count(&|arguments| workloads.rust("connect", arguments))?;
        let [their_writes, their_modifies] = count(&|arguments| workloads.c("connect", arguments))?;
        let row = |what, ours| Row::new(format!("{what}, {in_flight} in flight"), ours, "");
        rows.push(
            row("Writes to the CM descriptor", writes).against(LIBRDMACM, their_writes).at_most(most_writes),
        );
        rows.push(row("QP modifies", modifies).against(LIBRDMACM, their_modifies).at_most(6.0));
    }
    Ok(rows)
}

pub fn from_pool(workloads: &Workloads) -> Result<Vec<Row>> {
    let arguments = format!("32 {POOLED_COUNT}");
    let ours = time(workloads.rust("pool", &arguments))?;
    let peer = |program, mode| time(workloads.c(program, &format!("{arguments} {mode}")));
    let row = || Row::new("`Connection` from a warm pool, 32 in flight", ours, "µs");
    let (plain, full) = (time(workloads.rust("plain-pool", &arguments))?, peer("connect", "full")?);
    Ok(vec![
        row().against(LIBRDMACM, full).gain_of(1.5),
        Row::new("The same with `Protocol::Plain`", plain, "µs").against(LIBRDMACM, full).gain_of(1.5),
        row().against("librdmacm, a bare QP", peer("connect", "")?).gain_of(1.5),
        row().against("the floor, a bare reused QP", peer("floor", "reuse")?),
    ])
}

pub fn in_parallel(workloads: &Workloads) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for delay in [400, 4000] {
        let run = |arguments| {
            let mut command = workloads.probed(workloads.rust("connect-many", arguments));
            command.env("PROBE_DELAY_US", delay.to_string());
            Figures::of(command)
        };
        let (serial, parallel) = (run("1 32")?, run("64 256")?);
        let peer = format!("one at a time (delays took {} µs)", serial.get("delay")?);
        let row = Row::new(format!("256 peers, {delay} µs delays"), parallel.get("time")?, "µs");
        rows.push(row.against(peer, serial.get("time")?).gain_of(8.0));
    }
    Ok(rows)
}
