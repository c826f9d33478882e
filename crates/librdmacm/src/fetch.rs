//! Fetching events, for the program or for a synchronous id.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ucma::cm::Identifier;
use ucma::internal;

use crate::abi::rdma_cm_event;
use crate::channel::{CLOSED, Channel, KernelChannel};
use crate::entry::{self, Caller, Errno, INVALID, Out, Result, Waiter, keeping};
use crate::event::{Event, Holder};
use crate::id::{Id, IdState};
use crate::translation::translate;

/// The channel's next event. It blocks in the kernel if the descriptor does, so signals and
/// `O_NONBLOCK` act as they do on any read.
pub fn next(descriptor: Arc<KernelChannel>, caller: &mut Waiter, holder: Holder) -> Result<Box<Event>> {
    keeping(descriptor, |KernelChannel { kernel, channel, .. }| {
        loop {
            // It owns nothing during the wait, and a cancelled thread must have nothing to drop.
            let mut source = const { ManuallyDrop::new(internal::BLANK_EVENT) };
            caller.cancellable(|| {
                if channel.is_closed() {
                    return Err(CLOSED);
                }
                internal::fetch_into(kernel, &mut source).map_err(Errno)
            })?;
            if !internal::deliver_in_place(kernel, &mut source) {
                continue;
            }
            let translated = translate(&mut source, channel, holder);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut source) };
            if let Some(event) = translated? {
                return Ok(event);
            }
        }
    })
    .inspect_err(|&errno| linger_if_closed(errno, caller))
}

/// Programs modelled on rping destroy the channel on their way out, under a reader that calls `exit`
/// when a fetch fails. Let them end first.
fn linger_if_closed(errno: Errno, caller: &mut Waiter) {
    if errno == CLOSED {
        // SAFETY: the call touches no memory.
        caller.cancellable(|| unsafe { libc::sleep(1) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(channel: *const Channel, event: Out<*mut rdma_cm_event>) -> c_int {
    entry::status_from_wait(|caller| {
        // SAFETY: the channel is null or live. Another thread may destroy it during this call.
        let (channel, event) = unsafe { channel.as_ref() }.zip(event).ok_or(INVALID)?;
        let descriptor = channel.descriptor().inspect_err(|&errno| linger_if_closed(errno, caller))?;
        event.write(next(descriptor, caller, Holder::Program)?.into_raw());
        Ok(())
    })
}

impl Id {
    /// Runs a command that ends in an event. A synchronous id waits for that, and keeps it in `event`.
    pub fn run(
        &self,
        caller: Caller,
        command: impl FnOnce(&Identifier, &mut IdState) -> Result<()>,
    ) -> Result<()> {
        self.run_maybe(caller, |kernel, state| command(kernel, state).map(|()| true))
    }

    /// [`run`](Self::run), for a command that tells whether an event will come.
    pub fn run_maybe(
        &self,
        caller: Caller,
        command: impl FnOnce(&Identifier, &mut IdState) -> Result<bool>,
    ) -> Result<()> {
        // Once it is unlocked, another thread may fetch the event and destroy the id.
        let waiter = self.with(|kernel, state| {
            let must_wait = command(kernel, state)? && self.is_synchronous();
            must_wait.then(|| Ok((self.share()?, state.channel.descriptor()?))).transpose()
        })?;
        let Some((id, descriptor)) = waiter else { return Ok(()) };
        keeping(id, |id| {
            id.keep_event(None);
            let event = next(descriptor, &mut caller.into(), Holder::Library)?;
            let outcome = event.outcome();
            id.keep_event(Some(event));
            outcome
        })
    }
}
