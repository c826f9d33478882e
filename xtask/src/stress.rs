//! `cargo xtask stress`: the long form of the stress program, in the guest.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::cargo;
use crate::guest::{self, Guest};

#[derive(Debug, clap::Args)]
#[command(mut_arg("limit", |limit| limit.default_value("7200")))]
pub struct Args {
    #[command(flatten)]
    guest: guest::Options,
    /// Options of the stress program; `-- --help` lists them
    #[arg(last = true)]
    options: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let built = cargo::build(cargo::command("build").arg("--package=ucma-stress"))?;
    let mut command = Command::new(cargo::find(&built, "stress")?);
    Guest::prepare(args.guest.clone())?.run(command.args(&args.options)).map(ExitCode::from)
}
