//! An id's queue pair, as the connection manager drives it.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;
use std::ptr::NonNull;

use ucma::cm::{Destination, Ece, Identifier, QpAttributes, QpState, QueuePair};
use ucma::internal;

use crate::entry::{self, Errno, INVALID, Out, Result};
use crate::ibv::{self, ibv_gid, ibv_qp, ibv_qp_attr};
use crate::id::Id;

/// A live queue pair. One is only used under the lock of its id, which `rdma_destroy_qp` takes.
#[derive(Clone, Copy)]
pub struct Qp(NonNull<ibv_qp>);

impl Qp {
    /// Read from the struct each time, because some programs put a queue pair there themselves.
    pub fn of(id: &Id) -> Option<Self> {
        NonNull::new(id.qp.get()).map(Self)
    }

    /// Hands back all posted work.
    pub fn flush(mut self) -> Result<()> {
        let flushed = self.modify(&QpAttributes::state_only(QpState::Error));
        flushed.map_err(|error| error.raw_os_error().map_or(INVALID, Errno))
    }

    /// Repeats the move to INIT if the program has reset the queue pair since.
    pub fn revive(self, kernel: &Identifier) -> Result<()> {
        // SAFETY: the queue pair is live.
        let is_reset = unsafe { (*self.0.as_ptr()).state } == ibv::IBV_QPS_RESET;
        if is_reset { Ok(kernel.prepare(self)?) } else { Ok(()) }
    }

    pub fn attach(self, group: &Destination) -> Result<()> {
        let gid = ibv_gid { raw: group.address.grh.dgid };
        // SAFETY: the queue pair is live.
        ibv::check(unsafe { ibv::ibv_attach_mcast(self.0.as_ptr(), &gid, group.address.dlid) }).map_err(Errno)
    }

    pub fn detach(self, group: &Destination) {
        let gid = ibv_gid { raw: group.address.grh.dgid };
        // SAFETY: the queue pair is live.
        unsafe { ibv::ibv_detach_mcast(self.0.as_ptr(), &gid, group.address.dlid) };
    }
}

impl QueuePair for Qp {
    fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.0.as_ptr()).qp_num }
    }

    fn modify(&mut self, attributes: &QpAttributes) -> io::Result<()> {
        let mut raw = internal::qp_attributes_to_raw(attributes);
        // SAFETY: the queue pair is live.
        let code = unsafe { ibv::ibv_modify_qp(self.0.as_ptr(), &mut raw, attributes.mask.cast_signed()) };
        ibv::check(code).map_err(io::Error::from_raw_os_error)
    }

    fn has_shared_receive_queue(&self) -> bool {
        // SAFETY: the queue pair is live.
        unsafe { !(*self.0.as_ptr()).srq.is_null() }
    }

    fn ece(&self) -> Option<Ece> {
        // SAFETY: the queue pair is live.
        internal::query_ece(|raw| unsafe { ibv::ibv_query_ece(self.0.as_ptr(), raw) })
    }

    fn set_ece(&mut self, peer: Ece) -> io::Result<()> {
        let mut ece = internal::ece_to_raw(peer);
        // SAFETY: the queue pair is live.
        ibv::check(unsafe { ibv::ibv_set_ece(self.0.as_ptr(), &mut ece) })
            .map_err(io::Error::from_raw_os_error)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(id: Option<&Id>, attr: *mut ibv_qp_attr, mask: Out<c_int>) -> c_int {
    entry::status(|_| {
        let (id, mask) = id.zip(mask).filter(|_| !attr.is_null()).ok_or(INVALID)?;
        // SAFETY: the program has set this field, if no other.
        let qp_state = unsafe { (*attr).qp_state };
        let wanted = QpState::from_raw(qp_state).ok_or(INVALID)?;
        let attributes = id.with(|kernel, _| Ok(kernel.qp_attributes(wanted)?))?;
        let raw = ibv_qp_attr { qp_state, ..internal::qp_attributes_to_raw(&attributes) };
        // SAFETY: the struct has always reached this far. What follows is the program's to set.
        unsafe { attr.cast::<u8>().copy_from((&raw const raw).cast(), offset_of!(ibv_qp_attr, rate_limit)) };
        mask.write(attributes.mask.cast_signed());
        Ok(())
    })
}
