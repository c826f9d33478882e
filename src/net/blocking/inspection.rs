//! For `ucma selftest`, which tries on their own the steps that a connection takes unseen.

use super::connection::Connection;
use crate::Result;

/// How many of its probes have succeeded.
pub fn completed_probes(connection: &Connection) -> Result<u64> {
    connection.0.completed_probes()
}

/// Stops its queue pair as its end does, and tells the peer nothing.
pub fn fence(connection: &Connection) -> Result<()> {
    connection.0.fence_alone()
}

/// Takes the peer's rights away as a drop under tokio does. Tells whether the device is held to be able to.
pub fn revoke_access(connection: &Connection) -> Result<bool> {
    connection.0.revoke_alone()
}
