//! Waiting for the program to acknowledge events.
//!
//! The library needs no such wait: an event keeps its id in memory. But C programs free `id->context`
//! as soon as `rdma_destroy_id` returns, trusting that no other thread still has an event for it.

use std::cell::Cell;
use std::io::Write;
use std::sync::PoisonError;
use std::time::Duration;
use std::{env, io};

use ucma::Address;
use ucma::internal::Epoch;

use crate::channel::Channel;
use crate::event::name_of;
use crate::id::Id;

/// How long a wait lasts before it is reported.
const PATIENCE: Duration = Duration::from_secs(5);

/// The events of one id that the program has fetched and not acknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    held: Vec<Held>,
    issued: u64,
    waiters: u32,
}

#[derive(Clone, Copy)]
pub struct Held {
    ticket: Ticket,
    kind: u32,
    thread: libc::pid_t,
    pub group: Option<Address>,
    /// Where it was fetched; only for comparing.
    pub channel: *const Channel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u64);

impl Unacknowledged {
    pub fn issue(&mut self, kind: u32, group: Option<Address>, channel: &Channel) -> Ticket {
        let ticket = Ticket(self.issued);
        self.issued += 1;
        self.held.push(Held { ticket, kind, thread: thread_id(), group, channel });
        ticket
    }
}

pub fn redeem(id: &Id, ticket: Ticket) {
    let Ok(mut locked) = id.lock() else { return };
    let events = &mut locked.state.unacknowledged;
    if let Some(at) = events.held.iter().position(|held| held.ticket == ticket) {
        events.held.swap_remove(at);
    }
    if events.waiters > 0 {
        id.acknowledged.notify_all();
    }
}

/// Waits for those events fetched so far that `concerns` picks, unless `UCMA_DESTROY` is `nowait`.
pub fn wait(id: &Id, call: &str, concerns: impl Fn(&Held) -> bool) {
    let Ok(mut locked) = id.lock() else { return };
    let issued = locked.state.unacknowledged.issued;
    let awaited = |events: &Unacknowledged| {
        events.held.iter().copied().find(|held| held.ticket.0 < issued && concerns(held))
    };
    if awaited(&locked.state.unacknowledged).is_none() || !should_wait() {
        return;
    }
    locked.state.unacknowledged.waiters += 1;
    (locked, _) = id
        .acknowledged
        .wait_timeout_while(locked, PATIENCE, |locked| awaited(&locked.state.unacknowledged).is_some())
        .unwrap_or_else(PoisonError::into_inner);
    if let Some(held) = awaited(&locked.state.unacknowledged) {
        report(id, call, held);
    }
    locked = id
        .acknowledged
        .wait_while(locked, |locked| awaited(&locked.state.unacknowledged).is_some())
        .unwrap_or_else(PoisonError::into_inner);
    locked.state.unacknowledged.waiters -= 1;
}

fn should_wait() -> bool {
    env::var_os("UCMA_DESTROY").is_none_or(|value| value != "nowait")
}

fn report(id: &Id, call: &str, held: Held) {
    let (event, thread) = (name_of(held.kind).to_string_lossy(), held.thread);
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
