//! Emptying a completion queue of a queue pair's completions, for a provider that would follow them to freed memory, or
//! after a reset take them for those of new work.

use std::ffi::c_int;
use std::time::Duration;
use std::{ptr, thread};

use super::CompletionQueue;
use super::ops::Ops;
use super::sys::{self, Zeroed};

/// The id of work that is posted only to be flushed, behind all other. Neither the ledger nor a ring gives it.
const MARKER: u64 = 1 << 62;

/// A device that has not flushed after so many pauses is taken to have nothing to flush. A deadline would not do, since
/// it can pass while this thread is not running, even before the marker is posted.
const MOST_PAUSES: u32 = 2000;
const PAUSE: Duration = Duration::from_micros(50);

#[derive(Clone, Copy)]
pub enum WorkQueue {
    Send,
    Receive,
}

/// Sets aside the completions that `cq` has now.
pub fn take_present(cq: &CompletionQueue) {
    // A broken queue yields no more.
    let _ = cq.set_aside().take_all(MARKER);
}

/// Sets aside the completions of all the work in one of the queues of `qp`, which reports to `cq`. A flush takes time,
/// and keeps the order of the work, so it is over when a marker has come through.
///
/// # Safety
/// `qp` must be alive, in the error state, and of the device that `ops` is of.
pub unsafe fn take_flushed(ops: &Ops, qp: *mut sys::ibv_qp, queue: WorkQueue, cq: &CompletionQueue) {
    let (mut cq, mut is_posted) = (cq.set_aside(), false);
    for _ in 0..MOST_PAUSES {
        // SAFETY: the caller's promise.
        let outcome = if is_posted { 0 } else { unsafe { post_marker(ops, qp, queue) } };
        is_posted = outcome == 0;
        // Polling makes room in a queue that is full.
        let is_refused = !is_posted && outcome.unsigned_abs() != libc::ENOMEM.unsigned_abs();
        if cq.take_all(MARKER).unwrap_or(true) || is_refused {
            return;
        }
        thread::sleep(PAUSE);
    }
}

/// # Safety
/// As for [`take_flushed`].
unsafe fn post_marker(ops: &Ops, qp: *mut sys::ibv_qp, queue: WorkQueue) -> c_int {
    match queue {
        WorkQueue::Send => {
            let (opcode, send_flags) = (sys::IBV_WR_SEND, sys::IBV_SEND_SIGNALED);
            let mut request = sys::ibv_send_wr { wr_id: MARKER, opcode, send_flags, ..Zeroed::zeroed() };
            // SAFETY: the queue pair is alive, and the request names no memory.
            unsafe { (ops.post_send)(qp, &mut request, &mut ptr::null_mut()) }
        }
        WorkQueue::Receive => {
            let mut request = sys::ibv_recv_wr { wr_id: MARKER, ..Zeroed::zeroed() };
            // SAFETY: as above.
            unsafe { (ops.post_recv)(qp, &mut request, &mut ptr::null_mut()) }
        }
    }
}
