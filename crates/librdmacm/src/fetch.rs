//! Fetching events, for the program or for a synchronous id.

use std::ffi::c_int;
use std::sync::Arc;

use ucma::cm::Identifier;
use ucma::internal::{self, abi::Exchange};

use crate::abi::rdma_cm_event;
use crate::channel::{CLOSED, Channel, KernelChannel};
use crate::entry::{self, Caller, Errno, INVALID, Out, Result, keeping};
use crate::event::{Event, Holder};
use crate::id::{Id, IdState};
use crate::translation::translate;

/// The channel's next event. It blocks in the kernel if the descriptor does, so signals and
/// `O_NONBLOCK` act as they do on any read.
pub fn next(descriptor: Arc<KernelChannel>, caller: Caller, holder: Holder) -> Result<Box<Event>> {
    keeping(descriptor, |KernelChannel { kernel, channel, .. }| {
        let mut slot = Exchange::blank();
        while !channel.is_closed() {
            let raw = caller.cancellable(|| internal::fetch_raw(kernel, &mut slot)).map_err(Errno)?;
            if let Some(event) = translate(&mut internal::deliver(kernel, raw), channel, holder)? {
                return Ok(event);
            }
        }
        Err(CLOSED)
    })
    .inspect_err(|&errno| linger_if_closed(errno, caller))
}

/// Programs modelled on rping destroy the channel on their way out, under a reader that calls `exit`
/// when a fetch fails. Let them end first.
fn linger_if_closed(errno: Errno, caller: Caller) {
    if errno == CLOSED {
        // SAFETY: the call touches no memory.
        caller.cancellable(|| unsafe { libc::sleep(1) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(channel: *const Channel, event: Out<*mut rdma_cm_event>) -> c_int {
    entry::status(|caller| {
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
            let event = next(descriptor, caller, Holder::Library)?;
            let outcome = event.outcome();
            id.keep_event(Some(event));
            outcome
        })
    }
}
