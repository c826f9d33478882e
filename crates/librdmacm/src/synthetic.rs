//! Events that the library raises for an id: user events before Linux 6.18, and the ends of name lookups.

use std::ffi::c_int;
use std::sync::{Arc, Weak};

use ucma::ErrorKind;
use ucma::cm::Key;

use crate::abi::kind;
use crate::entry::{self, INVALID, Result};
use crate::event::Event;
use crate::id::{Id, IdState};
use crate::trigger;

/// An event for an id, which travels as the context of a [trigger].
pub struct SyntheticEvent {
    pub id: Weak<Id>,
    kind: u32,
    status: c_int,
    argument: u64,
}

impl SyntheticEvent {
    /// Puts itself in place of its trigger's event. Only the first such event counts.
    pub fn deliver(&self, trigger: Key, state: &mut IdState, event: &mut Event) -> bool {
        (event.public.event, event.public.status, event.public.param.arg) =
            (self.kind, self.status, self.argument);
        let at = state.triggers.iter().position(|known| known.key() == trigger);
        at.map(|at| state.triggers.remove(at)).is_some()
    }
}

/// Queues an event for `id` behind those that are queued.
pub fn post(id: &Id, state: &mut IdState, kind: u32, status: c_int, argument: u64) -> Result<()> {
    let synthetic = Arc::new(SyntheticEvent { id: Arc::downgrade(&id.share()?), kind, status, argument });
    let descriptor = state.channel.descriptor()?;
    state.triggers.push(trigger::raise(&descriptor.kernel, Some(synthetic))?);
    trigger::wait_until_raised();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_write_cm_event(id: Option<&Id>, event: u32, status: c_int, argument: u64) -> c_int {
    entry::status(|_| {
        let id = id.filter(|_| event == kind::USER).ok_or(INVALID)?;
        id.with(|kernel, state| match kernel.write_event(status, argument) {
            Err(error) if error.kind() == ErrorKind::Unsupported => post(id, state, event, status, argument),
            outcome => Ok(outcome?),
        })
    })
}
