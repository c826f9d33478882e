//! Attaching a datagram queue pair to multicast groups.

use super::queue_pair::DETACH;
use super::{QueuePair, diagnosis, lock, sys};
use crate::cm::Destination;
use crate::{Error, ErrorKind, Result};

impl QueuePair {
    /// Delivers the datagrams of a group that was joined to this queue pair too, until it is detached,
    /// reset or dropped.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, group: &Destination) -> Result<()> {
        const ATTACH: &str = "attach to the multicast group";
        let library = self.device().library(ATTACH)?;
        if !self.is_datagram() {
            return Err(Error::new(ErrorKind::InvalidInput, ATTACH, "only a datagram queue pair can"));
        }
        let group @ (gid, lid) = (group.address.grh.dgid, group.address.dlid);
        let mut groups = lock(&self.groups);
        if !groups.contains(&group) {
            // SAFETY: the queue pair is alive, and the GID outlives the call.
            sys::check(unsafe { (library.ibv_attach_mcast)(self.raw(), &sys::ibv_gid { raw: gid }, lid) })
                .map_err(|errno| diagnosis::explain(ATTACH, errno))?;
            groups.push(group);
        }
        Ok(())
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, group: &Destination) -> Result<()> {
        self.device().library(DETACH)?;
        let group = (group.address.grh.dgid, group.address.dlid);
        let mut groups = lock(&self.groups);
        let Some(index) = groups.iter().position(|attached| *attached == group) else {
            return Err(Error::new(ErrorKind::InvalidState, DETACH, "the queue pair is not attached to it"));
        };
        self.detach(group)?;
        groups.swap_remove(index);
        Ok(())
    }
}
