//! Descriptions of work for a device.

use super::held::{Extra, Held};
use super::local::Memory;
use super::sys::Zeroed;
use super::work_error::WorkError;
use super::{AddressHandle, Buffer, Completion, Local, Opcode, RemoteRegion};
use crate::Error;

/// One operation for a send queue, to be given to [`QueuePair::post`](super::QueuePair::post).
///
/// It is posted once, so no two pieces of work share a buffer:
///
/// ```compile_fail,E0382
/// # use ucma::verbs::*;
/// fn misuse(qp: &QueuePair, work: Work<'_>) {
///     let _ = [qp.post(work), qp.post(work)];
/// }
/// ```
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct Work<'a> {
    pub(super) local: Memory<'a>,
    /// What the post has found that it must hold too.
    pub(super) extra: Option<Extra>,
    pub(super) action: Action<'a>,
    pub(super) token: u64,
    pub(super) immediate: Option<u32>,
    pub(super) solicited: bool,
    pub(super) fenced: bool,
    pub(super) is_checked: bool,
    pub(super) signalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Action<'a> {
    Send,
    SendTo { path: &'a AddressHandle, qp_number: u32, qkey: u32 },
    Write(RemoteRegion),
    Read(RemoteRegion),
    FetchAdd { target: RemoteRegion, addend: u64 },
    CompareSwap { target: RemoteRegion, expected: u64, new: u64 },
}

impl Action<'_> {
    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendTo { .. } => Opcode::Send,
            Self::Write(_) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::FetchAdd { .. } => Opcode::FetchAdd,
            Self::CompareSwap { .. } => Opcode::CompareSwap,
        }
    }
}

impl<'a> Work<'a> {
    #[inline]
    fn new(Local(local): Local<'a>, action: Action<'a>) -> Self {
        Self {
            local,
            extra: None,
            action,
            token: 0,
            immediate: None,
            solicited: false,
            fenced: false,
            is_checked: false,
            signalled: true,
        }
    }

    /// Sends `message` to the connected peer, where it takes one posted receive.
    #[inline]
    #[doc(alias = "rdma_post_send")]
    pub fn send(message: impl Into<Local<'a>>) -> Self {
        Self::new(message.into(), Action::Send)
    }

    /// Sends `message` as a datagram. A [`Destination`](crate::cm::Destination) gives the rest.
    #[inline]
    #[doc(alias = "rdma_post_ud_send")]
    pub fn send_to(
        message: impl Into<Local<'a>>,
        path: &'a AddressHandle,
        qp_number: u32,
        qkey: u32,
    ) -> Self {
        Self::new(message.into(), Action::SendTo { path, qp_number, qkey })
    }

    /// Writes all of `source` to the start of `target`.
    #[inline]
    #[doc(alias = "rdma_post_write")]
    pub fn write(source: impl Into<Local<'a>>, target: RemoteRegion) -> Self {
        Self::new(source.into(), Action::Write(target))
    }

    /// Reads all of `source` into the start of `sink`.
    ///
    /// On iWARP the peer learns the sink's key and can write there from then on. So there it cannot
    /// be a [`Buffer`]. A region with [`Access::READ_SINK`](super::Access::READ_SINK) works everywhere.
    #[inline]
    #[doc(alias = "rdma_post_read")]
    pub fn read(sink: impl Into<Local<'a>>, source: RemoteRegion) -> Self {
        Self::new(sink.into(), Action::Read(source))
    }

    /// Adds to the aligned `u64` at the start of `target`. Its old value lands in `sink`.
    #[inline]
    pub fn fetch_add(sink: impl Into<Local<'a>>, target: RemoteRegion, addend: u64) -> Self {
        Self::new(sink.into(), Action::FetchAdd { target, addend })
    }

    /// Replaces the aligned `u64` at the start of `target`, if it is `expected`. Its old value lands
    /// in `sink` either way.
    #[inline]
    pub fn compare_swap(sink: impl Into<Local<'a>>, target: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(sink.into(), Action::CompareSwap { target, expected, new })
    }

    /// A number of your choice, which the completion repeats. The default is 0.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn token(mut self, token: u64) -> Self {
        self.token = token;
        self
    }

    /// A number for the peer's completion. With it, a write too takes a posted receive.
    ///
    /// It travels big-endian, as by C's `htonl`. iWARP has no immediate data.
    #[inline]
    #[doc(alias = "imm_data")]
    pub fn immediate(mut self, value: u32) -> Self {
        self.immediate = Some(value);
        self
    }

    /// Makes sure that the success of a read is real, on a device where that takes a second place in the queue.
    #[inline]
    pub(crate) fn checked(mut self) -> Self {
        self.is_checked = true;
        self
    }

    /// Wakes a peer that used [`arm_solicited`](super::CompletionQueue::arm_solicited).
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.solicited = true;
        self
    }

    /// Starts only when earlier reads and atomics have finished. On iWARP, not for a read.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.fenced = true;
        self
    }

    /// Gives no completion unless it fails. Only for sends and writes without a [`Buffer`].
    ///
    /// Its place in the queue is freed by polling past later work. Some is signalled behind the
    /// scenes for that, so a queue of nothing but unsignalled work never jams. For few completions with
    /// buffers or reads, use a [`Batch`](super::Batch).
    #[inline]
    #[doc(alias = "unsignaled")]
    pub fn unsignalled(mut self) -> Self {
        self.signalled = false;
        self
    }

    #[inline]
    pub(crate) fn signalled(mut self) -> Self {
        self.signalled = true;
        self
    }

    pub(crate) fn opcode(&self) -> Opcode {
        self.action.opcode()
    }

    /// The bytes that it moves.
    pub(crate) fn len(&self) -> usize {
        match self.action {
            Action::Read(source) => source.len() as usize,
            Action::FetchAdd { .. } | Action::CompareSwap { .. } => size_of::<u64>(),
            _ => self.local.extent(false).len,
        }
    }

    pub(crate) fn has_immediate(&self) -> bool {
        self.immediate.is_some()
    }

    /// Leaves nothing to drop.
    #[inline]
    pub(super) fn take_held(&mut self) -> Held {
        self.local.take(self.extra.take())
    }

    /// Whether it counts against the read depth.
    pub(crate) fn is_read_or_atomic(&self) -> bool {
        self.action.opcode().fills()
    }

    pub(crate) fn buffer(&self) -> Option<&Buffer> {
        if let Memory::Buffer(buffer) = &self.local { Some(buffer) } else { None }
    }

    /// The completion of a read of no bytes, which is not posted at all.
    pub(crate) fn skip(mut self) -> Completion {
        let mut held = self.take_held();
        held.set_filled(0);
        Completion::new(&Zeroed::zeroed(), self.token, self.opcode(), 0, held.give_back())
    }

    /// The error for work that is not posted after all, with its buffers.
    pub(crate) fn refuse(mut self, error: Error) -> WorkError {
        WorkError::new(error, self.take_held())
    }
}
