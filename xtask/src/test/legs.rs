//! The kinds of guest that tests run in, and which tests each of them can affect.

use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;

use super::Args;
use super::build::Suite;
use super::places::GuestRun;
use super::runner::Test;
use super::tally::Tally;
use crate::guest::{self, Kernel};
use crate::paths;

/// Modules whose tests make the same kernel calls as others do, through another front end or against
/// another peer. They run on the main kernel only.
const TWINS: [&str; 5] = ["tasks", "with_tokio", "pairings", "profiles", "released"];

#[derive(Debug)]
pub enum Leg {
    /// Runs every device test.
    Main(Kernel),
    OlderKernel(Kernel),
}

impl Leg {
    pub fn options(&self) -> guest::Options {
        let (Self::Main(kernel) | Self::OlderKernel(kernel)) = self;
        guest::Options { kernel: Some(kernel.series()), ..guest::Options::default() }
    }

    pub fn prepare(&self, args: &Args, suite: &Suite, tally: &Mutex<Tally>) -> Result<GuestRun> {
        let mut tests = suite.on_device.clone();
        if let Self::OlderKernel(_) = self {
            tally.lock().unwrap().set_aside(&mut tests, "run on the main kernel only", is_twin);
        }
        GuestRun::prepare(args, self.options(), Command::new(paths::xtask()?), tests)
    }
}

fn is_twin(test: &Test) -> bool {
    TWINS.iter().any(|&twin| test.is_in(twin) || test.target == twin)
}
