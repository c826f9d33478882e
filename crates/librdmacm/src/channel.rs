//! Event channels.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Weak};

use slab::Slab;
use ucma::cm::{EventChannel, Identifier};
use ucma::internal::{self, Epoch, FastLock, ProcessLocal};

use crate::abi::rdma_event_channel;
use crate::entry::{self, Errno, Result};
use crate::{device, trigger};

pub const CLOSED: Errno = Errno(libc::EBADF);

/// What a `struct rdma_event_channel *` points to. Its ids and its readers keep it in memory.
#[repr(C)]
pub struct Channel {
    pub public: rdma_event_channel,
    epoch: Epoch,
    this: Weak<Self>,
    /// `None` once it is closed.
    open: FastLock<Option<Open>>,
}

struct Open {
    descriptor: Arc<KernelChannel>,
    ids: Slab<Arc<dyn Member>>,
}

/// An id, as its channel sees it.
pub trait Member: Send + Sync {
    /// Ends the kernel's half, because `channel` is closing.
    fn lose_channel(&self, channel: &Arc<Channel>);
}

/// The kernel's end of a channel. It closes when the channel has, and its last reader has left.
pub struct KernelChannel {
    pub kernel: EventChannel,
    /// Until the channel closes, this is the reference that the program's pointer stands for.
    pub channel: Arc<Channel>,
    /// They wake the readers of a closed channel.
    triggers: FastLock<Vec<Identifier>>,
}

impl Channel {
    /// The channel lives until [`close`](Self::close).
    pub fn open() -> Result<Arc<Self>> {
        device::require_any()?;
        let kernel = crate::kernel::open_channel()?;
        let channel = Arc::new_cyclic(|this| Self {
            public: rdma_event_channel { fd: AtomicI32::new(kernel.as_raw_fd()) },
            epoch: Epoch::current(),
            this: this.clone(),
            open: FastLock::new(None),
        });
        let descriptor =
            Arc::new(KernelChannel { kernel, channel: Arc::clone(&channel), triggers: FastLock::default() });
        *channel.open.lock() = Some(Open { descriptor, ids: Slab::new() });
        Ok(channel)
    }

    pub fn share(&self) -> Result<Arc<Self>> {
        self.this.upgrade().ok_or(CLOSED)
    }

    pub fn is_closed(&self) -> bool {
        self.public.fd.load(Ordering::Acquire) < 0
    }

    fn with<T>(&self, action: impl FnOnce(&mut Open) -> T) -> Result<T> {
        if self.epoch.is_inherited() {
            return Err(Errno(libc::EACCES));
        }
        self.open.lock().as_mut().map(action).ok_or(CLOSED)
    }

    pub fn descriptor(&self) -> Result<Arc<KernelChannel>> {
        self.with(|open| Arc::clone(&open.descriptor))
    }

    /// Makes `id` one of those that end when the channel closes. The number is for [`Self::unregister`].
    pub fn register(&self, id: Arc<dyn Member>) -> Result<(usize, Arc<KernelChannel>)> {
        self.with(|open| (open.ids.insert(id), Arc::clone(&open.descriptor)))
    }

    pub fn unregister(&self, number: usize) {
        let _ = self.with(|open| open.ids.try_remove(number));
    }

    /// Does what closing the descriptor does, even while readers keep that open: it ends the ids.
    pub fn close(self: &Arc<Self>) {
        let fd = self.public.fd.swap(-1, Ordering::AcqRel);
        if self.epoch.is_inherited() {
            // SAFETY: this is our copy of the descriptor. Inherited objects are never used or dropped.
            unsafe { libc::close(fd) };
            return;
        }
        let Some(Open { descriptor, ids }) = self.open.lock().take() else { return };
        ids.into_iter().for_each(|(_, id)| id.lose_channel(self));
        // Only an event wakes a blocked reader, and each reader takes one.
        let readers = Arc::strong_count(&descriptor) - 1;
        let triggers = (0..readers).filter_map(|_| trigger::raise(&descriptor.kernel, None).ok()).collect();
        *descriptor.triggers.lock() = triggers;
        internal::trim_table(&descriptor.kernel);
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *const Channel {
    entry::returning(ptr::null(), |_| Channel::open().map(|channel| Arc::as_ptr(&channel)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Option<&Channel>) {
    /// A reader that was between two fetches will come back with its pointer, so the latest few
    /// channels stay in memory to give it an error.
    static RECENT: ProcessLocal<FastLock<VecDeque<Arc<Channel>>>> = ProcessLocal::new();
    const KEPT: usize = 64;

    let Some(Ok(channel)) = channel.map(Channel::share) else { return };
    entry::void(|| {
        channel.close();
        let mut recent = RECENT.get().lock();
        recent.truncate(KEPT - 1);
        recent.push_front(channel);
    });
}
