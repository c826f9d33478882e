//! `cargo xtask semver`: has cargo-semver-checks compare the Rust API with the last release's.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::api::rustdoc_json;
use crate::{paths, released, tools};

/// The breaks that `CHANGELOG.md` has an upgrade step for, one on each line, as this command prints them.
const ACCEPTED: &str = "api/breaks.txt";

pub fn run() -> Result<ExitCode> {
    let released = released::tree()?;
    let mut found = BTreeSet::new();
    for package in ["ucma", "ucma-sideway"] {
        let scratch = paths::Scratch::new()?;
        let baseline = scratch.path().join("baseline.json");
        fs::copy(rustdoc_json(&released, package)?, &baseline)?;
        let current = rustdoc_json(paths::workspace(), package)?;

        let mut check = Command::new(tools::cargo_semver_checks()?);
        // By its version, a release before 1.0 may break anything.
        check.args(["semver-checks", "--release-type=minor", "--color=never"]);
        check.arg("--baseline-rustdoc").arg(baseline).arg("--current-rustdoc").arg(current);
        let output = check.output().context("cannot start cargo-semver-checks")?;
        let breaks = breaks(&String::from_utf8_lossy(&output.stdout));
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success() || !breaks.is_empty(), "cargo-semver-checks failed on {package}");
        found.extend(breaks);
    }

    let accepted = fs::read_to_string(paths::workspace().join(ACCEPTED))?;
    let accepted: BTreeSet<_> =
        accepted.lines().filter(|line| !line.starts_with('#')).map(String::from).collect();
    for line in found.difference(&accepted) {
        println!("+{line}");
    }
    for line in accepted.difference(&found) {
        println!("-{line}");
    }
    ensure!(found == accepted, "the breaks of the released API differ from {ACCEPTED}");
    Ok(ExitCode::SUCCESS)
}

/// Each finding of a report, behind its lint's name and without its place in the source.
fn breaks(report: &str) -> Vec<String> {
    let mut breaks = Vec::new();
    for section in report.split("--- failure ").skip(1) {
        let lint = section.split(':').next().unwrap_or_default();
        let findings = section.split_once("Failed in:\n").map_or("", |(_, findings)| findings);
        for finding in findings.lines().map_while(|line| line.strip_prefix("  ")) {
            let words: Vec<_> = finding.split(' ').filter(|word| !word.contains(".rs:")).collect();
            breaks.push(format!("{lint}: {}", words.join(" ").trim_end_matches(" in").trim_end_matches(',')));
        }
    }
    breaks
}
