//! The provider's functions for posting and polling.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

use super::sys;
use crate::process::Epoch;
use crate::{Error, Result};

type Post<Queue, Request> = unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// The data path of one device. Each queue has a copy, to spare every call the way there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ops {
    epoch: Epoch,
    pub post_send: Post<sys::ibv_qp, sys::ibv_send_wr>,
    pub post_recv: Post<sys::ibv_qp, sys::ibv_recv_wr>,
    pub post_srq_recv: Post<sys::ibv_srq, sys::ibv_recv_wr>,
    pub poll_cq: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut sys::ibv_cq, c_int) -> c_int,
}

impl Ops {
    pub fn new(ops: &sys::ibv_context_ops, epoch: Epoch) -> Self {
        Self {
            epoch,
            post_send: ops.post_send.unwrap_or(refuse_post),
            post_recv: ops.post_recv.unwrap_or(refuse_post),
            post_srq_recv: ops.post_srq_recv.unwrap_or(refuse_post),
            poll_cq: ops.poll_cq.unwrap_or(refuse_poll),
            req_notify_cq: ops.req_notify_cq.unwrap_or(refuse_notify),
        }
    }

    /// The path of the shared library that they are in.
    pub fn file_of(ops: &sys::ibv_context_ops) -> Option<String> {
        let mut found = MaybeUninit::uninit();
        // SAFETY: the call fills the struct if it succeeds, and the name in it lasts while the provider is loaded.
        unsafe {
            let is_found = libc::dladdr(ops.poll_cq? as *const c_void, found.as_mut_ptr()) != 0;
            let name = is_found.then(|| found.assume_init().dli_fname).filter(|name| !name.is_null())?;
            Some(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// Whether this is a forked child, which must neither call them nor touch a lock.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    #[inline]
    pub fn check(&self, operation: &'static str) -> Result<()> {
        if self.is_inherited() { Err(Error::inherited(operation)) } else { Ok(()) }
    }
}

// These stand in for what a provider lacks.
unsafe extern "C" fn refuse_post<Q, R>(_: *mut Q, first: *mut R, refused: *mut *mut R) -> c_int {
    // SAFETY: a post is given a place for this.
    unsafe { refused.write(first) };
    libc::EOPNOTSUPP
}

extern "C" fn refuse_poll(_: *mut sys::ibv_cq, _: c_int, _: *mut sys::ibv_wc) -> c_int {
    -1
}

extern "C" fn refuse_notify(_: *mut sys::ibv_cq, _: c_int) -> c_int {
    libc::EOPNOTSUPP
}
