//! Completion queues.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::sys::{self, Handle, Zeroed};
use super::{Completion, CompletionChannel, Device, QueueKey, diagnosis};
use crate::cm::Transport;
use crate::{Error, ErrorKind, Result};

const POLL: &str = "poll the completion queue";

/// Completions taken from the provider in one call.
const BATCH: usize = 16;

/// Where finished work is reported. Clones are handles to the same one.
///
/// Make it as large as the depths of all queues that report to it, added up: if it overflows, it
/// breaks, and so do their queue pairs.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_cq")]
pub struct CompletionQueue(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    raw: Handle<sys::ibv_cq>,
    key: QueueKey,
    channel: Option<CompletionChannel>,
    device: Device,
}

impl CompletionQueue {
    /// A queue for at least `capacity` completions, which can only be polled.
    #[doc(alias = "ibv_create_cq")]
    pub fn new(device: &Device, capacity: u32) -> Result<Self> {
        Self::create(device, None, capacity)
    }

    /// A queue for at least `capacity` completions, which notifies `channel` when [armed](Self::arm).
    pub fn with_channel(channel: &CompletionChannel, capacity: u32) -> Result<Self> {
        Self::create(channel.device(), Some(channel), capacity)
    }

    fn create(device: &Device, channel: Option<&CompletionChannel>, capacity: u32) -> Result<Self> {
        const CREATE: &str = "create a completion queue";
        let library = device.library(CREATE)?;
        device.check_size(CREATE, "capacity", capacity, 1..=device.limits().completions)?;
        let key = QueueKey::fresh();
        let raw_channel = channel.map_or(ptr::null_mut(), CompletionChannel::raw);
        // SAFETY: the context and the channel are alive, and belong together.
        let raw = Handle::new(unsafe {
            let vector = key.as_u64() % (*device.raw()).num_comp_vectors.max(1) as u64;
            (library.ibv_create_cq)(
                device.raw(),
                capacity as c_int,
                key.to_context(),
                raw_channel,
                vector as c_int,
            )
        })
        .map_err(|errno| diagnosis::explain_pinning(CREATE, errno))?;
        Ok(Self(Arc::new(Queue { raw, key, channel: channel.cloned(), device: device.clone() })))
    }

    /// Takes the oldest completion, if there is one.
    #[doc(alias = "ibv_poll_cq", alias = "rdma_get_send_comp", alias = "rdma_get_recv_comp")]
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut room = [sys::ibv_wc::zeroed()];
        while let [entry] = self.fetch(&mut room)? {
            if let Some(completion) = self.device().ledger().settle(entry) {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Appends up to `limit` completions and gives their number. Fewer means that it ran empty.
    pub fn poll_into(&self, completions: &mut impl Extend<Completion>, limit: usize) -> Result<usize> {
        // Zeroed, because providers leave the fields that do not apply as they were.
        let mut room = [sys::ibv_wc::zeroed(); BATCH];
        let mut count = 0;
        while count < limit {
            let wanted = BATCH.min(limit - count);
            let entries = self.fetch(&mut room[..wanted])?;
            // One by one, because a collection need not exhaust an iterator, and each must be settled.
            for completion in entries.iter().filter_map(|entry| self.device().ledger().settle(entry)) {
                completions.extend([completion]);
                count += 1;
            }
            if entries.len() < wanted {
                break;
            }
        }
        Ok(count)
    }

    #[inline]
    fn fetch<'a>(&self, room: &'a mut [sys::ibv_wc]) -> Result<&'a [sys::ibv_wc]> {
        let poll = self.device().ops(POLL)?.poll_cq;
        // SAFETY: the queue is alive, the function is its provider's, and `room` has that length.
        let count =
            poll.map_or(-1, |poll| unsafe { poll(self.raw(), room.len() as c_int, room.as_mut_ptr()) });
        usize::try_from(count).ok().and_then(|count| room.get(..count)).ok_or_else(|| {
            Error::new(ErrorKind::Other, POLL, "it is broken: it overflowed, or its device failed")
        })
    }

    /// Asks for one notification on the channel, when the next completion arrives.
    ///
    /// Completions that are already here raise none. So to sleep: arm, poll, and wait only if that
    /// found nothing.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self) -> Result<()> {
        self.request_notification(false)
    }

    /// Like [`arm`](Self::arm), but only for a [solicited](super::Work::solicited) message or a failure.
    ///
    /// On iWARP it is the same as `arm`, because Soft-iWARP would never notify.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_notification(self.device().transport() != Transport::Iwarp)
    }

    fn request_notification(&self, solicited_only: bool) -> Result<()> {
        const ARM: &str = "arm the completion queue";
        if self.0.channel.is_none() {
            let cause = "it has no channel; make it with `CompletionQueue::with_channel`";
            return Err(Error::new(ErrorKind::InvalidState, ARM, cause));
        }
        let notify = self.device().ops(ARM)?.req_notify_cq;
        // SAFETY: the queue is alive, and the function is its provider's.
        let code =
            notify.map_or(libc::EOPNOTSUPP, |notify| unsafe { notify(self.raw(), solicited_only.into()) });
        sys::check(code).map_err(|errno| diagnosis::explain(ARM, errno))
    }

    /// The key by which notifications and events name this queue.
    pub fn key(&self) -> QueueKey {
        self.0.key
    }

    /// How many completions it holds, which may be more than was asked for.
    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive, and we never resize it.
        unsafe { (*self.raw()).cqe }.unsigned_abs()
    }

    /// The channel that it notifies.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.0.channel.as_ref()
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The `struct ibv_cq *`, valid while this handle lives. Do not destroy it.
    ///
    /// Once it takes completions of work that was posted in C, poll it only in C.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(library) = self.device.library_if_ours() {
            // SAFETY: its queue pairs held it, and so are gone.
            unsafe { (library.ibv_destroy_cq)(self.raw.as_ptr()) };
        }
    }
}
