//! The parts of the benchmark. Each runs workloads and gives the rows of one table.
//!
//! To add one: write its workloads in `crates/bench`, a function here, an entry in [`SECTIONS`], and a line
//! `<!-- bench NAME -->` in `docs/performance.md`.

mod connect;
mod ids;
mod instructions;
mod messages;
mod peers;
mod rails;
mod stream;
mod timers;
mod transfer;

use anyhow::Result;

use super::report::Row;
use super::workloads::{self, Workloads};
use crate::{dist, packages};

#[derive(Debug)]
pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    /// Builds or installs what only this section needs, outside the guest.
    pub prepare: fn() -> Result<()>,
    /// Runs where the device is.
    pub measure: Measure,
}

type Measure = fn(&Workloads) -> Result<Vec<Row>>;

impl Section {
    const fn new(name: &'static str, title: &'static str, measure: Measure) -> Self {
        Self { name, title, prepare: || Ok(()), measure }
    }
}

pub const SECTIONS: &[Section] = &[
    Section::new("connect", "set-up and teardown on `cm`, both ends", connect::on_cm),
    Section::new("calls", "kernel calls for each connection, both ends", connect::calls),
    Section {
        prepare: || packages::install(&["valgrind"]).and_then(|()| dist::build().map(drop)),
        ..Section::new("drop-in", "a C program on our `librdmacm.so.1`", connect::on_our_librdmacm)
    },
    Section::new("pool", "set-up and teardown from a warm pool, both ends", connect::from_pool),
    Section::new("parallel", "connecting with a slow adapter, simulated", connect::in_parallel),
    Section::new("memory", "heap use", ids::memory),
    Section::new("scale", "creating and destroying many ids", ids::scale),
    Section::new("transfer", "the data path through the safe API", transfer::on_verbs),
    Section {
        prepare: || {
            packages::install(&["valgrind"]).and_then(|()| workloads::build("release", workloads::PLAIN_RUST))
        },
        ..Section::new(
            "instructions",
            "user-space instructions for each 64-byte item",
            instructions::in_user_space,
        )
    },
    Section::new("messages", "the cost of a message, both ends", messages::against_c),
    Section::new(
        "interfaces",
        "the same through each interface, and in other sizes",
        messages::through_each_interface,
    ),
    Section::new("peers", "a server with many connections", peers::on_shared_queues),
    Section {
        prepare: || packages::install(&["rdmacm-utils"]).and_then(|()| dist::build().map(drop)),
        ..Section::new("stream", "a byte stream between two processes", stream::against_rstream)
    },
    Section::new("rails", "`ucma-transfer`, both ends", rails::of_transfers),
    Section::new("timers", "waits that librdmacm leaves to the kernel's timers", timers::of_connection),
];
