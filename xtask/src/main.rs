//! The project's own commands, run as `cargo xtask COMMAND`. See `docs/contributing.md`.
//!
//! A new command is a module and a line in [`Task`]. These modules are there to share:
//!
//! | Module | Offers |
//! |---|---|
//! | `process` | `run`, `read` and `start` on a `Command`, with errors that quote it; `step` for progress |
//! | `packages`, `archive` | `install`; downloading without installing |
//! | `cargo`, `cc` | `command`, `build` and `find` for Rust artifacts; `compiler` and `build_folder` for C |
//! | `guest` | `Guest::prepare(options)?.run(&command)`, with `Options` to flatten into your arguments |
//! | `devices` | The machine's own usable devices |
//! | `paths` | The workspace, the build folder, the cache and scratch folders |

mod apt;
mod archive;
mod bench;
mod bindings;
mod cargo;
mod cc;
mod demo;
mod devices;
mod dist;
mod guest;
mod packages;
mod parallel;
mod paths;
mod process;
mod release;
mod released;
mod stress;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests and demonstrates ucma, in a virtual machine where there is no RDMA device.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compare the Rust API, C symbols and command line with their listings in api/
    Api(release::api::Args),
    /// Measure this project beside librdmacm and bare kernel calls
    Bench(bench::Args),
    /// Regenerate the bindings to libibverbs from the system's header
    Bindings,
    /// Connect a client to a server and exchange checked data
    Demo(demo::Args),
    /// Build librdmacm.so.1 and its Debian package in target/dist
    Dist,
    /// Run a command in a guest that has RDMA devices
    Guest(guest::Args),
    /// Install the project in each way that users do, and connect with each result
    Installs,
    /// Check the licences of all dependencies
    Licences,
    /// Check that the minimum Rust version builds the project
    Msrv,
    /// Compare the Rust API with the last release's
    Semver,
    /// Install the packages that the tests need
    Setup,
    /// Race destroys and make connections under faults, in the guest
    Stress(stress::Args),
    /// Run the tests, those that need an RDMA device included
    Test(test::Args),
    /// The half of `bench` that runs where the device is
    #[command(hide = true)]
    RunBench(bench::Measurement),
    /// The half of `demo` that runs where the device is
    #[command(hide = true)]
    RunDemo(demo::Programs),
    /// The half of `test` that runs in the guest
    #[command(hide = true)]
    RunTests(test::runner::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Api(args) => release::api::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Bindings => bindings::run().map(|()| ExitCode::SUCCESS),
        Task::Demo(args) => demo::run(&args),
        Task::Dist => dist::run(),
        Task::Guest(args) => guest::run(&args),
        Task::Installs => release::installs::run(),
        Task::Licences => release::check_licences(),
        Task::Msrv => release::check_minimum_rust(),
        Task::Semver => release::semver::run(),
        Task::Setup => test::install_packages().map(|()| ExitCode::SUCCESS),
        Task::Stress(args) => stress::run(&args),
        Task::Test(args) => test::run(&args),
        Task::RunBench(measurement) => bench::measure(&measurement),
        Task::RunDemo(programs) => demo::exchange(&programs),
        Task::RunTests(args) => test::runner::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        if error.is::<guest::Failure>() { ExitCode::from(guest::Failure::STATUS) } else { ExitCode::FAILURE }
    })
}
