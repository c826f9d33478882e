//! Building with cargo, and finding what it built.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::paths;
use crate::process::Run;

/// Something that cargo built from this workspace.
#[derive(Debug)]
pub struct Artifact {
    /// The target's name.
    pub name: String,
    /// The folder of its package.
    pub package_dir: PathBuf,
    /// The program, or the library's first file.
    pub path: PathBuf,
    /// Whether it is a test harness.
    pub is_test: bool,
    /// Whether it is a library whose documentation is tested.
    pub has_doctests: bool,
}

/// A cargo command in the workspace's root.
pub fn command(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.arg(subcommand).current_dir(paths::workspace());
    command
}

/// Runs a cargo command that compiles, showing its progress, and returns the workspace's artifacts.
pub fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    let messages = command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).read()?;
    Ok(messages.lines().filter_map(|line| artifact(&serde_json::from_str(line).ok()?)).collect())
}

fn artifact(message: &Value) -> Option<Artifact> {
    if message["reason"] != "compiler-artifact" || !message["package_id"].as_str()?.starts_with("path+") {
        return None;
    }
    Some(Artifact {
        name: message["target"]["name"].as_str()?.into(),
        package_dir: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
        path: message["executable"].as_str().or(message["filenames"][0].as_str())?.into(),
        is_test: message["profile"]["test"] == true,
        has_doctests: message["target"]["doctest"] == true,
    })
}

/// The path of the artifact called `name`, test harnesses aside.
pub fn find<'a>(artifacts: &'a [Artifact], name: &str) -> Result<&'a Path> {
    // A program may share its name with a library that it uses, which is built before it.
    let found = artifacts.iter().rfind(|artifact| artifact.name == name && !artifact.is_test);
    Ok(&found.with_context(|| format!("cargo did not build {name}"))?.path)
}
