//! Multicast groups, and attaching an id's queue pair to them.

use std::ffi::{c_int, c_void};

use libc::sockaddr;
use ucma::Address;
use ucma::cm::Membership;

use crate::abi::rdma_cm_join_mc_attr_ex;
use crate::entry::{self, Caller, Errno, INVALID, Result};
use crate::id::{Id, IdState, Join};
use crate::queue_pair::Qp;
use crate::route::read_address;

impl Join {
    fn detach(&mut self, id: &Id) {
        if let Some((destination, qp)) = self.attached.take().zip(Qp::of(id)) {
            qp.detach(&destination);
        }
    }
}

/// A queue pair cannot be destroyed while it is attached.
pub fn detach_all(id: &Id, state: &mut IdState) {
    state.joins.iter_mut().for_each(|join| join.detach(id));
}

fn join(
    id: Option<&Id>,
    caller: Caller,
    group: Address,
    membership: Membership,
    context: *mut c_void,
) -> Result<()> {
    id.ok_or(INVALID)?.run(caller, |kernel, state| {
        kernel.join_multicast(group, membership)?;
        let number = state.next_join;
        state.next_join = number.wrapping_add(1);
        state.joins.push(Join { number, group, membership, context, is_reported: false, attached: None });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(
    id: Option<&Id>,
    group: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the address is null or whole.
    entry::status(|caller| join(id, caller, unsafe { read_address(group) }?, Membership::Full, context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: Option<&Id>,
    attr: Option<&rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    const HAS_ADDRESS_AND_FLAGS: u32 = 0b11;
    entry::status(|caller| {
        let attr = attr.ok_or(INVALID)?;
        let membership = match (attr.comp_mask, attr.join_flags) {
            (HAS_ADDRESS_AND_FLAGS, 0) => Membership::Full,
            (HAS_ADDRESS_AND_FLAGS, 1) => Membership::SendOnly,
            (..=HAS_ADDRESS_AND_FLAGS, _) => return Err(INVALID),
            _ => return Err(Errno(libc::ENOTSUP)),
        };
        // SAFETY: the address is null or whole.
        join(id, caller, unsafe { read_address(attr.addr) }?, membership, context)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: Option<&Id>, group: *const sockaddr) -> c_int {
    entry::status(|_| {
        // SAFETY: the address is null or whole.
        let (id, group) = (id.ok_or(INVALID)?, unsafe { read_address(group) }?);
        let left = id.with(|kernel, state| {
            let at = state.joins.iter().position(|join| join.group == group);
            let mut join = at.map(|at| state.joins.remove(at));
            join.iter_mut().for_each(|join| join.detach(id));
            kernel.leave_multicast(group)?;
            Ok(join.map(|join| join.number))
        })?;
        // The program may free the join's context next.
        id.wait_for_acknowledgements("rdma_leave_multicast", |held| left.is_some() && held.join == left);
        Ok(())
    })
}
