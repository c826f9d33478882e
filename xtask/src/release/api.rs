//! `cargo xtask api`: compares the public surface with its listing in `api/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};

use crate::process::Run;
use crate::{cargo, dist, paths, tools};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Rewrite the listings
    #[arg(long)]
    update: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let listings = [
        ("ucma.txt", rust_items("ucma")?),
        ("ucma-sideway.txt", rust_items("ucma-sideway")?),
        ("ucma-sim.txt", rust_items("ucma-sim")?),
        ("ucma-transfer.txt", rust_items("ucma-transfer")?),
        ("features.txt", features()?),
        ("c-symbols.txt", c_symbols()?),
        ("command-line.txt", command_line()?),
    ];
    let (scratch, mut all_match) = (paths::Scratch::new()?, true);
    for (name, actual) in listings {
        let listed = paths::workspace().join("api").join(name);
        let written = if args.update { listed.clone() } else { scratch.path().join(name) };
        fs::write(&written, actual)?;
        all_match &= Command::new("diff").arg("--unified=0").args([listed, written]).status()?.success();
    }
    ensure!(
        all_match,
        "the public surface has changed; if that only adds to it, run `cargo xtask api --update`"
    );
    Ok(ExitCode::SUCCESS)
}

/// Rustdoc's JSON is unstable, so it always comes from one version of Rust.
pub(super) fn rustdoc_json(workspace: &Path, package: &str) -> Result<PathBuf> {
    // Every workspace writes to the same file, which cargo might take for up to date.
    let json = tools::oldest_target()?.join(format!("doc/{}.json", package.replace('-', "_")));
    let _ = fs::remove_file(&json);
    let mut rustdoc = tools::oldest_cargo("rustdoc")?;
    rustdoc.args(["--locked", "--all-features", "--lib", "--package", package]).current_dir(workspace);
    rustdoc.args(["--", "-Zunstable-options", "--output-format=json"]).run()?;
    Ok(json)
}

fn rust_items(package: &str) -> Result<String> {
    let json = rustdoc_json(paths::workspace(), package)?;
    let mut lister = cargo::command("run");
    lister.args(["--quiet", "--locked", "--manifest-path=xtask/api-lister/Cargo.toml", "--target-dir"]);
    lister.arg(paths::build()?.with_file_name("api-lister")).arg("--");
    let items = lister.arg(json).read()?;
    // That trait is not stable, so no program can depend on it.
    Ok(items.split_inclusive('\n').filter(|line| !line.contains("core::marker::Freeze")).collect())
}

fn features() -> Result<String> {
    let metadata = cargo::command("metadata").args(["--format-version=1", "--no-deps"]).read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut lines = Vec::new();
    let packages = metadata["packages"].as_array().into_iter().flatten();
    for package in packages.filter(|package| package["publish"].is_null()) {
        let name = package["name"].as_str().unwrap_or_default();
        let features = package["features"].as_object().into_iter().flatten();
        lines.extend(features.map(|(feature, _)| format!("{name}/{feature}")));
    }
    Ok(sorted_lines(lines.iter().map(String::as_str)))
}

fn c_symbols() -> Result<String> {
    let library = dist::build()?.join("lib").join(dist::SONAME);
    let table = Command::new("nm")
        .args(["--dynamic", "--defined-only", "--with-symbol-versions"])
        .arg(library)
        .read()?;
    Ok(sorted_lines(table.lines().filter_map(|line| line.split_once(" T ").map(|(_, symbol)| symbol))))
}

fn command_line() -> Result<String> {
    // With the features that `cargo xtask test` uses, so that its build serves.
    let built = cargo::build(cargo::command("build").args([
        "--workspace",
        "--all-features",
        "--bins",
        "--examples",
    ]))?;
    Command::new(cargo::find(&built, "ucma")?).arg("--list-interface").read()
}

fn sorted_lines<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    let mut lines: Vec<_> = lines.map(|line| format!("{line}\n")).collect();
    lines.sort();
    lines.concat()
}
