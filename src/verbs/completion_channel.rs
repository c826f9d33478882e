//! Sleeping until a completion queue has news.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::sys::{self, Handle};
use super::{Device, QueueKey, diagnosis, wait};
use crate::Result;

/// A descriptor on which [armed](super::CompletionQueue::arm) completion queues announce themselves.
///
/// It is nonblocking, and readable while notifications wait. Clones are handles to the same one.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_comp_channel")]
pub struct CompletionChannel(Arc<Channel>);

#[derive(Debug)]
struct Channel {
    raw: Handle<sys::ibv_comp_channel>,
    device: Device,
}

impl CompletionChannel {
    /// A new channel. It takes one file descriptor.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn new(device: &Device) -> Result<Self> {
        const CREATE: &str = "create a completion channel";
        let library = device.library(CREATE)?;
        let explain = |errno| diagnosis::explain_creation(CREATE, errno);
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (library.ibv_create_comp_channel)(device.raw()) }).map_err(explain)?;
        let channel = Self(Arc::new(Channel { raw, device: device.clone() }));
        wait::set_nonblocking(channel.as_fd()).map_err(explain)?;
        Ok(channel)
    }

    /// Takes a notification, if one waits, and gives the [key](super::CompletionQueue::key) of its queue.
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn try_next(&self) -> Result<Option<QueueKey>> {
        const FETCH: &str = "fetch a completion notification";
        let library = self.device().library(FETCH)?;
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and the call fills the two pointers.
        if !wait::fetched(FETCH, unsafe { (library.ibv_get_cq_event)(self.raw(), &mut cq, &mut context) })? {
            return Ok(None);
        }
        // SAFETY: a thread that is destroying the queue waits for this very call.
        unsafe { (library.ibv_ack_cq_events)(cq, 1) };
        Ok(Some(QueueKey::from_context(context)))
    }

    /// Waits for a notification, or fails with [`TimedOut`](crate::ErrorKind::TimedOut). `Duration::MAX`
    /// never does.
    pub fn next_timeout(&self, timeout: Duration) -> Result<QueueKey> {
        wait::fetch_within("wait for a completion notification", self.as_fd(), timeout, || self.try_next())
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The `struct ibv_comp_channel *`, valid while this handle lives. Do not destroy it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.raw.as_ptr()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Some(library) = self.device.library_if_ours() else { return };
        let raw = self.raw.as_ptr();
        // SAFETY: the channel's queues held it, and so are gone. If their device vanished,
        // libibverbs could not destroy them and still counts them; it then leaves the channel as it
        // is, and nobody else will close the descriptor.
        unsafe {
            if (library.ibv_destroy_comp_channel)(raw) != 0 {
                libc::close((*raw).fd);
            }
        }
    }
}
