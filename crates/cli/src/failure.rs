//! Why a command failed, and the exit code that says so.

use std::io;

use ucma::ErrorKind;
use ucma::verbs::WorkError;

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// The exit codes other than 0. Scripts rely on the numbers and the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Other = 1,
    Usage = 2,
    Host = 3,
    Peer = 4,
    Data = 5,
    Interrupted = 130,
    /// What a shell reports of a program that SIGPIPE ended.
    ReaderLeft = 141,
}

impl Exit {
    pub const ALL: [Self; 7] =
        [Self::Other, Self::Usage, Self::Host, Self::Peer, Self::Data, Self::Interrupted, Self::ReaderLeft];

    pub fn name(self) -> &'static str {
        match self {
            Self::Other => "other",
            Self::Usage => "usage",
            Self::Host => "host",
            Self::Peer => "peer",
            Self::Data => "data",
            Self::Interrupted => "interrupted",
            Self::ReaderLeft => "reader_left",
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Other => "A failure that has no code of its own",
            Self::Usage => "The command line is wrong",
            Self::Host => "This host lacks something: a module, a device, a permission, an address, memory",
            Self::Peer => "The peer was not found, refused, did not answer in time, or left",
            Self::Data => "The peer sent wrong data, or speaks another protocol",
            Self::Interrupted => "Ctrl-C or SIGTERM came before the work was done",
            Self::ReaderLeft => "The reader of the output left",
        }
    }
}

pub fn exit_code_help() -> String {
    let lines = Exit::ALL.map(|exit| format!("  {:<4} {}", exit as u8, exit.meaning()));
    format!("Exit codes:\n  0    Success\n{}", lines.join("\n"))
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
    /// What to try next.
    pub hint: Option<String>,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Self {
        Self { exit, message: message.into(), hint: None }
    }

    pub fn interrupted() -> Self {
        Self::new(Exit::Interrupted, "interrupted")
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}

impl From<ucma::Error> for Failure {
    fn from(error: ucma::Error) -> Self {
        use ErrorKind::*;
        let failure = |exit| Self::new(exit, error.to_string());
        match error.kind() {
            NotInstalled | NoDevice | PermissionDenied | ResourceExhausted => {
                failure(Exit::Host).hint("`ucma doctor` checks this host")
            }
            AddrInUse | AddrNotAvailable | DeviceRemoved | Unsupported => failure(Exit::Host),
            Unreachable | ConnectionRefused | Rejected | ConnectionAborted | ConnectionReset
            | Disconnected | TimedOut => failure(Exit::Peer),
            Protocol | TooLarge => failure(Exit::Data),
            _ => failure(Exit::Other),
        }
    }
}

impl From<WorkError> for Failure {
    fn from(error: WorkError) -> Self {
        ucma::Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error
            .downcast::<ucma::Error>()
            .map_or_else(|other| Self::new(Exit::Other, other.to_string()), Self::from)
    }
}
