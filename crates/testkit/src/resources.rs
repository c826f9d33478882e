//! What the kernel says that a process holds.

use std::fs;
use std::path::Path;
use std::process::{self, Command};

/// Counts of the kernel's RDMA objects.
///
/// The kernel lists an id only once it has a device, and a wildcard listener once for each device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    /// Connection manager ids.
    pub cm_ids: usize,
    /// Queue pairs.
    pub qps: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Memory regions.
    pub mrs: usize,
    /// Protection domains.
    pub pds: usize,
}

impl Resources {
    /// What this process holds.
    pub fn current() -> Self {
        Self::of(process::id())
    }

    /// What the process `pid` holds.
    pub fn of(pid: u32) -> Self {
        let [cm_ids, qps, cqs, mrs, pds] = ["cm_id", "qp", "cq", "mr", "pd"].map(|kind| count(kind, pid));
        Self { cm_ids, qps, cqs, mrs, pds }
    }

    /// This process's ids alone, at a fifth of the cost.
    pub fn cm_ids() -> usize {
        count("cm_id", process::id())
    }
}

fn count(kind: &str, pid: u32) -> usize {
    // The kernel names the thread that made an object, and nobody once that thread has ended. Such
    // orphans are counted for whoever asks, so that no leak goes unseen.
    let belongs = |line: &&str| match field(line, "pid") {
        Some(thread) if thread != "0" => Path::new(&format!("/proc/{pid}/task/{thread}")).exists(),
        _ => !field(line, "comm").is_some_and(|owner| owner.starts_with('[')),
    };
    list(kind).lines().filter(belongs).count()
}

/// Whether any process has an RDMA listener on `port`.
pub fn is_listening(port: u16) -> bool {
    let suffix = format!(":{port}");
    list("cm_id").lines().any(|line| {
        field(line, "state") == Some("LISTEN")
            && field(line, "src-addr").is_some_and(|source| source.ends_with(&suffix))
    })
}

/// How many file descriptors this process has open.
pub fn open_descriptors() -> usize {
    // Less the one that reads the folder.
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").count() - 1
}

fn list(kind: &str) -> String {
    let output =
        Command::new("rdma").args(["resource", "show", kind]).output().expect("iproute2's `rdma` runs");
    assert!(output.status.success(), "`rdma resource show {kind}` failed: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().skip_while(|word| *word != name).nth(1)
}
