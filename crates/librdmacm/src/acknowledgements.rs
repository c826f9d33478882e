//! Waiting for the program to acknowledge events.
//!
//! The library needs no such wait: an event keeps its id in memory. But C programs free `id->context`
//! as soon as `rdma_destroy_id` returns, trusting that no other thread still has an event for it.

use std::cell::Cell;
use std::ffi::c_void;
use std::io::Write;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{env, io};

use ucma::internal::Epoch;

use crate::abi::{kind, rdma_event_channel};
use crate::entry::lock;

/// How long a wait lasts before it is reported.
const PATIENCE: Duration = Duration::from_secs(5);

/// The events of one id that the program has fetched and not acknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    list: Mutex<HeldEvents>,
    shrunk: Condvar,
}

#[derive(Default)]
struct HeldEvents {
    /// Most programs hold one at a time, which then needs no allocation.
    latest: Option<HeldEvent>,
    earlier: Vec<HeldEvent>,
    next_serial: u64,
    waiters: u32,
}

#[derive(Clone, Copy)]
pub struct HeldEvent {
    serial: Serial,
    kind: u32,
    thread: libc::pid_t,
    /// The number of the multicast join whose context it carries.
    pub join: Option<u32>,
    /// Where it was fetched; only for comparing.
    pub channel: *const rdma_event_channel,
}

/// An event's place among those of its id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Serial(u64);

impl Unacknowledged {
    pub fn add(&self, kind: u32, join: Option<u32>, channel: &rdma_event_channel) -> Serial {
        let mut list = lock(&self.list);
        let serial = Serial(list.next_serial);
        list.next_serial += 1;
        if let Some(earlier) = list.latest {
            list.earlier.push(earlier);
        }
        list.latest = Some(HeldEvent { serial, kind, thread: thread_id(), join, channel });
        serial
    }

    pub fn remove(&self, serial: Serial) {
        let mut list = lock(&self.list);
        if list.latest.is_some_and(|held| held.serial == serial) {
            list.latest = None;
        } else if let Some(at) = list.earlier.iter().position(|held| held.serial == serial) {
            list.earlier.swap_remove(at);
        }
        if list.waiters > 0 {
            self.shrunk.notify_all();
        }
    }

    /// Waits for those events fetched so far that `concerns` picks, unless `UCMA_DESTROY` is `nowait`.
    /// `call` and `id` are for the report of a long wait.
    pub fn wait(&self, call: &str, id: *const c_void, concerns: impl Fn(&HeldEvent) -> bool) {
        let mut list = lock(&self.list);
        let end = list.next_serial;
        let awaited = |list: &HeldEvents| {
            list.earlier.iter().copied().chain(list.latest).find(|held| held.serial.0 < end && concerns(held))
        };
        if awaited(&list).is_none() || !should_wait() {
            return;
        }
        list.waiters += 1;
        let is_pending = |list: &mut HeldEvents| awaited(list).is_some();
        (list, _) = self
            .shrunk
            .wait_timeout_while(list, PATIENCE, is_pending)
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(held) = awaited(&list) {
            report(call, id, held);
        }
        list = self.shrunk.wait_while(list, is_pending).unwrap_or_else(PoisonError::into_inner);
        list.waiters -= 1;
    }
}

fn should_wait() -> bool {
    env::var_os("UCMA_DESTROY")
        .is_none_or(|value| !value.as_encoded_bytes().trim_ascii().eq_ignore_ascii_case(b"nowait"))
}

fn report(call: &str, id: *const c_void, held: HeldEvent) {
    let (event, thread) = (kind::name(held.kind).to_string_lossy(), held.thread);
    let which = if thread == thread_id() { " (the waiting thread itself)" } else { "" };
    let line = format!(
        "librdmacm: {call}({id:p}) has waited {PATIENCE:?} for rdma_ack_cm_event on {event}, fetched by thread \
         {thread}{which}; with UCMA_DESTROY=nowait it would not wait\n"
    );
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Cached, to spare each event a system call.
fn thread_id() -> libc::pid_t {
    thread_local! {
        static CACHED: Cell<Option<(Epoch, libc::pid_t)>> = const { Cell::new(None) };
    }
    if let Some((epoch, thread)) = CACHED.get()
        && !epoch.is_inherited()
    {
        return thread;
    }
    // SAFETY: the call has no arguments and cannot fail.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) } as libc::pid_t;
    CACHED.set(Some((Epoch::current(), thread)));
    thread
}
