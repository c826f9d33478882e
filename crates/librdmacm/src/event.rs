//! Events as C sees them: fetching and acknowledging.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::Arc;

use ucma::internal;
use ucma::internal::abi::{Exchange, PRIVATE_DATA_SIZE};

use crate::abi::{kind, rdma_cm_event};
use crate::acknowledgements::{self, Ticket};
use crate::channel::{CLOSED, Channel, Descriptor};
use crate::entry::{self, Caller, Errno, INVALID, Out, Result, keeping};
use crate::ibv::Zeroed;
use crate::id::Id;
use crate::translation::translate;

/// What a `struct rdma_cm_event *` points to. Dropping it acknowledges it, which locks its owner.
#[repr(C)]
pub struct Event {
    pub public: rdma_cm_event,
    pub private_data: [u8; PRIVATE_DATA_SIZE],
    /// For a connect request, the listener. Programs destroy the new id before they acknowledge.
    pub owner: Arc<Id>,
    pub child: Option<Arc<Id>>,
    pub ticket: Option<Ticket>,
}

/// Who is to acknowledge an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    Program,
    /// It goes in a synchronous id's `event`, and nothing waits for it.
    Library,
}

impl Event {
    pub fn new(owner: Arc<Id>, event: u32, status: c_int) -> Box<Self> {
        let public = rdma_cm_event { id: Arc::as_ptr(&owner).cast(), event, status, ..Zeroed::zeroed() };
        Box::write(
            Box::new_uninit(),
            Self { public, private_data: [0; PRIVATE_DATA_SIZE], owner, child: None, ticket: None },
        )
    }

    pub fn into_raw(self: Box<Self>) -> *mut rdma_cm_event {
        Box::into_raw(self).cast()
    }

    /// # Safety
    /// `event` is null, or came from [`into_raw`](Self::into_raw) and is not used again.
    pub unsafe fn from_raw(event: *mut rdma_cm_event) -> Option<Box<Self>> {
        // SAFETY: the caller's promise.
        (!event.is_null()).then(|| unsafe { Box::from_raw(event.cast()) })
    }

    /// What the synchronous call that ends in this event returns.
    pub fn outcome(&self) -> Result<()> {
        match (self.public.event, self.public.status) {
            (kind::DEVICE_REMOVAL, _) => Err(Errno(libc::ENODEV)),
            (_, 0) => Ok(()),
            (kind::REJECTED, _) => Err(Errno(libc::ECONNREFUSED)),
            (_, status) => Err(Errno(status.saturating_abs())),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            acknowledgements::redeem(&self.owner, ticket);
        }
    }
}

/// The channel's next event. It blocks in the kernel if the descriptor does, so signals and
/// `O_NONBLOCK` act as they do on any read.
pub fn next(descriptor: Arc<Descriptor>, caller: Caller, holder: Holder) -> Result<Box<Event>> {
    keeping(descriptor, |Descriptor { kernel, channel, .. }| {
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

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    entry::status(|_| {
        // SAFETY: the program hands back an event that it was given.
        let event = unsafe { Event::from_raw(event) }.ok_or(INVALID)?;
        if event.ticket.is_none() {
            // The program acknowledges what a synchronous call left. Do not do it again.
            let keeper = event.child.as_ref().unwrap_or(&event.owner);
            if ptr::eq(keeper.event.get(), &event.public) {
                keeper.event.take();
            }
        }
        Ok(())
    })
}

pub fn name_of(kind: u32) -> &'static CStr {
    const NAMES: [&CStr; 19] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        c"RDMA_CM_EVENT_ADDRINFO_ERROR",
        c"RDMA_CM_EVENT_USER",
    ];
    NAMES.get(kind as usize).copied().unwrap_or(c"UNKNOWN EVENT")
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(kind: u32) -> *const c_char {
    name_of(kind).as_ptr()
}
