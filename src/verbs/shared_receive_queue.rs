//! One queue of receives for many queue pairs.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::ledger::Lease;
use super::receive::ReceiveQueue;
use super::request::Rules;
use super::sys::{self, Handle, Zeroed};
use super::{Buffer, Local, ProtectionDomain, QueueKey, WorkError, diagnosis};
use crate::Result;

/// Receives that any of its queue pairs may take. Clones are handles to the same one.
///
/// Each completes on the completion queue of the queue pair that took it. Poll that empty before
/// dropping the queue pair: some devices discard its completions, whose buffers then stay here until
/// this queue is dropped.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_srq")]
pub struct SharedReceiveQueue(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    raw: Handle<sys::ibv_srq>,
    key: QueueKey,
    depth: u32,
    lease: Lease,
    rules: Rules,
    pd: ProtectionDomain,
}

impl SharedReceiveQueue {
    /// A queue for `depth` receives.
    #[doc(
        alias = "ibv_create_srq",
        alias = "rdma_create_srq",
        alias = "rdma_create_srq_ex",
        alias = "rdma_destroy_srq"
    )]
    pub fn new(pd: &ProtectionDomain, depth: u32) -> Result<Self> {
        const CREATE: &str = "create a shared receive queue";
        let device = pd.device();
        let library = device.library(CREATE)?;
        device.check_size(CREATE, "depth", depth, 1..=device.limits().shared_queue_depth)?;
        let (key, lease) = (QueueKey::fresh(), Lease::new(CREATE, depth)?);
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        // The padding must be zero too: libibverbs copies it into the mask of a longer struct.
        let mut init = MaybeUninit::<sys::ibv_srq_init_attr>::zeroed();
        // SAFETY: zeros are a value of the struct.
        let init = unsafe { init.assume_init_mut() };
        (init.srq_context, init.attr) = (key.to_context(), attr);
        // SAFETY: the domain is alive, and the struct is the one that the call takes.
        let raw = Handle::new(unsafe { (library.ibv_create_srq)(pd.raw(), init) }).map_err(|errno| {
            lease.release(drop);
            diagnosis::explain_pinning(CREATE, errno)
        })?;
        Ok(Self(Arc::new(Queue { raw, key, depth, lease, rules: Rules::new(pd), pd: pd.clone() })))
    }

    /// Offers `memory` for one message, as [`QueuePair::post_receive`](super::QueuePair::post_receive) does.
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&self, token: u64, memory: impl Into<Local<'static>>) -> Result<(), WorkError> {
        self.post_one_receive(token, memory.into().0)
    }

    /// Offers each of `buffers`, as [`QueuePair::post_receives`](super::QueuePair::post_receives) does.
    pub fn post_receives(&self, token: u64, buffers: &mut Vec<Buffer>) -> Result<()> {
        self.post_receive_chains(token, buffers)
    }

    /// Asks for one [event](super::AsyncEventKind::SharedQueueLimitReached) when fewer than `limit`
    /// receives are left.
    #[doc(alias = "ibv_modify_srq", alias = "srq_limit")]
    pub fn arm(&self, limit: u32) -> Result<()> {
        const ARM: &str = "arm the shared receive queue";
        let device = self.0.pd.device();
        let library = device.library(ARM)?;
        device.check_size(ARM, "limit", limit, 0..=self.0.depth)?;
        let mut attributes = sys::ibv_srq_attr { srq_limit: limit, ..Zeroed::zeroed() };
        // SAFETY: the queue is alive, and the struct is the one that the call takes.
        sys::check(unsafe {
            (library.ibv_modify_srq)(self.raw(), &mut attributes, sys::IBV_SRQ_LIMIT as c_int)
        })
        .map_err(|errno| diagnosis::explain(ARM, errno))
    }

    /// How many more receives can be posted now.
    pub fn space(&self) -> usize {
        self.0.rules.space(self.0.lease)
    }

    /// The key by which events name this queue.
    pub fn key(&self) -> QueueKey {
        self.0.key
    }

    /// The domain that its memory must be registered in.
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.0.pd
    }

    /// The `struct ibv_srq *`, valid while this handle lives. Do not destroy it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.0.raw.as_ptr()
    }
}

impl ReceiveQueue for SharedReceiveQueue {
    fn rules(&self) -> &Rules {
        &self.0.rules
    }

    fn lease(&self) -> Lease {
        self.0.lease
    }

    fn objection(&self) -> Option<&'static str> {
        None
    }

    unsafe fn call(&self, first: *mut sys::ibv_recv_wr, refused: &mut *mut sys::ibv_recv_wr) -> c_int {
        // SAFETY: the queue is alive, and the caller answers for the chain.
        unsafe { (self.0.rules.ops.post_srq_recv)(self.raw(), first, refused) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let device = self.pd.device();
        let Some(library) = device.library_if_ours() else { return };
        // SAFETY: its queue pairs held it, and so are gone.
        if sys::Teardown::of(unsafe { (library.ibv_destroy_srq)(self.raw.as_ptr()) }) != sys::Teardown::Failed
        {
            self.lease.release(drop);
        }
    }
}
