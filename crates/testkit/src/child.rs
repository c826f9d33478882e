//! Child processes that cannot hang a test or outlive it.

use std::io::{Read, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::resources::is_listening;
use crate::wait::{PATIENCE, poll};

/// Runs `command` to its end, which need not be a success.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    Child::spawn(command).wait()
}

/// Runs a shell script, which must succeed, and returns its standard output.
#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script])).success().stdout
}

/// What `check` says in a forked child, where it must not wait for a lock that another thread can hold.
#[track_caller]
pub fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child only runs the check and leaves.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let holds = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or(false);
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit((!holds).into()) };
    }
    let mut status = 0;
    // SAFETY: the call writes the one integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status == 0
}

/// What a finished child left.
#[derive(Debug)]
#[must_use = "check the status, for instance with `success`"]
pub struct Output {
    command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Fails, showing what the child printed, unless it succeeded.
    #[track_caller]
    pub fn assert_success(&self) {
        let Self { command, status, stdout, stderr } = self;
        assert!(status.success(), "{command} failed ({status})\n{stdout}{stderr}");
    }

    /// [`assert_success`](Self::assert_success), for chaining.
    #[track_caller]
    pub fn success(self) -> Self {
        self.assert_success();
        self
    }
}

/// A running child whose output is captured. Dropping it kills it, and shows that output if the test
/// is failing. Each wait fails after [`PATIENCE`].
#[derive(Debug)]
pub struct Child {
    command: String,
    process: process::Child,
    stdout: Capture,
    stderr: Capture,
    patience: Duration,
}

impl Child {
    /// Starts `command`, with pipes for its input and output.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut process = match spawned {
            Ok(process) => process,
            Err(error) => panic!("cannot start {command:?}: {error}"),
        };
        let stdout = Capture::new(process.stdout.take().expect("a pipe"));
        let stderr = Capture::new(process.stderr.take().expect("a pipe"));
        Self { command: format!("{command:?}"), process, stdout, stderr, patience: PATIENCE }
    }

    /// Sets how long each wait may take.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Whether it has not yet ended.
    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Sends a signal, such as `libc::SIGINT`.
    #[track_caller]
    pub fn signal(&mut self, signal: i32) {
        assert!(self.is_running(), "{} has already ended", self.command);
        // SAFETY: the call touches no memory, and a child that is not reaped still owns its id.
        assert_eq!(unsafe { libc::kill(self.id().cast_signed(), signal) }, 0);
    }

    /// Writes a line to its standard input.
    #[track_caller]
    pub fn send_line(&mut self, line: &str) {
        writeln!(self.process.stdin.as_ref().expect("a pipe"), "{line}").expect("the child takes input");
    }

    /// Waits for the next line of output or error that contains `text`, and returns it.
    ///
    /// C programs hold back what they print to a pipe; start them with `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str) -> String {
        let line = poll(self.patience, || {
            let closed = self.output_is_closed();
            let line = self.stdout.next_line(text).or_else(|| self.stderr.next_line(text));
            (line.is_some() || closed).then_some(line)
        });
        let Some(line) = line.flatten() else { panic!("{} did not print {text:?}", self.command) };
        line
    }

    /// Waits until the kernel has an RDMA listener on `port`.
    #[track_caller]
    pub fn wait_until_listening(&mut self, port: u16) {
        let listening = poll(self.patience, || match is_listening(port) {
            true => Some(true),
            false => self.status().map(|_| false),
        });
        assert!(listening == Some(true), "{} did not listen on port {port}", self.command);
    }

    /// Closes its input, and waits for it to end.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        self.process.stdin = None;
        let status = poll(self.patience, || self.output_is_closed().then(|| self.status()).flatten());
        let Some(status) = status else { panic!("{} did not end within {:?}", self.command, self.patience) };
        Output {
            command: self.command.clone(),
            status,
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }

    /// Kills it, and returns what it had printed.
    #[track_caller]
    pub fn kill(mut self) -> Output {
        self.process.kill().expect("a child can be killed");
        self.wait()
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().expect("a child can be waited for")
    }

    fn output_is_closed(&self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        // Lets the pipes close, so that they are not taken for a leak. A grandchild may hold them.
        poll(Duration::from_secs(2), || self.output_is_closed().then_some(()));
        if thread::panicking() {
            eprintln!("--- output of {}\n{}{}", self.command, self.stdout.text(), self.stderr.text());
        }
    }
}

/// Drains a pipe, so that the child never blocks on it.
#[derive(Debug)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    /// Where the search for the next line starts.
    position: usize,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 4096];
            loop {
                match pipe.read(&mut chunk) {
                    Ok(length @ 1..) => sink.lock().unwrap().extend_from_slice(&chunk[..length]),
                    Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                    _ => break,
                }
            }
        });
        Self { bytes, position: 0, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    fn next_line(&mut self, text: &str) -> Option<String> {
        let bytes = self.bytes.lock().unwrap();
        let mut end = self.position;
        for line in bytes[end..].split_inclusive(|&byte| byte == b'\n') {
            end += line.len();
            let line = String::from_utf8_lossy(line.strip_suffix(b"\n")?);
            if line.contains(text) {
                self.position = end;
                return Some(line.into_owned());
            }
        }
        None
    }
}
