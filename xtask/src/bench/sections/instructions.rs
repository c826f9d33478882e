//! The library's own share of the data path, which the soft device's work would hide.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads};

/// The difference between two runs leaves out what starting and connecting cost.
const ROUNDS: [usize; 2] = [32, 288];

pub fn in_user_space(workloads: &Workloads) -> Result<Vec<Row>> {
    let rows = [
        ("RDMA write, posted and polled singly", "single-writes", "C on libibverbs", 1.5),
        ("RDMA write, in batches of 32", "batched-writes", "C with the same batches", 1.25),
        ("`Connection` send and receive", "messages", "C that copies, sends, polls and reposts", 2.0),
        ("`Stream` write and read", "stream", "rsockets", 1.0),
    ];
    let row = |(measure, workload, peer, most): (&str, &str, &str, f64)| {
        let ours =
            for_each_item(|rounds| workloads.plain_rust(&format!("count-{workload}"), &rounds.to_string()))?;
        let theirs = for_each_item(|rounds| workloads.c("items", &format!("{workload} {rounds}")))?;
        Ok(Row::new(measure, ours, "").against(peer, theirs).gain_of(1.0 / most))
    };
    rows.into_iter().map(row).collect()
}

fn for_each_item(workload: impl Fn(usize) -> Command) -> Result<f64> {
    let [short, long] = ROUNDS.map(|rounds| count(&workload(rounds)));
    let ((short_total, short), (long_total, long)) = (short?, long?);
    Ok((long_total - short_total) / (long.get("items")? - short.get("items")?))
}

/// The user-space instructions of all the workload's threads, and its figures.
pub fn count(workload: &Command) -> Result<(f64, Figures)> {
    let profile = env::temp_dir().join(format!("ucma-callgrind-{}", std::process::id()));
    let mut callgrind = Command::new("valgrind");
    callgrind
        .args(["--tool=callgrind", "--quiet"])
        .arg(format!("--callgrind-out-file={}", profile.display()));
    callgrind.arg(workload.get_program()).args(workload.get_args());
    callgrind.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let figures = Figures::of(callgrind)?;
    let text = fs::read_to_string(&profile)?;
    fs::remove_file(profile)?;
    let total =
        text.lines().find_map(|line| line.strip_prefix("summary: ")).context("callgrind gave no total")?;
    Ok((total.trim().parse()?, figures))
}
