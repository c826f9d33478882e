//! sideway's errors: a struct and a kind for each operation.
//!
//! Programs match on the `io::Error` inside, so it is the bare errno that librdmacm would have set. The
//! sentence that explains it travels beside that, in a private field, and is what the struct prints.

use std::error::Error;
use std::net::SocketAddr;
use std::{fmt, io};

fn os_error(error: &ucma::Error) -> io::Error {
    error.raw_os_error().map_or_else(|| error.clone().into(), io::Error::from_raw_os_error)
}

macro_rules! kind {
    ($error:ident, $kind:ident $(, $(#[$doc:meta])* $variant:ident = $text:literal)?) => {
        #[doc = concat!("The cause of a [`", stringify!($error), "`].")]
        #[derive(Debug)]
        #[non_exhaustive]
        pub enum $kind {
            /// The operating system's error.
            Rdmacm(io::Error),
            $($(#[$doc])* $variant,)?
        }

        impl From<io::Error> for $kind {
            fn from(error: io::Error) -> Self {
                Self::Rdmacm(error)
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    Self::Rdmacm(error) => error.fmt(f),
                    $(Self::$variant => f.write_str($text),)?
                }
            }
        }

        impl Error for $kind {}
    };
}

macro_rules! errors {
    ($($error:ident($kind:ident) $operation:literal;)*) => {$(
        #[doc = concat!("A failure to ", $operation, ".")]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $error(
            /// The cause.
            pub $kind,
            Option<ucma::Error>,
        );

        impl From<$kind> for $error {
            fn from(kind: $kind) -> Self {
                Self(kind, None)
            }
        }

        impl fmt::Display for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match &self.1 {
                    Some(explanation) => explanation.fmt(f),
                    None => write!(f, "cannot {}: {}", $operation, self.0),
                }
            }
        }

        impl Error for $error {
            fn source(&self) -> Option<&(dyn Error + 'static)> {
                Some(&self.0)
            }
        }
    )*};
}

/// The errors that wrap one of `ucma`. Not a `From`, which would be public.
macro_rules! explained_errors {
    ($($error:ident($kind:ident) $operation:literal;)*) => {$(
        kind!($error, $kind);
        errors!($error($kind) $operation;);

        impl $error {
            pub(super) fn new(error: ucma::Error) -> Self {
                Self(os_error(&error).into(), Some(error))
            }
        }
    )*};
}

explained_errors! {
    CreateEventChannelError(CreateEventChannelErrorKind) "open an event channel";
    CreateIdentifierError(CreateIdentifierErrorKind) "create an id";
    ResolveRouteError(ResolveRouteErrorKind) "resolve the route";
    ListenError(ListenErrorKind) "listen";
    MigrateError(MigrateErrorKind) "move the id to another channel";
    ConnectError(ConnectErrorKind) "connect";
    AcceptError(AcceptErrorKind) "accept";
    RejectError(RejectErrorKind) "reject";
    EstablishError(EstablishErrorKind) "establish the connection";
    DisconnectError(DisconnectErrorKind) "disconnect";
    GetQueuePairAttributeError(GetQueuePairAttributeErrorKind) "get the queue pair's attributes";
}

errors! {
    GetEventError(GetEventErrorKind) "fetch an event";
    AcknowledgeEventError(AcknowledgeEventErrorKind) "acknowledge an event";
    GetDevicesError(GetDevicesErrorKind) "list the devices";
}

kind!(
    GetEventError,
    GetEventErrorKind,
    /// The channel is nonblocking, and its queue is empty.
    NoEvent = "none is queued"
);
kind!(AcknowledgeEventError, AcknowledgeEventErrorKind);
kind!(GetDevicesError, GetDevicesErrorKind);

macro_rules! address_errors {
    ($($error:ident($kind:ident) $operation:literal { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        kind!($error, $kind);

        #[doc = concat!("A failure to ", $operation, ".")]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $error {
            $($(#[$doc])* pub $field: $type,)*
            /// The cause.
            pub source: $kind,
            explanation: ucma::Error,
        }

        impl $error {
            pub(super) fn new($($field: $type,)* explanation: ucma::Error) -> Self {
                Self { $($field,)* source: os_error(&explanation).into(), explanation }
            }
        }

        impl fmt::Display for $error {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.explanation.fmt(f)
            }
        }

        impl Error for $error {
            fn source(&self) -> Option<&(dyn Error + 'static)> {
                Some(&self.source)
            }
        }
    )*};
}

address_errors! {
    BindAddressError(BindAddressErrorKind) "bind" {
        /// The address that was asked for.
        addr: SocketAddr,
    }
    ResolveAddressError(ResolveAddressErrorKind) "resolve an address" {
        /// The local address that was asked for, if any.
        src_addr: Option<SocketAddr>,
        /// The peer's address.
        dst_addr: SocketAddr,
    }
}
