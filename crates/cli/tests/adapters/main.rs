//! The program and the C library on soft devices that answer as real adapters do.
//!
//! `tests/c/preload/adapters.h` has what is imitated of each. None of this shows what hardware does.

mod faults;
mod profiles;
#[allow(dead_code, reason = "shared with the other tests of the program")]
#[path = "../cli/support.rs"]
mod support;

use std::process::Command;

/// Makes `command` see its soft devices as `adapter`.
fn imitating<'a>(adapter: &str, command: &'a mut Command) -> &'a mut Command {
    command.env("LD_PRELOAD", testkit::build_dir().join("c/adapter.so")).env("UCMA_ADAPTER", adapter)
}
