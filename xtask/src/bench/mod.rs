//! `cargo xtask bench`: measures this project beside its peers. `docs/performance.md` has the method.

mod chart;
mod report;
mod sections;
mod workloads;

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;

use self::sections::{SECTIONS, Section};
use self::workloads::{Workloads, folder};
use crate::guest::{self, Guest};
use crate::{cc, devices, packages, paths, process::Run};

const PACKAGES: &[&str] = &["gcc", "libc6-dev", "libibverbs-dev", "librdmacm-dev"];

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Use the guest even if this machine has a RoCE device
    #[arg(long)]
    guest: bool,
    /// The guest's kernel series, such as 6.1 [default: the newest]
    #[arg(long, value_name = "SERIES")]
    kernel: Option<String>,
    /// Put the tables and the chart into docs/performance.md
    #[arg(long)]
    docs: bool,
}

#[derive(Debug, clap::Args)]
struct Selection {
    /// The sections to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SECTIONS.iter().map(|section| section.name)))]
    sections: Vec<String>,
}

impl Selection {
    fn iter(&self) -> impl Iterator<Item = &'static Section> {
        let is_wanted = |name: &str| self.sections.is_empty() || self.sections.iter().any(|s| s == name);
        SECTIONS.iter().filter(move |section| is_wanted(section.name))
    }
}

/// What the half that runs where the device is has to know.
#[derive(Debug, clap::Args)]
pub struct Measurement {
    /// The folder for results.
    out: PathBuf,
    address: IpAddr,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    build(&args.selection)?;
    let out = folder()?.join("results");
    fs::create_dir_all(&out)?;
    let mut command = Command::new(paths::xtask()?);
    command.arg("run-bench");
    let device = devices::usable().into_iter().find(|device| device.transport == "roce" && !args.guest);
    if let Some(device) = device {
        eprintln!("==> Using {} on {}, with wall time", device.name, device.interface);
        command.arg(&out).arg(device.ipv4.to_string()).args(&args.selection.sections).run()?;
    } else {
        eprintln!("==> Using Soft-RoCE in a virtual machine, where 1 µs is 1,000 instructions");
        let guest = Guest::prepare(guest::Options {
            kernel: args.kernel.clone(),
            count: true,
            out: Some(out.clone()),
            limit: 1800,
            limit_is_on_silence: true,
            ..guest::Options::default()
        })?;
        let status =
            guest.run(command.args([guest::OUT, guest::ROCE_ADDRESS]).args(&args.selection.sections))?;
        if status != 0 {
            return Ok(ExitCode::from(status));
        }
    }
    chart::draw(&out)?;
    if args.docs {
        update_docs(&args.selection, &out)?;
    }
    eprintln!("==> The tables, their JSON and the chart are in {}", out.display());
    Ok(ExitCode::SUCCESS)
}

/// Runs the sections, and prints and saves the table of each.
pub fn measure(measurement: &Measurement) -> Result<ExitCode> {
    let workloads = Workloads::new(folder()?, measurement.address);
    for section in measurement.selection.iter() {
        println!("\n{}: {}\n", section.name, section.title);
        let rows = (section.measure)(&workloads).with_context(|| format!("section {}", section.name))?;
        let file = measurement.out.join(section.name);
        print!("{}", report::table(&rows));
        fs::write(file.with_extension("md"), report::table_for_docs(&rows))?;
        fs::write(file.with_extension("json"), format!("{:#}\n", report::json(&rows)))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn build(selection: &Selection) -> Result<()> {
    packages::install(PACKAGES)?;
    let (sources, folder) = (paths::workspace().join("crates/bench/c"), folder()?);
    cc::build_folder(&sources, &folder)?;
    workloads::build("bench", workloads::RUST)?;
    selection.iter().try_for_each(|section| (section.prepare)())
}

fn update_docs(selection: &Selection, out: &Path) -> Result<()> {
    let page = paths::workspace().join("docs/performance.md");
    let mut text = fs::read_to_string(&page)?;
    for section in selection.iter() {
        let table = fs::read_to_string(out.join(section.name).with_extension("md"))?;
        text = report::replace_table(&text, section.name, &table).unwrap_or(text);
    }
    if selection.iter().any(|section| chart::SECTIONS.contains(&section.name)) {
        fs::copy(out.join(chart::FILE), page.with_file_name(chart::FILE))?;
    }
    Ok(fs::write(page, text)?)
}
