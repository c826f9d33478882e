//! The `ucma` program. `docs/cli.md` states what scripts may rely on.

mod bench;
mod choice;
mod client;
mod devices;
mod doctor;
mod endpoint;
mod failure;
mod interrupt;
mod inventory;
mod output;
mod pattern;
mod ping;
mod reference;
mod selftest;
mod server;
mod timings;
mod units;

use std::env;
use std::process::ExitCode;

use clap::{ColorChoice, CommandFactory, Parser, Subcommand};

use failure::{Exit, Failure, Result};
use output::Output;

/// Find out why RDMA does not connect, and how fast it is when it does
#[derive(Debug, Parser)]
#[command(name = "ucma", version, after_help = failure::exit_code_help())]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on each line, errors included
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    /// When to colour the results; auto means on a terminal, unless NO_COLOR is set
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto", display_order = 100)]
    #[arg(value_parser = choice::of::<ColorChoice>())]
    color: ColorChoice,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Check that this host can use RDMA, and say how to fix what is wrong
    ///
    /// Checks the kernel modules, the ABI version, the device nodes, libibverbs and its providers, the
    /// ports, their addresses, the locked-memory limit, the route to HOST, and a connection to this host
    /// itself. It changes nothing. Run it as the user, and in the container, that has the trouble.
    Doctor(doctor::Args),
    /// List the RDMA devices with their ports, interfaces and addresses
    Devices,
    /// Connect to a listener and exchange checked data
    ///
    /// Run `ucma ping --listen` on one host and `ucma ping HOST` on the other. Either end may be rping
    /// instead. In each round the listener fetches the data by RDMA read, and returns it by RDMA write.
    Ping(ping::Args),
    /// Measure set-up rate, latency and bandwidth between two hosts
    ///
    /// Run `ucma bench --listen` on one host and `ucma bench HOST` on the other.
    Bench(bench::Args),
    /// Test this library on this host's adapters, and print what a bug report needs
    ///
    /// Connects, rejects, sends, reads and writes, streams, reuses a pool, keeps alive and tries all rails.
    /// Each port connects to itself, or run `ucma selftest --listen` on one host and `ucma selftest HOST` on
    /// the other. It needs no root and changes nothing.
    Selftest(selftest::Args),
    /// Print a completion script for a shell
    ///
    /// For bash: `ucma completions bash > /etc/bash_completion.d/ucma`
    Completions {
        /// The shell that will load it
        #[arg(value_parser = choice::of::<clap_complete::Shell>())]
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    ///
    /// To read it: `ucma manual | man -l -`
    Manual,
}

fn main() -> ExitCode {
    // Unknown to the parser, which would offer even a hidden flag as a completion.
    if env::args_os().skip(1).eq(["--list-interface"]) {
        Output::new(false, ColorChoice::Never).document("interface", &reference::listing(Cli::command()));
        return ExitCode::SUCCESS;
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && env::args_os().any(|argument| argument == "--json") => {
            let failure = Failure::new(Exit::Usage, error.to_string().trim_start_matches("error: ").trim());
            return Output::new(true, ColorChoice::Never).failure(&failure);
        }
        Err(error) => error.exit(),
    };
    let output = Output::new(cli.json, cli.color);
    run(cli.command, output).map_or_else(|failure| output.failure(&failure), |()| ExitCode::SUCCESS)
}

fn run(command: Command, output: Output) -> Result {
    match command {
        Command::Doctor(args) => doctor::run(&args, output)?,
        Command::Devices => devices::run(output)?,
        Command::Ping(args) => ping::run(&args, output)?,
        Command::Bench(args) => bench::run(&args, output)?,
        Command::Selftest(args) => selftest::run(&args, output)?,
        Command::Completions { shell } => {
            output.document("completions", &reference::completions(Cli::command(), shell));
        }
        Command::Manual => output.document("manual", &reference::manual(Cli::command())?),
    }
    Ok(())
}
