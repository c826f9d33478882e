//! Running the program and reading its JSON.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::Value;
use testkit::{Child, Output};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_ucma");

/// The program with these arguments, which are split at spaces.
pub fn ucma(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments.split_whitespace());
    // The default is short for an emulated guest on a busy machine.
    if ["ping", "bench", "selftest"].iter().any(|name| arguments.starts_with(name))
        && !arguments.contains("--timeout")
    {
        command.arg(format!("--timeout={}", testkit::PATIENCE.as_secs()));
    }
    for variable in ["NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE"] {
        command.env_remove(variable);
    }
    command
}

/// `command`, which takes itself for the root of a user namespace: it has every capability, and the file that names
/// its namespace is another. The kernel makes no real one under a `chroot`, in which the guest runs its tests.
pub fn seemingly_contained(command: &Command) -> Command {
    testkit::require_guest();
    let script = r#"mount -t tmpfs none /proc/$$/ns; : >/proc/$$/ns/user; exec "$@""#;
    let mut outer = Command::new("unshare");
    outer.args(["--mount", "sh", "-ec", script, "sh"]).arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// Runs it with `--json`.
#[track_caller]
pub fn json(arguments: &str) -> Records {
    testkit::run(&mut ucma(&format!("{arguments} --json"))).into()
}

/// Starts a listener with `--json`, and gives the address that it reports.
#[track_caller]
pub fn listen(arguments: &str) -> (Child, SocketAddr) {
    start_listener(&mut ucma(&format!("{arguments} --json")))
}

#[track_caller]
pub fn start_listener(command: &mut Command) -> (Child, SocketAddr) {
    let mut child = Child::spawn(command);
    let record: Value = serde_json::from_str(&child.wait_for_line("listening")).unwrap();
    (child, text(&record["local"]).parse().unwrap())
}

#[track_caller]
pub fn interrupt(mut child: Child) -> Records {
    child.signal(nix::libc::SIGINT);
    child.wait().into()
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[derive(Debug)]
pub struct Records {
    output: Output,
    lines: Vec<Value>,
}

impl From<Output> for Records {
    fn from(output: Output) -> Self {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line:?} is not JSON"));
        let lines: Vec<Value> = output.stdout.lines().map(parse).collect();
        lines.iter().for_each(|record| check_fields(text(&record["type"]), record));
        Self { lines, output }
    }
}

/// Holds every record that a test sees to the frozen listing, which has a line for each shape at each path.
fn check_fields(path: &str, value: &Value) {
    let listing = include_str!("../../../../api/json.txt");
    let prefix = format!("{path}: ");
    let shapes: Vec<_> = listing.lines().filter_map(|line| line.strip_prefix(&prefix)).collect();
    match value {
        Value::Array(items) => items.iter().for_each(|item| check_fields(path, item)),
        // One step stands for all in the listing, and a test that was cut short may have none.
        Value::Object(fields) if path.contains('.') && (shapes.is_empty() || fields.is_empty()) => {}
        Value::Object(fields) => {
            let mut names: Vec<_> = fields.keys().map(String::as_str).collect();
            names.sort();
            assert!(shapes.contains(&&*names.join(" ")), "api/json.txt lacks `{prefix}{}`", names.join(" "));
            fields.iter().for_each(|(name, inner)| check_fields(&format!("{path}.{name}"), inner));
        }
        _ => {}
    }
}

impl Records {
    /// Checks the exit code, and that the last record is an error if and only if it is not 0.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.output.status.code(), Some(code), "\n{}{}", self.output.stdout, self.output.stderr);
        assert_eq!(self.lines.last().unwrap()["exit_code"].as_i64(), (code != 0).then_some(code.into()));
        self
    }

    /// Checks that it failed with `code`, and with `words` in its message.
    #[track_caller]
    pub fn fails(self, code: i32, words: &str) -> Self {
        let this = self.exits(code);
        let message = text(&this.one("error")["message"]);
        assert!(message.contains(words), "{message:?} lacks {words:?}");
        this
    }

    pub fn all(&self, kind: &str) -> Vec<&Value> {
        self.lines.iter().filter(|line| line["type"] == kind).collect()
    }

    #[track_caller]
    pub fn one(&self, kind: &str) -> &Value {
        let [record] = self.all(kind)[..] else { panic!("not one {kind} in\n{}", self.output.stdout) };
        record
    }
}
