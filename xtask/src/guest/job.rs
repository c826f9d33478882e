//! The folder through which `init.sh` gets a command and hands back its output and status.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use std::{env, io};

use anyhow::Result;

use super::failure::{Failure, console};
use super::image::Image;
use crate::paths::{self, Scratch};
use crate::process::{Run, Running, quote};

/// Where the guest sees the folder that it can write to.
pub const OUT: &str = "/run/out";

/// When to give up on a command.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// Once it has run for this long.
    Total(Duration),
    /// Once it has printed nothing for this long.
    Silence(Duration),
}

#[derive(Debug)]
pub struct Job(Scratch);

impl Job {
    pub fn new(command: &Command, image: &Image, dmesg: bool) -> Result<Self> {
        let job = Self(Scratch::new()?);
        fs::write(job.path().join("command"), script(command, image)?)?;
        fs::write(job.path().join("time"), SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string())?;
        File::create(job.path().join("output"))?;
        if dmesg {
            File::create(job.path().join("dmesg"))?;
        }
        Ok(job)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Prints the command's output as it comes, and returns its exit status.
    pub fn follow(&self, mut qemu: Running, limit: Limit) -> Result<u8> {
        let mut output = File::open(self.path().join("output"))?;
        let start = Instant::now();
        let mut last_output = start;
        loop {
            let ended = qemu.wait_for(Duration::from_millis(40))?.is_some();
            let status = fs::read_to_string(self.path().join("status")).unwrap_or_default();
            if io::copy(&mut output, &mut io::stdout())? > 0 {
                last_output = Instant::now();
            }
            if let Ok(status) = status.trim().parse() {
                self.print_kernel_warnings();
                return Ok(status);
            }
            if ended {
                return Err(Failure::Stopped { console: console(self.path()) }.into());
            }
            let (since, limit) = match limit {
                Limit::Total(limit) => (start, limit),
                Limit::Silence(limit) => (last_output, limit),
            };
            if since.elapsed() > limit {
                return Err(Failure::TimedOut { limit, console: console(self.path()) }.into());
            }
        }
    }

    fn print_kernel_warnings(&self) {
        let log = fs::read(self.path().join("dmesg")).unwrap_or_default();
        let warning_or_worse = ["<0>", "<1>", "<2>", "<3>", "<4>"];
        for line in String::from_utf8_lossy(&log).lines() {
            if let Some(message) = warning_or_worse.iter().find_map(|level| line.strip_prefix(level)) {
                eprintln!("{message}");
            }
        }
    }
}

fn script(command: &Command, image: &Image) -> Result<String> {
    let mut script = format!(". /dev/.environment\nexport HOME=/run/tmp TMPDIR=/run/tmp OUT={OUT}\n");
    let mut export = |name: &str, value: String| script += &format!("export {}={value}\n", quote(name));
    export("PATH", quote(paths::search_path()));
    export("MODPROBE_OPTIONS", quote(format!("-d {}", image.root.display())));
    for (name, value) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("RUST_") || name.starts_with("UCMA_") && !name.starts_with("UCMA_TEST_") {
            export(&name, quote(value));
        }
    }
    for (name, value) in command.get_envs() {
        export(&name.to_string_lossy(), quote(value.unwrap_or_default()));
    }
    let folder = env::current_dir()?.join(command.get_current_dir().unwrap_or(Path::new(".")));
    Ok(format!("{script}cd {} && exec {}\n", quote(folder), command.quoted()))
}
