//! Moving an id to another channel.

use std::ffi::c_int;
use std::sync::Arc;
use std::{mem, ptr};

use ucma::internal;

use crate::channel::{CLOSED, Channel};
use crate::entry::{self, INVALID, Result};
use crate::id::{HandshakeStage, Id, Locked};
use crate::trigger;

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
        id.wait_for_acknowledgements("rdma_migrate_id", |held| !ptr::addr_eq(held.channel, current));
        Ok(())
    })
}

fn migrate(id: &Arc<Id>, target: Arc<Channel>, is_own: bool) -> Result<()> {
    let mut locked = id.lock()?;
    let Locked { kernel, state } = &mut *locked;
    let kernel = kernel.as_mut().ok_or(CLOSED)?;
    let (number, descriptor) = target.register(Arc::clone(id) as _)?;
    internal::migrate(kernel, &descriptor.kernel).inspect_err(|_| target.unregister(number))?;
    state.triggers.retain_mut(|trigger| trigger.migrate(&descriptor.kernel).is_ok());

    let was_synchronous = id.is_synchronous();
    let may_strand_a_reader =
        !is_own && (state.handshake.stage != HandshakeStage::Requested || !state.triggers.is_empty());
    id.show_channel(&target, is_own);
    let source = mem::replace(&mut state.channel, target);
    if let Some(earlier) = state.registration.replace(number) {
        source.unregister(earlier);
    }
    drop(locked);

    if was_synchronous {
        id.keep_event(None);
        source.close();
    }
    if may_strand_a_reader {
        trigger::wake_readers(&descriptor.kernel);
    }
    Ok(())
}
