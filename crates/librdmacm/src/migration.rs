//! Moving an id to another channel.

use std::ffi::c_int;
use std::sync::Arc;
use std::{mem, ptr};

use ucma::internal;

use crate::channel::{CLOSED, Channel};
use crate::entry::{self, INVALID, Result};
use crate::handshake::Stage;
use crate::id::{Id, Locked};
use crate::{acknowledgements, notice};

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Option<&Id>, channel: Option<&Channel>) -> c_int {
    entry::status(|_| {
        let id = id.ok_or(INVALID)?.share()?;
        match channel {
            Some(channel) if ptr::addr_eq(channel, id.channel.get()) => {}
            Some(channel) => migrate(&id, channel.share()?, false)?,
            None if id.is_synchronous() => return Err(INVALID),
            None => {
                let own = Channel::open()?;
                migrate(&id, Arc::clone(&own), true).inspect_err(|_| own.close())?;
            }
        }
        // A reader of the new channel may already hold one of the events that moved.
        let current = id.channel.get();
        acknowledgements::wait(&id, "rdma_migrate_id", |held| !ptr::addr_eq(held.channel, current));
        Ok(())
    })
}

fn migrate(id: &Arc<Id>, target: Arc<Channel>, is_own: bool) -> Result<()> {
    let mut locked = id.lock()?;
    let Locked { kernel, state } = &mut *locked;
    let kernel = kernel.as_mut().ok_or(CLOSED)?;
    let descriptor = target.enrol(Arc::clone(id))?;
    internal::migrate(kernel, &descriptor.kernel).inspect_err(|_| target.dismiss(id))?;
    state.couriers.retain_mut(|courier| courier.migrate(&descriptor.kernel).is_ok());

    let was_synchronous = id.is_synchronous();
    let may_strand_a_reader =
        !is_own && (state.handshake.stage != Stage::Requested || !state.couriers.is_empty());
    id.show_channel(&target, is_own);
    let source = mem::replace(&mut state.channel, target);
    source.dismiss(id);
    drop(locked);

    if was_synchronous {
        id.keep_event(None);
        source.close();
    }
    if may_strand_a_reader {
        notice::wake_readers(&descriptor.kernel);
    }
    Ok(())
}
