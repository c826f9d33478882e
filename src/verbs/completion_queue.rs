//! Completion queues.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use super::ops::Ops;
use super::sys::{self, Handle, Zeroed};
use super::{Completion, CompletionChannel, Device, QueueKey, diagnosis, ledger};
use crate::cm::Transport;
use crate::sync::{FastLock, Guard};
use crate::{Error, ErrorKind, Result};

const POLL: &str = "poll the completion queue";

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
    /// Held from a fetch until the ledger knows of its failures, so that it learns of them in order. It has the
    /// completions that were [set aside](CompletionQueue::set_aside), which come before the provider's.
    fetching: FastLock<VecDeque<RawCompletion>>,
    ops: Ops,
}

/// A completion that has yet to be matched to its work.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct RawCompletion(pub(super) sys::ibv_wc);

impl RawCompletion {
    /// How many are taken from the provider in one call. With more, clearing the room would cost more than it saves.
    pub const BATCH: usize = 10;

    /// Zeroed, because providers leave the fields that do not apply as they were.
    #[inline]
    pub fn room() -> [Self; Self::BATCH] {
        [Self(Zeroed::zeroed()); Self::BATCH]
    }
    pub fn qp_number(&self) -> u32 {
        self.0.qp_num
    }
}

impl std::fmt::Debug for RawCompletion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RawCompletion").field(&self.0.wr_id).finish()
    }
}

impl CompletionQueue {
    /// A queue for at least `capacity` completions, which can only be polled.
    #[doc(alias = "ibv_create_cq")]
    pub fn new(device: &Device, capacity: u32) -> Result<Self> {
        Self::create(device, None, capacity, None)
    }

    /// A queue for at least `capacity` completions, which notifies `channel` when [armed](Self::arm).
    pub fn with_channel(channel: &CompletionChannel, capacity: u32) -> Result<Self> {
        Self::create(channel.device(), Some(channel), capacity, None)
    }

    /// Like [`with_channel`](Self::with_channel), and its interrupts come on `vector`, which is below
    /// [`Limits::completion_vectors`](super::Limits::completion_vectors). Other queues take the vectors in turn.
    #[doc(alias = "comp_vector")]
    pub fn with_vector(channel: &CompletionChannel, capacity: u32, vector: u32) -> Result<Self> {
        Self::create(channel.device(), Some(channel), capacity, Some(vector))
    }

    fn create(
        device: &Device,
        channel: Option<&CompletionChannel>,
        capacity: u32,
        vector: Option<u32>,
    ) -> Result<Self> {
        const CREATE: &str = "create a completion queue";
        let library = device.library(CREATE)?;
        device.check_size(CREATE, "capacity", capacity, 1..=device.limits().completions)?;
        let key = QueueKey::fresh();
        let vectors = device.limits().completion_vectors;
        let vector = vector.unwrap_or((key.as_u64() % u64::from(vectors)) as u32);
        device.check_size(CREATE, "completion vector", vector, 0..=vectors - 1)?;
        // Both halves of a split read can be flushed.
        let splits = device.transport() == Transport::Iwarp || device.capabilities().feigns_long_reads;
        let capacity = (capacity + u32::from(splits)).min(device.limits().completions);
        let raw_channel = channel.map_or(ptr::null_mut(), CompletionChannel::raw);
        // SAFETY: the context and the channel are alive, and belong together.
        let raw = Handle::new(unsafe {
            (library.ibv_create_cq)(
                device.raw(),
                capacity as c_int,
                key.to_context(),
                raw_channel,
                vector as c_int,
            )
        })
        // erdma says EIO whatever went wrong. If the device still answers, it was short of something.
        .map_err(|errno| if errno == libc::EIO && device.port(1).is_ok() { libc::ENOMEM } else { errno })
        .map_err(|errno| diagnosis::explain_pinning(CREATE, errno))?;
        let (channel, device) = (channel.cloned(), device.clone());
        Ok(Self(Arc::new(Queue {
            raw,
            key,
            channel,
            ops: device.ops(),
            device,
            fetching: FastLock::default(),
        })))
    }

    /// Takes the oldest completion, if there is one.
    #[doc(alias = "ibv_poll_cq", alias = "rdma_get_send_comp", alias = "rdma_get_recv_comp")]
    #[inline(always)]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut room = [RawCompletion(Zeroed::zeroed())];
        let note = |entries: &[_]| {
            if let [entry] = entries {
                note_if_failed(entry);
            }
        };
        while let [entry] = self.fetch_with(&mut room, note)? {
            if let Some(completion) = ledger::settle(&mut entry.0) {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Appends up to `limit` completions and gives their number. Fewer means that it ran empty.
    #[inline]
    pub fn poll_into(&self, completions: &mut impl Extend<Completion>, limit: usize) -> Result<usize> {
        let (mut room, mut count) = (RawCompletion::room(), 0);
        while count < limit {
            let wanted = room.len().min(limit - count);
            let entries =
                self.fetch_with(&mut room[..wanted], |entries| entries.iter().for_each(note_if_failed))?;
            // One by one, because a collection need not exhaust an iterator, and each must be settled.
            for entry in &mut *entries {
                if let Some(completion) = ledger::settle(&mut entry.0) {
                    completions.extend(std::iter::once(completion));
                    count += 1;
                }
            }
            if entries.len() < wanted {
                break;
            }
        }
        Ok(count)
    }

    /// Fills the start of `room`, and gives that. A queue pair's [rings](super::ring::Rings) must get them in order.
    #[inline]
    pub(crate) fn fetch<'a>(&self, room: &'a mut [RawCompletion]) -> Result<&'a mut [RawCompletion]> {
        self.fetch_with(room, |_| {})
    }

    /// `inspect` sees them before another thread can fetch later ones.
    #[inline(always)]
    fn fetch_with<'a>(
        &self,
        room: &'a mut [RawCompletion],
        inspect: impl FnOnce(&[RawCompletion]),
    ) -> Result<&'a mut [RawCompletion]> {
        self.0.ops.check(POLL)?;
        let mut aside = self.0.fetching.lock();
        let count =
            if aside.is_empty() { self.ask_provider(room)? } else { self.fetch_aside(&mut aside, room) };
        let entries = &mut room[..count];
        inspect(entries);
        Ok(entries)
    }

    /// Fills the start of `room`, and gives its length.
    #[inline]
    fn ask_provider(&self, room: &mut [RawCompletion]) -> Result<usize> {
        let broken =
            || Error::new(ErrorKind::Other, POLL, "it is broken: it overflowed, or its device failed");
        // SAFETY: the queue is alive, the function is its provider's, and `room` has that length.
        let count =
            unsafe { (self.0.ops.poll_cq)(self.raw(), room.len() as c_int, room.as_mut_ptr().cast()) };
        Some(count.cast_unsigned() as usize).filter(|&count| count <= room.len()).ok_or_else(broken)
    }

    #[cold]
    fn fetch_aside(&self, aside: &mut VecDeque<RawCompletion>, room: &mut [RawCompletion]) -> usize {
        let (first, rest) = room.split_at_mut(aside.len().min(room.len()));
        aside.drain(..first.len()).zip(&mut *first).for_each(|(entry, place)| *place = entry);
        // A broken queue says so again at the next fetch.
        first.len() + if rest.is_empty() { 0 } else { self.ask_provider(rest).unwrap_or(0) }
    }

    /// Keeps all other threads from polling, so that completions can be taken early.
    pub(super) fn set_aside(&self) -> SettingAside<'_> {
        SettingAside { cq: self, aside: self.0.fetching.lock() }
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
    /// It is the same as `arm` on Soft-iWARP, on mana, and where the [driver](Device::driver) is unknown.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_notification(self.device().capabilities().arms_for_solicited)
    }

    fn request_notification(&self, solicited_only: bool) -> Result<()> {
        const ARM: &str = "arm the completion queue";
        if self.0.channel.is_none() {
            let cause = "it has no channel; make it with `CompletionQueue::with_channel`";
            return Err(Error::new(ErrorKind::InvalidState, ARM, cause));
        }
        self.0.ops.check(ARM)?;
        // SAFETY: the queue is alive, and the function is its provider's.
        let code = unsafe { (self.0.ops.req_notify_cq)(self.raw(), solicited_only.into()) };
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
    /// Once it takes completions of work that was posted in C, poll it only in C. With qedr or an unknown
    /// [driver](Device::driver), dropping one of its queue pairs polls it too.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }
}

/// A completion queue that nobody else polls for now.
pub(super) struct SettingAside<'a> {
    cq: &'a CompletionQueue,
    aside: Guard<'a, VecDeque<RawCompletion>>,
}

impl SettingAside<'_> {
    /// Takes all that the provider has, and keeps it for later polls. The completion with `id` is not kept, and
    /// this tells whether it was there.
    pub fn take_all(&mut self, id: u64) -> Result<bool> {
        let (mut room, mut is_found) = (RawCompletion::room(), false);
        loop {
            let count = self.cq.ask_provider(&mut room)?;
            is_found |= room[..count].iter().any(|entry| entry.0.wr_id == id);
            self.aside.extend(room[..count].iter().filter(|entry| entry.0.wr_id != id));
            if count < room.len() {
                return Ok(is_found);
            }
            room = RawCompletion::room();
        }
    }
}

#[inline]
pub(super) fn note_if_failed(RawCompletion(raw): &RawCompletion) {
    if raw.status != sys::IBV_WC_SUCCESS {
        ledger::note_failure(raw);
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
