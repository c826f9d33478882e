//! The one seam to libibverbs: its bindings, its loader, and what each driver behind it can do.

mod capabilities;
pub(super) mod soft_iwarp;
#[allow(missing_docs, missing_debug_implementations, reason = "exported for the C library only")]
pub(crate) mod sys;

pub(crate) use capabilities::{Capabilities, NOWHERE};
