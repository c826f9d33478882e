//! Running the programs of `crates/bench`, and reading their figures.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::{cargo, paths};

/// The Rust workloads' package and program.
pub const RUST: &str = "ucma-bench";
/// The same without link-time optimisation, as most programs are built.
pub const PLAIN_RUST: &str = "ucma-bench-plain";
/// The library that counts and delays kernel calls.
const PROBE: &str = "probe.so";

/// Lets the kernel finish what the previous program left behind, such as connections in timewait.
const SETTLE: Duration = Duration::from_secs(1);

/// Where the programs are built: `target/bench`.
pub fn folder() -> Result<PathBuf> {
    Ok(paths::build()?.with_file_name("bench"))
}

/// Builds the Rust workloads with a cargo profile, as the program `name`.
pub fn build(profile: &str, name: &str) -> Result<()> {
    let built = cargo::build(cargo::command("build").args(["--profile", profile, "--package", RUST]))?;
    fs::copy(cargo::find(&built, RUST)?, folder()?.join(name))?;
    Ok(())
}

/// Makes the commands that run workloads on one device.
#[derive(Debug)]
pub struct Workloads {
    folder: PathBuf,
    /// The device's address.
    pub address: IpAddr,
}

impl Workloads {
    pub fn new(folder: PathBuf, address: IpAddr) -> Self {
        Self { folder, address }
    }

    /// A workload of `ucma-bench`. The arguments are separated by spaces, and follow the address.
    pub fn rust(&self, workload: &str, arguments: &str) -> Command {
        self.workload_of(RUST, workload, arguments)
    }

    /// The same without link-time optimisation.
    pub fn plain_rust(&self, workload: &str, arguments: &str) -> Command {
        self.workload_of(PLAIN_RUST, workload, arguments)
    }

    fn workload_of(&self, program: &str, workload: &str, arguments: &str) -> Command {
        let mut command = Command::new(self.folder.join(program));
        command.arg(workload).arg(self.address.to_string()).args(arguments.split_whitespace());
        command
    }

    /// The same for `crates/bench/c/PROGRAM.c`.
    pub fn c(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(self.folder.join(program));
        command.arg(self.address.to_string()).args(arguments.split_whitespace());
        command
    }

    /// Preloads `crates/bench/c/preload/probe.c`, which adds figures of its own.
    pub fn probed(&self, mut command: Command) -> Command {
        command.env("LD_PRELOAD", self.folder.join(PROBE));
        command
    }
}

/// A workload's output: lines of a name and a number.
#[derive(Debug)]
pub struct Figures(String);

impl Figures {
    /// Runs the workload.
    pub fn of(mut command: Command) -> Result<Self> {
        thread::sleep(SETTLE);
        command.read().map(Self)
    }

    /// The median of the numbers with this name.
    pub fn get(&self, name: &str) -> Result<f64> {
        let numbers = self.0.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        let numbers: Result<Vec<f64>, _> = numbers.map(str::parse).collect();
        let mut numbers = numbers.with_context(|| format!("cannot read the figures {:?}", self.0))?;
        ensure!(!numbers.is_empty(), "there is no figure {name:?} in {:?}", self.0);
        numbers.sort_by(f64::total_cmp);
        Ok(numbers[numbers.len() / 2])
    }
}

/// Runs the workload, and gives its microseconds for each operation.
pub fn time(command: Command) -> Result<f64> {
    Figures::of(command)?.get("time")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_is_the_median_of_its_lines() {
        let figures = Figures("time 9\ntimeout 1\ntime 2.5\ntime 4\n".into());
        assert_eq!(figures.get("time").unwrap(), 4.0);
        assert!(figures.get("tim").is_err());
    }
}
