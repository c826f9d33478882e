//! Events as C sees them, and acknowledging them.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use ucma::internal::abi::PRIVATE_DATA_SIZE;

use crate::abi::{kind, rdma_cm_event};
use crate::acknowledgements::Serial;
use crate::entry::{self, Errno, INVALID, Result};
use crate::ibv::Zeroed;
use crate::id::Id;

/// What a `struct rdma_cm_event *` points to. Dropping it acknowledges it.
#[repr(C)]
pub struct Event {
    pub public: rdma_cm_event,
    private_data: MaybeUninit<[u8; PRIVATE_DATA_SIZE]>,
    /// For a connect request, the listener. Programs destroy the new id before they acknowledge.
    pub owner: Arc<Id>,
    pub child: Option<Arc<Id>>,
    pub serial: Option<Serial>,
    /// The number of the multicast join that it is about.
    pub join: Option<u32>,
}

thread_local! {
    static SPARE: Cell<Option<Box<MaybeUninit<Event>>>> = const { Cell::new(None) };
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
        let memory = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(Box::new_uninit);
        Box::write(
            memory,
            Self {
                public,
                private_data: MaybeUninit::uninit(),
                owner,
                child: None,
                serial: None,
                join: None,
            },
        )
    }

    /// Drops the event, and keeps its memory for the thread's next.
    fn recycle(self: Box<Self>) {
        let event = Box::into_raw(self);
        // SAFETY: the pointer is a box's, and what it leads to is dropped only here.
        let memory = unsafe {
            event.drop_in_place();
            Box::from_raw(event.cast())
        };
        let _ = SPARE.try_with(|spare| spare.set(Some(memory)));
    }

    /// Keeps a copy of the peer's bytes, and returns where it is. Zeros follow it, as programs expect.
    pub fn keep_private_data(&mut self, data: &[u8]) -> *const c_void {
        if data.is_empty() {
            return ptr::null();
        }
        let kept = self.private_data.write([0; PRIVATE_DATA_SIZE]);
        kept[..data.len()].copy_from_slice(data);
        kept.as_ptr().cast()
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
        if let Some(serial) = self.serial
            && !self.owner.is_inherited()
        {
            self.owner.unacknowledged.remove(serial);
        }
    }
}

impl Id {
    /// Replaces the event that a synchronous call left in `event`.
    pub fn keep_event(&self, mut event: Option<Box<Event>>) {
        let Ok(locked) = self.lock() else { return };
        let kept = event.take_if(|_| !locked.state.is_destroyed);
        let previous = self.event.replace(kept.map_or(ptr::null_mut(), Event::into_raw));
        drop(locked);
        // SAFETY: the field owned this event.
        drop(unsafe { Event::from_raw(previous) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // This may free an id, but only a destroyed one, which has nothing left to close.
    entry::status_from_wait(|_| {
        // SAFETY: the program hands back an event that it was given.
        let event = unsafe { Event::from_raw(event) }.ok_or(INVALID)?;
        if event.serial.is_none() {
            // The program acknowledges what a synchronous call left. Do not do it again.
            let keeper = event.child.as_ref().unwrap_or(&event.owner);
            if ptr::eq(keeper.event.get(), &event.public) {
                keeper.event.take();
            }
        }
        event.recycle();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(kind: u32) -> *const c_char {
    kind::name(kind).as_ptr()
}
