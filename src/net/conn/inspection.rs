//! What `ucma selftest` needs of a connection and no program does: steps that are otherwise only part of its end.

use super::shared::Conn;
use super::traffic::Traffic;
use crate::Result;

const INSPECT: &str = "inspect the connection";

impl<T: Traffic> Conn<T> {
    pub fn completed_probes(&self) -> Result<u64> {
        Ok(self.enter(INSPECT)?.prober.completed)
    }

    pub fn fence_alone(&self) -> Result<()> {
        self.enter(INSPECT)?.endpoint.iter().for_each(|endpoint| endpoint.queues.qp().fence());
        Ok(())
    }

    pub fn revoke_alone(&self) -> Result<bool> {
        Ok(self.enter(INSPECT)?.revoke_access())
    }
}
