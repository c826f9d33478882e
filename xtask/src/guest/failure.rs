//! How a guest fails, and what it has said until then.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

/// Why a command has no exit status.
#[derive(Debug)]
pub enum Failure {
    NeverBooted { console: String },
    Stopped { console: String },
    TimedOut { limit: Duration, console: String },
}

impl Failure {
    /// Our own exit status then, as with `env` and `timeout`.
    pub const STATUS: u8 = 125;
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, console) = match self {
            Self::NeverBooted { console } => ("never booted, so nothing ran".into(), console),
            Self::Stopped { console } => ("stopped before the command ended".into(), console),
            Self::TimedOut { limit, console } => (format!("reached its limit of {limit:?}"), console),
        };
        write!(f, "the guest {what}")?;
        if console.trim().is_empty() { Ok(()) } else { write!(f, "; its console:\n{console}") }
    }
}

impl std::error::Error for Failure {}

/// The last lines that the guest's kernel and QEMU printed.
pub fn console(job: &Path) -> String {
    let bytes = fs::read(job.join("console")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(60)..].join("\n")
}
