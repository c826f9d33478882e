//! The last release, as a peer for tests and as the baseline of the API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, step};
use crate::{cargo, paths};

const COMMIT: &str = "743d4ddb6ee481a608cd525c55208ea1b9ec9f97";

/// The release's own examples that tests may run.
const EXAMPLES: [&str; 2] = ["echo_client", "echo_server"];

/// The folder of the released files.
pub fn tree() -> Result<PathBuf> {
    paths::cached(&format!("released-{COMMIT}"), |tree| {
        let scratch = paths::Scratch::new()?;
        let archive = scratch.path().join("tree.tar");
        let export = |repository: &Path| git(repository).args(["archive", COMMIT, "-o"]).arg(&archive).read();
        // A shallow clone lacks the commit, and is left as it is.
        export(paths::workspace())
            .or_else(|_| fetch_into(scratch.path()).and_then(|()| export(scratch.path())))
            .with_context(|| {
                format!("this needs a clone that has or can fetch the released commit {COMMIT}")
            })?;
        fs::create_dir(tree)?;
        Command::new("tar").arg("-xf").arg(&archive).current_dir(tree).run()
    })
}

fn fetch_into(repository: &Path) -> Result<()> {
    let origin = git(paths::workspace()).args(["remote", "get-url", "origin"]).read()?;
    git(repository).args(["init", "--bare"]).read()?;
    git(repository).args(["fetch", "--depth=1", origin.trim(), COMMIT]).read().map(drop)
}

fn git(repository: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(repository).env("GIT_TERMINAL_PROMPT", "0");
    git
}

/// Builds [`EXAMPLES`] and each `tests/released/NAME.rs` against the release, in `target/released`.
pub fn build_programs(tree: &Path) -> Result<()> {
    let mut sources: Vec<_> = EXAMPLES.iter().map(|name| tree.join(format!("examples/{name}.rs"))).collect();
    for entry in fs::read_dir(paths::workspace().join("tests/released")).into_iter().flatten() {
        sources.push(entry?.path());
    }
    sources.retain(|source| source.extension().is_some_and(|extension| extension == "rs"));

    let mut manifest = format!(
        "[workspace]\n[package]\nname = \"released\"\nedition = \"2024\"\n\
         [dependencies]\nucma = {{ path = {tree:?} }}\n[profile.dev]\ndebug = false\nincremental = false\n"
    );
    for source in sources {
        let name = source.file_stem().context("a source without a name")?;
        manifest += &format!("[[bin]]\nname = {name:?}\npath = {source:?}\n");
    }
    let project = paths::build()?.with_file_name("released");
    fs::create_dir_all(&project)?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::copy(tree.join("Cargo.lock"), project.join("Cargo.lock"))?;
    let mut build = cargo::command("build");
    build.args(["--quiet", "--target-dir=."]).current_dir(&project);
    step("Building programs on the released library", || build.run())
}
