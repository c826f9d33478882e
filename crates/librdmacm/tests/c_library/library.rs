//! Running a program on one library or the other.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use testkit::{Child, Output, build_dir, c_program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Ours,
    Stock,
}

pub fn dist() -> PathBuf {
    let dist = build_dir().with_file_name("dist");
    assert!(dist.exists(), "the library is not built: run `cargo xtask test`");
    dist
}

/// Where the loader reports what it loads. It appends the process id.
fn loader_log() -> PathBuf {
    env::temp_dir().join("ucma-loader")
}

impl Library {
    pub fn path(self) -> PathBuf {
        match self {
            Self::Ours => dist().join("lib/librdmacm.so.1"),
            Self::Stock => testkit::shell("cc -print-file-name=librdmacm.so.1").trim().into(),
        }
    }

    pub fn spawn(self, command: &mut Command) -> Program {
        command.env("LD_DEBUG", "files").env("LD_DEBUG_OUTPUT", loader_log()).env_remove("LD_LIBRARY_PATH");
        if self == Self::Ours {
            command.env("LD_LIBRARY_PATH", dist().join("lib"));
        } else if command.get_envs().all(|(name, _)| name != "LD_PRELOAD") {
            command.env("LD_PRELOAD", c_program("pause_after_accept.so").get_program());
        }
        Program { child: Child::spawn(command), library: self }
    }

    #[track_caller]
    pub fn run(self, command: &mut Command) -> Output {
        self.spawn(command).wait()
    }
}

/// A child that is checked, when it ends, to have run on the intended library.
pub struct Program {
    child: Child,
    library: Library,
}

impl Program {
    #[track_caller]
    pub fn wait(self) -> Output {
        self.end(Child::wait)
    }

    #[track_caller]
    pub fn end(self, how: impl FnOnce(Child) -> Output) -> Output {
        let log = loader_log().with_extension(self.child.id().to_string());
        let output = how(self.child);
        let report = fs::read_to_string(&log).expect("the loader reports");
        fs::remove_file(log).unwrap();
        let started = report.lines().filter_map(|line| Some(line.split_once("calling init: ")?.1));
        let loaded: Vec<_> = started.filter(|path| path.contains("librdmacm.so")).collect();
        let is_intended =
            |path: &&str| (Library::Ours.path().as_os_str() == *path) == (self.library == Library::Ours);
        assert!(
            !loaded.is_empty() && loaded.iter().all(is_intended),
            "{loaded:?} is not {:?}: {output:?}",
            self.library
        );
        output
    }
}

impl Deref for Program {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Program {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}

/// Fails unless the program prints the same on both libraries.
pub fn compare(program: &str, address: SocketAddr) {
    let [ours, stock] = [Library::Ours, Library::Stock]
        .map(|library| library.run(c_program(program).arg(address.ip().to_string())).success().stdout);
    assert!(stock.ends_with("the end\n"));
    let (ours, stock): (Vec<_>, Vec<_>) = (ours.lines().collect(), stock.lines().collect());
    let differences: Vec<_> = (1..ours.len().min(stock.len()))
        .filter(|&at| ours[at] != stock[at])
        .take(12)
        .map(|at| format!("after  {}\nstock  {}\nours   {}\n", stock[at - 1], stock[at], ours[at]))
        .collect();
    assert!(ours == stock, "{}", differences.join("\n"));
}
