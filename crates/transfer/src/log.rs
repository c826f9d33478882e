//! `tracing`, if that feature is on.

/// Takes a level's macro, such as `warn`, and then what `format!` takes.
macro_rules! log {
    ($level:ident, $($message:tt)*) => {{
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "ucma_transfer", $($message)*);
        #[cfg(not(feature = "tracing"))]
        let _ = || format!($($message)*);
    }};
}
