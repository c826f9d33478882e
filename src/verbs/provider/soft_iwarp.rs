//! A way around a fault in Soft-iWARP's provider, which would limit a process to a few dozen queues.
//!
//! The kernel gives each queue the lowest free range of offsets to map it by. The provider takes offset
//! 0x90000 for a failure, and frees the range, so every later queue gets it too. A queue that lies across
//! that offset keeps any from starting there.

use std::ptr;

use super::sys::{self, Handle, Library};

/// Completions of 32 bytes, and a page more: pages 0 to 128, and then 129 to 145. The offset is page 144.
const FILLER: i32 = 16_384;
const COVER: i32 = 2048;

/// The covering queue, to be destroyed before the context is closed.
///
/// # Safety
/// The context must be open, and have no queues yet.
pub unsafe fn cover_bad_offset(
    library: &Library,
    context: *mut sys::ibv_context,
) -> Option<Handle<sys::ibv_cq>> {
    let create = |size| {
        // SAFETY: the context is open, and a queue needs neither a channel nor a context of its own.
        Handle::new(unsafe { (library.ibv_create_cq)(context, size, ptr::null_mut(), ptr::null_mut(), 0) })
    };
    let filler = create(FILLER).ok()?;
    let cover = create(COVER).ok();
    // SAFETY: nothing else has seen it.
    unsafe { (library.ibv_destroy_cq)(filler.as_ptr()) };
    cover
}
