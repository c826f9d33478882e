//! The program and the C library on soft devices that answer as real adapters do.
//!
//! `crates/sim/src/adapters.txt` has what is imitated of each. None of this shows what hardware does.

mod broken;
mod faults;
mod locked_memory;
mod profiles;
#[allow(dead_code, reason = "shared with the other tests of the program")]
#[path = "../cli/support.rs"]
mod support;

use std::process::Command;
use std::thread;

use testkit::{Fabric, rerun, role, run};
use ucma::net::{Config, Connection, Listener};

const TABLE: &str = include_str!("../../../sim/src/adapters.txt");

/// The table's row for an adapter, or for one of two variants.
fn row(adapter: &str) -> String {
    match adapter {
        // `mlx5_set_ece` gives EOPNOTSUPP unless the firmware has ECE.
        "mlx5_without_ece" => row("mlx5").replacen("mlx5", adapter, 1).replace(" sets_ece", ""),
        // A driver of the future, with the worst of the others.
        "unknown" => {
            "unknown - 1000 roce 0 0 0 0 0 0 ignores_inline breaks_in_reset queries_ece leaves_completions"
                .into()
        }
        _ => TABLE.lines().find(|line| line.split(' ').next() == Some(adapter)).expect("it has a row").into(),
    }
}

/// Makes `command` see its soft devices as `adapter`, whose name faults may follow.
fn imitating<'a>(adapter: &str, command: &'a mut Command) -> &'a mut Command {
    let (name, faults) = adapter.split_once(' ').unwrap_or((adapter, ""));
    let row = format!("{} {faults}", row(name));
    command.env("LD_PRELOAD", testkit::build_dir().join("c/adapter.so")).env("UCMA_ADAPTER", row)
}

/// Gives the profile that this process runs under. The first process runs the others, and gets `None`.
fn under(adapters: &[&str]) -> Option<String> {
    role().or_else(|| {
        for adapter in adapters {
            run(imitating(adapter, &mut rerun(adapter))).assert_success();
        }
        None
    })
}

/// A client with the first config, and its server with the second.
fn connect(fabric: Fabric, client: &Config, server: &Config) -> ucma::Result<(Connection, Connection)> {
    let listener = Listener::bind_with(fabric.v4(0), server)?;
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept());
        let client =
            Connection::connect_with(listener.local_addr(), client).inspect_err(|_| listener.shutdown())?;
        Ok((client, server.join().unwrap()?))
    })
}
