//! Running other programs, and telling the user what is going on.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use anyhow::{Context, Result, ensure};

/// Ways to run a command whose errors quote it.
pub trait Run {
    /// Runs it to a successful end.
    fn run(&mut self) -> Result<()>;
    /// Runs it to a successful end and returns its output. Its diagnostics appear only if it fails.
    fn read(&mut self) -> Result<String>;
    /// Starts it so that it cannot outlive the returned value or the calling thread.
    fn start(&mut self) -> Result<Running>;
    /// The command as a shell would take it.
    fn quoted(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", self.quoted()))?;
        ensure!(status.success(), "`{}` failed ({status})", self.quoted());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start `{}`", self.quoted()))?;
        let diagnostics = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{}` failed ({})\n{diagnostics}", self.quoted(), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn start(&mut self) -> Result<Running> {
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            self.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        self.spawn().map(Running).with_context(|| format!("cannot start `{}`", self.quoted()))
    }

    fn quoted(&self) -> String {
        iter::once(self.get_program()).chain(self.get_args()).map(quote).collect::<Vec<_>>().join(" ")
    }
}

/// A child process that is killed when dropped.
#[derive(Debug)]
pub struct Running(pub Child);

impl Running {
    /// Waits for the exit status, or returns `None` once `limit` has passed.
    pub fn wait_for(&mut self, limit: Duration) -> Result<Option<ExitStatus>> {
        let start = Instant::now();
        loop {
            let status = self.0.try_wait()?;
            if status.is_some() || start.elapsed() >= limit {
                return Ok(status);
            }
            // Waking is costly under emulation, so the longer a child runs the less often we look.
            thread::sleep((start.elapsed() / 16).clamp(Duration::from_millis(5), Duration::from_millis(200)));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        // A process that is stuck in the kernel survives the signal, and must not hold us up.
        let _ = self.wait_for(Duration::from_secs(15));
    }
}

/// Quotes one word for a shell.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    let plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,+@=".contains(c));
    if plain { word.into_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Announces a long step, and shows that it is alive until it ends.
pub fn step<T>(title: &str, work: impl FnOnce() -> T) -> T {
    eprintln!("==> {title}");
    let start = Instant::now();
    let (alive, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(10)) == Err(RecvTimeoutError::Timeout) {
                eprintln!("    {title}: {} s", start.elapsed().as_secs());
            }
        });
        let _alive = alive;
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_words_survive_a_shell() {
        for word in ["", "a b", "it's", "$HOME `id` \\ \"", "*", "a\nb"] {
            let script = format!("printf %s {}", quote(word));
            assert_eq!(Command::new("sh").args(["-c", &script]).read().unwrap(), word);
        }
    }

    #[test]
    fn a_failure_quotes_the_command() {
        let error = Command::new("sh").args(["-c", "exit 3"]).run().unwrap_err();
        assert_eq!(error.to_string(), "`sh -c 'exit 3'` failed (exit status: 3)");
    }
}
