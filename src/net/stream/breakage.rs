//! Failures of the connection, in a stream's terms.

use crate::net::proto::rsocket::violation;
use crate::{Error, ErrorKind};

#[cold]
pub fn went_down() -> Error {
    let cause = "the connection went down before the stream ended, as when the peer's process dies";
    Error::new(ErrorKind::ConnectionReset, "use the stream", cause).with_errno(libc::ECONNRESET)
}

/// Any end of the connection that the stream did not announce is a reset, as with TCP.
#[cold]
pub fn as_breakage(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Disconnected => {
            went_down().during(error.operation()).with_local(error.local_addr()).with_peer(error.peer_addr())
        }
        ErrorKind::ConnectionReset => error.with_errno(libc::ECONNRESET),
        _ => error,
    }
}

/// The caller chose neither the sizes nor the keys of a stream's work, so these failures are the peer's.
#[cold]
pub fn blame_peer(failure: Error) -> Error {
    match failure.kind() {
        ErrorKind::TooLarge => violation(format_args!("sent a long payload in place of a message")),
        ErrorKind::PermissionDenied => failure
            .because(ErrorKind::ConnectionReset, "the peer refused a write to memory that it had offered"),
        _ => failure,
    }
}
