//! Results, as text for people or as lines of JSON.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::{self, ExitCode};

use anstyle::{AnsiColor, Style};
use clap::ColorChoice;
use serde_json::{Value, json};

use crate::failure::{Exit, Failure};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy, Debug)]
pub struct Output {
    is_json: bool,
}

impl Output {
    pub fn new(is_json: bool, color: ColorChoice) -> Self {
        match color {
            ColorChoice::Auto => anstream::ColorChoice::Auto,
            ColorChoice::Always => anstream::ColorChoice::Always,
            ColorChoice::Never => anstream::ColorChoice::Never,
        }
        .write_global();
        Self { is_json }
    }

    pub fn is_json(self) -> bool {
        self.is_json
    }

    /// Prints the object `fields` with `kind` as its type, or else `text`.
    pub fn record(self, kind: &str, mut fields: Value, text: impl Display) {
        if self.is_json {
            fields["type"] = kind.into();
            write(io::stdout(), fields);
        } else {
            self.text(text);
        }
    }

    /// Prints something that only people need.
    pub fn text(self, text: impl Display) {
        if !self.is_json {
            write(anstream::stdout(), text);
        }
    }

    pub fn document(self, kind: &str, text: &str) {
        self.record(kind, json!({ "text": text }), text.trim_end());
    }

    pub fn failure(self, Failure { exit, message, hint }: &Failure) -> ExitCode {
        let code = *exit as u8;
        if self.is_json {
            let fields = json!({ "kind": exit.name(), "exit_code": code, "message": message, "hint": hint });
            self.record("error", fields, "");
        } else {
            let hint = hint.as_ref().map(|hint| format!("\n{BOLD}hint:{BOLD:#} {hint}")).unwrap_or_default();
            let _ = writeln!(anstream::stderr(), "{BAD}error:{BAD:#} {message}{hint}");
        }
        code.into()
    }
}

/// One write for each record, so that those of several threads do not mix.
fn write(mut stream: impl Write, record: impl Display) {
    match stream.write_all(format!("{record}\n").as_bytes()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => process::exit(Exit::ReaderLeft as i32),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: cannot write the results: {error}");
            process::exit(Exit::Other as i32)
        }
    }
}
