//! The devices that ids are bound to.
//!
//! Programs keep objects on `id->verbs` long after the id is gone, so a device stays open once it is.
//! Only a removed one is let go, with its last id, because its removal may be waiting for that.

mod context;
mod list;
mod registry;

pub use context::Device;
pub use registry::{Lease, lease, lease_all, require_any};
