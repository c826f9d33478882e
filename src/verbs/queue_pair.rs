//! The life of a queue pair. Posting is in `post`.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::{fmt, mem};

use super::drain::{self, WorkQueue};
use super::ledger::Lease;
use super::queue_pair_builder::CREATE;
use super::request::Rules;
use super::sys::{self, Handle, Zeroed};
use super::{
    Buffer, CompletionQueue, Device, ProtectionDomain, QueuePairBuilder, SharedReceiveQueue, attributes,
    diagnosis, lock,
};
use crate::cm::{QpAttributes, QpState};
use crate::driver::{INLINE_LIMITS, Support};
use crate::{Error, ErrorKind, Result};

const MODIFY: &str = "modify the queue pair";
pub const DETACH: &str = "detach from the multicast group";

/// A multicast group's GID and LID.
pub type Group = ([u8; 16], u16);

/// The bits of the attribute mask for which [`QpAttributes`] has fields.
const KNOWN_ATTRIBUTES: u32 = ((sys::IBV_QP_DEST_QPN << 1) - 1)
    & !(sys::IBV_QP_CUR_STATE | sys::IBV_QP_EN_SQD_ASYNC_NOTIFY | sys::IBV_QP_CAP);

/// A send queue and a receive queue: one end of a connection, or a datagram socket.
///
/// Any number of threads may post at once. Dropping it stops the device, then frees whatever was
/// still posted; completions of that work are never reported.
///
/// A [`reset`](Self::reset) takes buffers back, so it cannot overlap a post:
///
/// ```compile_fail,E0502
/// # use ucma::verbs::*;
/// fn misuse(mut qp: QueuePair) {
///     std::thread::scope(|scope| {
///         scope.spawn(|| qp.post(Work::send(())));
///         let _ = qp.reset();
///     });
/// }
/// ```
#[doc(alias = "ibv_qp")]
pub struct QueuePair {
    /// `None` once destroyed, which only `into_buffers` and `drop` do.
    raw: Option<Handle<sys::ibv_qp>>,
    number: u32,
    /// The state that it was last moved to from here.
    state: AtomicU32,
    /// The exponent that it was last given from here.
    ack_timeout: AtomicU8,
    pub(super) send_lease: Lease,
    pub(super) receive_lease: Lease,
    pub(super) groups: Mutex<Vec<Group>>,
    pub(super) rules: Rules,
    settings: QueuePairBuilder,
}

impl QueuePairBuilder {
    /// Makes the queue pair, in the [reset](crate::cm::QpState::Reset) state.
    #[doc(alias = "ibv_create_qp", alias = "rdma_create_qp", alias = "rdma_create_qp_ex")]
    pub fn build(&self) -> Result<QueuePair> {
        let (raw, settings) = self.create()?;
        QueuePair::adopt(raw, settings)
    }

    /// Makes the queue pair with as much inline data as is known to work, up to `wish`. It may be none.
    pub(crate) fn build_with_inline_up_to(&self, wish: u32) -> Result<QueuePair> {
        let wish = if self.pd.device().capabilities().inline == Support::Yes { wish } else { 0 };
        let build = |len| self.clone().max_inline(len).build();
        // Drivers disagree on the errno for too much, so any failure is worth a try with less.
        let smaller = INLINE_LIMITS.into_iter().filter(|&limit| limit < wish);
        smaller.fold(build(wish), |outcome, limit| outcome.or_else(|_| build(limit)))
    }
}

impl QueuePair {
    /// Begins a reliable, connected queue pair whose sends and receives both complete on `cq`.
    pub fn builder(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder {
        QueuePairBuilder::new(pd, cq)
    }

    fn adopt(raw: Handle<sys::ibv_qp>, settings: QueuePairBuilder) -> Result<Self> {
        let mut qp = Self {
            // SAFETY: the queue pair has just been made.
            number: unsafe { (*raw.as_ptr()).qp_num },
            raw: Some(raw),
            state: AtomicU32::new(QpState::Reset.as_raw()),
            ack_timeout: AtomicU8::new(0),
            send_lease: Lease::none(),
            receive_lease: Lease::none(),
            groups: Mutex::default(),
            rules: settings.rules(),
            settings,
        };
        qp.open_pages(CREATE)?;
        Ok(qp)
    }

    fn open_pages(&mut self, operation: &'static str) -> Result<()> {
        let depths = [self.settings.send_depth, self.settings.receive_depth];
        // A datagram that fails spoils no others.
        let leases = Lease::two(operation, depths, !self.is_datagram())?;
        [self.send_lease, self.receive_lease] = leases;
        Ok(())
    }

    /// Gives the buffers of all posted work. The device must have let go of both queues.
    fn close_pages(&mut self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for lease in [&mut self.send_lease, &mut self.receive_lease] {
            mem::replace(lease, Lease::none()).release(|buffer| buffers.push(buffer));
        }
        buffers
    }

    /// Applies the attributes that their mask selects. The connection manager does this for you.
    ///
    /// Moving to [`QpState::Error`] flushes all posted work, and later posts are refused. To move to
    /// [`QpState::Reset`], use [`reset`](Self::reset).
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.device().library(MODIFY)?;
        let invalid = |cause| Err(Error::new(ErrorKind::InvalidInput, MODIFY, cause));
        if attributes.mask & !KNOWN_ATTRIBUTES != 0 {
            return invalid("the mask selects an attribute that `QpAttributes` does not have");
        }
        match (attributes.mask & sys::IBV_QP_STATE != 0).then_some(attributes.state) {
            Some(QpState::Reset) => {
                return invalid("use `QueuePair::reset`, which takes back posted buffers");
            }
            // Before the flush, so that no post can slip in behind it.
            Some(QpState::Error) => {
                for lease in [self.send_lease, self.receive_lease] {
                    lease.page().failed = true;
                }
            }
            _ => {}
        }
        self.apply(attributes)
    }

    fn apply(&self, attributes: &QpAttributes) -> Result<()> {
        let library = self.device().library(MODIFY)?;
        let mut raw = attributes::to_raw(attributes);
        // SAFETY: the queue pair is alive, and the struct is the one that the call reads.
        let code = unsafe { (library.ibv_modify_qp)(self.raw(), &mut raw, attributes.mask as c_int) };
        sys::check(code).map_err(|errno| explain_modify(errno, attributes))?;
        if attributes.mask & sys::IBV_QP_STATE != 0 {
            self.state.store(attributes.state.as_raw(), Ordering::Relaxed);
        }
        if attributes.mask & sys::IBV_QP_TIMEOUT != 0 {
            self.ack_timeout.store(attributes.timeout, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Keeps the peer out of the domain's memory, and flushes all work. A failure means that the device is gone.
    pub(crate) fn fence(&self) {
        let _ = self.modify(&QpAttributes::state_only(QpState::Error));
    }

    /// Keeps the peer out while this end's work goes on, and tells whether the device can do that.
    pub(crate) fn revoke_access(&self) -> bool {
        let none = QpAttributes { mask: sys::IBV_QP_ACCESS_FLAGS, ..QpAttributes::default() };
        self.device().capabilities().revokes_access && self.apply(&none).is_ok()
    }

    #[inline]
    pub(crate) fn places(&self, work: &super::Work<'_>) -> usize {
        self.rules.places(work)
    }

    /// Without asking the device, which can take as long as a modify.
    pub(crate) fn ack_timeout(&self) -> u8 {
        self.ack_timeout.load(Ordering::Relaxed)
    }

    /// Its present state and attributes, from the device.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttributes> {
        const QUERY: &str = "query the queue pair";
        let library = self.device().library(QUERY)?;
        let (mut raw, mut init) = (sys::ibv_qp_attr::zeroed(), sys::ibv_qp_init_attr::zeroed());
        // SAFETY: the queue pair is alive, and the structs are those that the call fills.
        sys::check(unsafe {
            (library.ibv_query_qp)(self.raw(), &mut raw, KNOWN_ATTRIBUTES as c_int, &mut init)
        })
        .map_err(|errno| diagnosis::explain(QUERY, errno))?;
        Ok(attributes::from_raw(&raw, KNOWN_ATTRIBUTES))
    }

    /// Makes it as new, for another connection, and gives back the buffers of all work not yet polled.
    ///
    /// No completion of that work is reported afterwards, though each takes room in its completion
    /// queue until that is polled. The buffers keep their contents, and the queue pair its number.
    ///
    /// Fails with [`ErrorKind::Unsupported`] on iWARP, and with the drivers irdma and erdma.
    pub fn reset(&mut self) -> Result<Vec<Buffer>> {
        const RESET: &str = "reset the queue pair";
        self.device().library(RESET)?;
        let support = self.device().capabilities().reset;
        if support == Support::No {
            let cause = format!("a queue pair of {} serves one connection", self.device().name());
            return Err(Error::new(ErrorKind::Unsupported, RESET, cause));
        }
        self.drain();
        // Some drivers take a reset only from the error state.
        let is_stopped = [QpState::Reset.as_raw(), QpState::Error.as_raw()].contains(&self.last_state());
        if support == Support::Unknown && !is_stopped {
            self.modify(&QpAttributes::state_only(QpState::Error))?;
        }
        self.apply(&QpAttributes::state_only(QpState::Reset))?;
        self.detach_all();
        let buffers = self.close_pages();
        self.open_pages(RESET)?;
        Ok(buffers)
    }

    /// Destroys it, and gives back the buffers of all work not yet polled.
    ///
    /// If the device was removed from under the process, they are freed instead.
    #[doc(alias = "ibv_destroy_qp", alias = "rdma_destroy_qp")]
    pub fn into_buffers(mut self) -> Vec<Buffer> {
        self.destroy()
    }

    fn destroy(&mut self) -> Vec<Buffer> {
        let Some(library) = self.device().library_if_ours() else { return Vec::new() };
        self.detach_all();
        self.drain();
        let Some(raw) = self.raw.take() else { return Vec::new() };
        // SAFETY: the handle was taken, so this happens once, and nothing uses it afterwards.
        let code = unsafe { (library.ibv_destroy_qp)(raw.as_ptr()) };
        match sys::Teardown::of(code) {
            sys::Teardown::Done => return self.close_pages(),
            // The device may still write the buffers, so nobody may see them again.
            sys::Teardown::Underway => drop(self.close_pages()),
            // Its memory stays in the ledger for good.
            sys::Teardown::Failed => {}
        }
        Vec::new()
    }

    /// Stops it, and takes the last of its completions from a provider that must not be left with any.
    fn drain(&self) {
        if self.raw.is_none() || self.device().capabilities().polls_leftovers {
            return;
        }
        // One that never ran has nothing to flush. A datagram would need a path, and qedr has none.
        let may_have_run = !self.is_before(QpState::ReadyToReceive);
        let is_flushing = may_have_run && self.modify(&QpAttributes::state_only(QpState::Error)).is_ok();
        let queues = [
            (WorkQueue::Send, self.send_cq(), !self.is_datagram()),
            (WorkQueue::Receive, self.receive_cq(), self.shared_receive_queue().is_none()),
        ];
        for (queue, cq, takes_marker) in queues {
            if is_flushing && takes_marker {
                // SAFETY: it is alive, it has just moved to the error state, and the rules are its own.
                unsafe { drain::take_flushed(&self.rules.ops, self.raw(), queue, cq) };
            } else {
                drain::take_present(cq);
            }
        }
    }

    pub(super) fn detach(&self, (gid, lid): Group) -> Result<()> {
        let library = self.device().library(DETACH)?;
        // SAFETY: the queue pair is alive, and the GID outlives the call.
        sys::check(unsafe { (library.ibv_detach_mcast)(self.raw(), &sys::ibv_gid { raw: gid }, lid) })
            .map_err(|errno| diagnosis::explain(DETACH, errno))
    }

    /// The kernel refuses to destroy an attached queue pair.
    fn detach_all(&mut self) {
        if !self.is_datagram() {
            return;
        }
        for group in mem::take(&mut *lock(&self.groups)) {
            // This fails only when the device is gone, and the attachment with it.
            let _ = self.detach(group);
        }
    }

    /// The number by which peers and completions name it.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// How much more work can be [posted](Self::post) now. Polling makes room.
    #[inline]
    pub fn send_space(&self) -> usize {
        self.rules.space(self.send_lease)
    }

    pub(super) fn send_depth(&self) -> u32 {
        self.settings.send_depth
    }

    /// How many more receives can be [posted](Self::post_receive) now. Polling makes room.
    pub fn receive_space(&self) -> usize {
        self.rules.space(self.receive_lease)
    }

    /// The most borrowed bytes that one send or write can carry.
    #[inline]
    pub fn max_inline(&self) -> usize {
        self.settings.max_inline as usize
    }

    /// Whether it carries datagrams, not a connection.
    #[inline]
    pub fn is_datagram(&self) -> bool {
        self.settings.is_datagram
    }

    /// Where the work of its send queue completes.
    pub fn send_cq(&self) -> &CompletionQueue {
        &self.settings.send_cq
    }

    /// Where its receives complete.
    pub fn receive_cq(&self) -> &CompletionQueue {
        &self.settings.receive_cq
    }

    /// The shared queue that it takes its receives from.
    #[inline]
    pub fn shared_receive_queue(&self) -> Option<&SharedReceiveQueue> {
        self.settings.shared.as_ref()
    }

    /// The domain that its memory must be registered in.
    #[inline]
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.settings.pd
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.settings.pd.device()
    }

    /// The `struct ibv_qp *`, valid while this lives. Do not destroy it, or change its state.
    ///
    /// If you post to it in C, poll its completion queues only in C.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.as_ref().map_or(std::ptr::null_mut(), Handle::as_ptr)
    }

    #[inline]
    pub(super) fn last_state(&self) -> u32 {
        self.state.load(Ordering::Relaxed)
    }

    /// Whether it is known not to have reached `state`. On iWARP the driver moves it, unseen.
    #[inline]
    pub(super) fn is_before(&self, state: QpState) -> bool {
        self.last_state() < state.as_raw() && !self.rules.is_iwarp
    }
}

#[cold]
fn explain_modify(errno: i32, attributes: &QpAttributes) -> Error {
    let error = diagnosis::explain(MODIFY, errno);
    if errno != libc::EINVAL {
        return error;
    }
    let QpAttributes { state, mask, .. } = attributes;
    let cause =
        format!("it cannot move from its present state to {state:?} with these attributes (mask {mask:#x})");
    error.because(ErrorKind::InvalidState, cause)
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("number", &self.number)
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}
