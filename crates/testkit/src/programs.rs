//! Commands for the programs that `cargo xtask test` builds.

use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

const ROLE: &str = "UCMA_TEST_ROLE";

/// The folder of this build, usually `target/debug`.
pub fn build_dir() -> PathBuf {
    let test = env::current_exe().expect("a test has a path");
    test.ancestors().nth(2).expect("tests are in `deps`").into()
}

/// The example `name`.
#[track_caller]
pub fn example(name: &str) -> Command {
    built("examples", name)
}

/// The workspace's program `name`.
#[track_caller]
pub fn binary(name: &str) -> Command {
    built("", name)
}

/// The program made of `tests/c/<name>.c` in a package under test.
#[track_caller]
pub fn c_program(name: &str) -> Command {
    built("c", name)
}

/// A program built against the last release: its `echo_server` or `echo_client`, or `tests/released/<name>.rs`.
///
/// The test must be in a module named `released`.
#[track_caller]
pub fn released(name: &str) -> Command {
    built("../released/debug", name)
}

#[track_caller]
fn built(folder: &str, name: &str) -> Command {
    let path = build_dir().join(folder).join(name);
    assert!(path.exists(), "{} is not built: run `cargo xtask test` with its package", path.display());
    Command::new(path)
}

/// A command that runs the current test again, in a process for which [`role`] returns `role`.
///
/// Call it on the test's own thread, which carries the test's name.
#[track_caller]
pub fn rerun(role: &str) -> Command {
    let thread = thread::current();
    let test = thread.name().filter(|name| *name != "main").expect("the test's own thread");
    let mut command = Command::new(env::current_exe().expect("a test has a path"));
    command.args(["--exact", test, "--include-ignored", "--nocapture", "--quiet"]).env(ROLE, role);
    command
}

/// The role that [`rerun`] gave this process, or `None` in the original test.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}
