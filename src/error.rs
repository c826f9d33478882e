//! The crate's one error type.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::{fmt, io};

use crate::Address;

/// A result whose error is [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on. The [`Error`]'s message says more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is malformed or out of range.
    InvalidInput,
    /// The call does not fit the state that its object is in.
    InvalidState,
    /// Private data or a message is larger than what has to carry it.
    TooLarge,
    /// The local address and port are taken.
    AddrInUse,
    /// The address is not one of this host's.
    AddrNotAvailable,
    /// No RDMA device serves the address, or there is none at all.
    NoDevice,
    /// A kernel module, the device node, libibverbs or its provider is missing.
    NotInstalled,
    /// The process may not use the device or the port, or the peer's memory.
    PermissionDenied,
    /// The object was made before a `fork` or a change of credentials.
    ProcessChanged,
    /// There is no route to the peer, or its name does not resolve.
    Unreachable,
    /// Nobody listens at the peer's address.
    ConnectionRefused,
    /// The peer rejected the connection, perhaps with [`Error::private_data`].
    Rejected,
    /// The peer left before the handshake ended.
    ConnectionAborted,
    /// An established connection broke.
    ConnectionReset,
    /// The connection was closed, by either end.
    Disconnected,
    /// The peer broke the protocol.
    Protocol,
    /// A deadline passed.
    TimedOut,
    /// A queue is full; take its completions and try again.
    QueueFull,
    /// File descriptors, memory, locked memory or device resources ran out.
    ResourceExhausted,
    /// The device was removed.
    DeviceRemoved,
    /// The channel or listener was shut down.
    Shutdown,
    /// The kernel, the device or the transport cannot do this.
    Unsupported,
    /// No other kind fits. A later release may give the same failure a kind of its own.
    Other,
    /// The work was called off, by either end.
    Cancelled,
}

impl ErrorKind {
    fn of_errno(errno: i32) -> Self {
        match errno {
            libc::EINVAL | libc::EAFNOSUPPORT => Self::InvalidInput,
            libc::EMSGSIZE => Self::TooLarge,
            libc::EADDRINUSE => Self::AddrInUse,
            libc::EADDRNOTAVAIL => Self::AddrNotAvailable,
            libc::ENODEV => Self::NoDevice,
            libc::EACCES | libc::EPERM => Self::PermissionDenied,
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN => Self::Unreachable,
            libc::ECONNREFUSED => Self::ConnectionRefused,
            libc::ECONNABORTED => Self::ConnectionAborted,
            libc::ECONNRESET => Self::ConnectionReset,
            libc::ETIMEDOUT => Self::TimedOut,
            libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS => Self::ResourceExhausted,
            libc::ENXIO => Self::DeviceRemoved,
            libc::ENOSYS | libc::EOPNOTSUPP | KERNEL_ENOTSUPP => Self::Unsupported,
            _ => Self::Other,
        }
    }
}

/// A kernel-internal errno that some RDMA drivers let escape. The C library has no text for it.
const KERNEL_ENOTSUPP: i32 = 524;

impl From<ErrorKind> for io::ErrorKind {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput | ErrorKind::InvalidState | ErrorKind::TooLarge => Self::InvalidInput,
            ErrorKind::AddrInUse => Self::AddrInUse,
            ErrorKind::AddrNotAvailable => Self::AddrNotAvailable,
            ErrorKind::NoDevice | ErrorKind::NotInstalled => Self::NotFound,
            ErrorKind::PermissionDenied | ErrorKind::ProcessChanged => Self::PermissionDenied,
            ErrorKind::Unreachable => Self::HostUnreachable,
            ErrorKind::ConnectionRefused | ErrorKind::Rejected => Self::ConnectionRefused,
            ErrorKind::ConnectionAborted | ErrorKind::Cancelled => Self::ConnectionAborted,
            ErrorKind::ConnectionReset => Self::ConnectionReset,
            ErrorKind::Disconnected | ErrorKind::Shutdown => Self::BrokenPipe,
            ErrorKind::Protocol => Self::InvalidData,
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::QueueFull => Self::WouldBlock,
            ErrorKind::ResourceExhausted => Self::OutOfMemory,
            ErrorKind::DeviceRemoved => Self::NetworkDown,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::Other => Self::Other,
        }
    }
}

/// A failure: what was tried, on which addresses, and why it did not work.
///
/// It prints as one sentence, such as
/// `cannot connect (peer 192.0.2.1:7471): connection refused: nobody listens there`.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    operation: &'static str,
    cause: Cause,
    errno: Option<i32>,
    local: Option<Address>,
    peer: Option<Address>,
    private_data: Box<[u8]>,
}

#[derive(Clone)]
enum Cause {
    Known(Cow<'static, str>),
    /// Found by examining the host when the error is first printed.
    OfHost {
        address: SocketAddr,
        examine: fn(SocketAddr) -> String,
        found: OnceLock<String>,
    },
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(cause) => f.write_str(cause),
            Self::OfHost { address, examine, found } => f.write_str(found.get_or_init(|| examine(*address))),
        }
    }
}

impl Error {
    /// An error of your own, for a layer or a test double that fails as this crate does.
    ///
    /// It prints as "cannot `operation`: `cause`".
    #[cold]
    pub fn new(kind: ErrorKind, operation: &'static str, cause: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details {
            kind,
            operation,
            cause: Cause::Known(cause.into()),
            errno: None,
            local: None,
            peer: None,
            private_data: Box::default(),
        }))
    }

    /// The general meaning of an errno. Callers who know more refine it with [`Self::because`].
    #[cold]
    pub(crate) fn os(operation: &'static str, errno: i32) -> Self {
        let cause = match errno {
            libc::EMFILE => "the process is out of file descriptors; raise `ulimit -n`".into(),
            libc::ENFILE => "the system is out of file descriptors; raise fs.file-max".into(),
            libc::ENXIO => "the RDMA device was removed".into(),
            libc::ECONNREFUSED => "connection refused: nobody listens there".into(),
            KERNEL_ENOTSUPP => "the driver does not support this".into(),
            _ => Cow::Owned(io::Error::from_raw_os_error(errno).to_string()),
        };
        Self::new(ErrorKind::of_errno(errno), operation, cause).with_errno(errno)
    }

    /// Takes over an I/O error, unwrapping one of ours that travelled inside it.
    #[cold]
    pub(crate) fn io(operation: &'static str, error: io::Error) -> Self {
        match (error.raw_os_error(), error.downcast::<Self>()) {
            (_, Ok(ours)) => ours,
            (Some(errno), Err(_)) => Self::os(operation, errno),
            (None, Err(other)) => Self::new(ErrorKind::Other, operation, other.to_string()),
        }
    }

    /// The error for an object that came through a `fork`.
    #[cold]
    pub(crate) fn inherited(operation: &'static str) -> Self {
        let cause = "this object was made before a fork and belongs to the parent; open a new one";
        Self::new(ErrorKind::ProcessChanged, operation, cause).with_errno(libc::EACCES)
    }

    /// The error for a wait in which no event came.
    #[cold]
    pub(crate) fn none_within(operation: &'static str, timeout: std::time::Duration) -> Self {
        let cause = format!("none came within {timeout:?}");
        Self::new(ErrorKind::TimedOut, operation, cause).with_errno(libc::ETIMEDOUT)
    }

    pub(crate) fn because(mut self, kind: ErrorKind, cause: impl Into<Cow<'static, str>>) -> Self {
        self.0.kind = kind;
        self.0.cause = Cause::Known(cause.into());
        self
    }

    /// For a cause that takes system calls to find. An event loop, or a caller who wants only the kind or
    /// the errno, never pays for them.
    pub(crate) fn because_of_host(
        mut self,
        kind: ErrorKind,
        address: SocketAddr,
        examine: fn(SocketAddr) -> String,
    ) -> Self {
        self.0.kind = kind;
        self.0.cause = Cause::OfHost { address, examine, found: OnceLock::new() };
        self
    }

    /// The same cause, as the failure of another operation.
    #[cfg(feature = "verbs")]
    pub(crate) fn during(mut self, operation: &'static str) -> Self {
        self.0.operation = operation;
        self
    }

    /// What the message says after its colon.
    #[cfg(feature = "verbs")]
    pub(crate) fn cause(&self) -> String {
        self.0.cause.to_string()
    }

    pub(crate) fn with_errno(mut self, errno: i32) -> Self {
        self.0.errno = Some(errno);
        self
    }

    pub(crate) fn with_local(mut self, local: impl Into<Option<Address>>) -> Self {
        self.0.local = local.into();
        self
    }

    pub(crate) fn with_peer(mut self, peer: impl Into<Option<Address>>) -> Self {
        self.0.peer = peer.into();
        self
    }

    pub(crate) fn with_private_data(mut self, data: &[u8]) -> Self {
        self.0.private_data = data.into();
        self
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What was tried, in words meant for people, such as `"resolve the route"`. The wording may change.
    pub fn operation(&self) -> &'static str {
        self.0.operation
    }

    /// The errno behind the failure, as the kernel or libibverbs gave it or would have.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// The local address involved, if one is known.
    pub fn local_addr(&self) -> Option<Address> {
        self.0.local
    }

    /// The peer's address, if one is known.
    pub fn peer_addr(&self) -> Option<Address> {
        self.0.peer
    }

    /// What the peer sent with its rejection. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}", self.0.operation)?;
        match (self.0.local, self.0.peer) {
            (Some(local), Some(peer)) => write!(f, " (local {local}, peer {peer})")?,
            (Some(local), None) => write!(f, " (local {local})")?,
            (None, Some(peer)) => write!(f, " (peer {peer})")?,
            (None, None) => {}
        }
        write!(f, ": {}", self.0.cause)?;
        let data = self.private_data();
        match data.iter().rposition(|&byte| byte != 0) {
            Some(last) => write!(f, ", which said \"{}\"", data[..=last].escape_ascii()),
            None => Ok(()),
        }
    }
}

// `main` prints its error with `Debug`, so that too has to read as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// Keeps the message. [`io::Error::downcast`] gives the [`Error`] back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind().into(), error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_bytes_are_escaped_and_their_padding_is_cut() {
        let error = Error::new(ErrorKind::Rejected, "connect", "rejected by the peer")
            .with_peer("192.0.2.1:7".parse::<Address>().unwrap())
            .with_private_data(b"\x1b[2J\"busy\"\0\0");
        assert_eq!(
            error.to_string(),
            r#"cannot connect (peer 192.0.2.1:7): rejected by the peer, which said "\x1b[2J\"busy\"""#
        );
    }

    #[test]
    fn it_survives_a_trip_through_io_error() {
        let wrapped = io::Error::from(Error::os("connect", libc::ECONNREFUSED));
        assert_eq!(wrapped.kind(), io::ErrorKind::ConnectionRefused);
        let back = Error::io("other", wrapped);
        assert_eq!((back.operation(), back.raw_os_error()), ("connect", Some(libc::ECONNREFUSED)));
    }
}
