//! The library's own share of the data path, which the soft device's work would hide.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::bench::report::Row;
use crate::bench::workloads::{Figures, Workloads};

/// The difference between two runs leaves out what starting and connecting cost.
const ROUNDS: [usize; 2] = [32, 288];

pub fn in_user_space(workloads: &Workloads) -> Result<Vec<Row>> {
    let ours = |workload: &str| {
        for_each_item(|rounds| workloads.plain_rust(&format!("count-{workload}"), &rounds.to_string()))
    };
    let c = |workload: &str| for_each_item(|rounds| workloads.c("items", &format!("{workload} {rounds}")));
    let row = |measure: &str, workload: &str| Ok::<_, anyhow::Error>(Row::new(measure, ours(workload)?, ""));
    let (copying, in_c) = ("C that copies, sends, polls and reposts", c("messages")?);
    Ok(vec![
        row("RDMA write, posted and polled singly", "single-writes")?
            .against("C on libibverbs", c("single-writes")?)
            .at_most(450.0),
        row("RDMA write, in batches of 32", "batched-writes")?
            .against("C with the same batches", c("batched-writes")?)
            .gain_of(0.8),
        row("`Connection`, a send for each message", "messages")?.against(copying, in_c).at_most(850.0),
        row("`Connection`, in a flood", "flood")?.against(copying, in_c).at_most(300.0),
        row("`Stream` write and read", "stream")?.against("rsockets", c("stream")?).at_most(950.0),
    ])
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
    // It counts `rep movsb`, which glibc uses for long copies, as an instruction for each byte.
    callgrind.env("GLIBC_TUNABLES", format!("glibc.cpu.x86_rep_movsb_threshold={}", u32::MAX));
    callgrind.arg(workload.get_program()).args(workload.get_args());
    callgrind.envs(workload.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let figures = Figures::of(callgrind)?;
    let text = fs::read_to_string(&profile)?;
    fs::remove_file(profile)?;
    let total =
        text.lines().find_map(|line| line.strip_prefix("summary: ")).context("callgrind gave no total")?;
    Ok((total.trim().parse()?, figures))
}
