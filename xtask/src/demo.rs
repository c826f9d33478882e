//! `cargo xtask demo`: the echo examples, talking to each other.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::guest::{self, Guest};
use crate::process::Run;
use crate::{cargo, devices, packages, paths};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Use the guest even if this machine has an RDMA device
    #[arg(long)]
    guest: bool,
}

#[derive(Debug, clap::Args)]
pub struct Programs {
    server: PathBuf,
    client: PathBuf,
    address: IpAddr,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let examples = ["--package=ucma", "--example=echo_server", "--example=echo_client"];
    let built = cargo::build(cargo::command("build").args(examples))?;
    let (server, client) = (cargo::find(&built, "echo_server")?, cargo::find(&built, "echo_client")?);
    if let Some(device) = devices::usable().first().filter(|_| !args.guest) {
        packages::install(packages::VERBS)?;
        eprintln!("==> Using {} on {}", device.name, device.interface);
        return exchange(&Programs { server: server.into(), client: client.into(), address: device.ipv4 });
    }
    eprintln!("==> Using Soft-RoCE in a virtual machine");
    let guest = Guest::prepare(guest::Options { without_iwarp: true, ..guest::Options::default() })?;
    let mut command = Command::new(paths::xtask()?);
    command.arg("run-demo").args([server, client]).arg(guest::ROCE_ADDRESS);
    guest.run(&command).map(ExitCode::from)
}

/// Starts the server, and runs the client against it once it listens.
pub fn exchange(programs: &Programs) -> Result<ExitCode> {
    let any_port = SocketAddr::new(programs.address, 0).to_string();
    let mut server = Command::new(&programs.server).arg(any_port).stdout(Stdio::piped()).start()?;
    let output = BufReader::new(server.0.stdout.take().context("the server has no output")?);
    let (announce, announced) = mpsc::channel();
    let relay = thread::spawn(move || {
        for line in output.lines().map_while(Result::ok) {
            println!("server: {line}");
            if let Some(address) = line.strip_prefix("listening on ").and_then(|rest| rest.split(' ').next())
            {
                let _ = announce.send(address.to_owned());
            }
        }
    });
    let address = announced.recv_timeout(PATIENCE).context("the server did not start to listen")?;
    let status = Command::new(&programs.client).arg(address).start()?.wait_for(PATIENCE)?;
    drop(server);
    let _ = relay.join();
    let status = status.context("the client did not finish")?;
    ensure!(status.success(), "the client failed ({status})");
    println!("The client and the server exchanged checked data over RDMA.");
    Ok(ExitCode::SUCCESS)
}
