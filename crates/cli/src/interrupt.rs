//! Ctrl-C and SIGTERM. The first asks the command to wind up; the second ends the process.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;
use std::{io, process, thread};

use nix::sys::signal::{SigSet, Signal};
use ucma::net::Connection;

use crate::failure::{Exit, Failure, Result};

type Action = Box<dyn FnOnce() + Send>;

static HAS_COME: AtomicBool = AtomicBool::new(false);
static ACTIONS: Mutex<BTreeMap<u64, Action>> = Mutex::new(BTreeMap::new());

/// Call it before any other thread starts, since threads inherit the signal mask.
pub fn catch() -> Result {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block().map_err(io::Error::from)?;
    thread::Builder::new().spawn(move || {
        let _ = signals.wait();
        HAS_COME.store(true, Ordering::SeqCst);
        let waiting = std::mem::take(&mut *actions());
        waiting.into_values().for_each(start);
        let _ = signals.wait();
        process::exit(Exit::Interrupted as i32);
    })?;
    Ok(())
}

pub fn has_come() -> bool {
    HAS_COME.load(Ordering::SeqCst)
}

/// An error that follows the interrupt is of our own making: it closed the connection.
pub fn explain(failure: Failure) -> Failure {
    if has_come() && failure.exit != Exit::Data { Failure::interrupted() } else { failure }
}

/// Withdraws an action when dropped.
#[must_use]
pub struct Guard(u64);

impl Drop for Guard {
    fn drop(&mut self) {
        let _withdrawn = actions().remove(&self.0);
    }
}

/// Runs `action` when the interrupt comes, or now if it has.
pub fn then(action: impl FnOnce() + Send + 'static) -> Guard {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let key = NEXT.fetch_add(1, Ordering::Relaxed);
    let mut actions = actions();
    if has_come() {
        start(Box::new(action));
    } else {
        actions.insert(key, Box::new(action));
    }
    Guard(key)
}

/// Closes the connection `grace` after the interrupt, which ends any wait for a silent peer.
pub fn close_after(grace: Duration, connection: &Arc<Connection>) -> Guard {
    let connection = Arc::downgrade(connection);
    then(move || {
        thread::sleep(grace);
        let _ = connection.upgrade().map(|connection| connection.close());
    })
}

/// Sleeps, unless interrupted.
pub fn sleep(time: Duration) {
    if !time.is_zero() {
        let (wake, woken) = mpsc::channel::<()>();
        let _guard = then(move || drop(wake));
        let _ = woken.recv_timeout(time);
    }
}

/// Waits for `work`, which cannot be cancelled, or leaves it behind when interrupted.
pub fn abandonable<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (finish, outcome) = mpsc::channel();
    let give_up = finish.clone();
    let _guard = then(move || drop(give_up.send(None)));
    thread::Builder::new().spawn(move || drop(finish.send(Some(work()))))?;
    outcome.recv().ok().flatten().ok_or_else(Failure::interrupted)
}

/// Each on a thread of its own, because a close can take seconds.
fn start(action: Action) {
    let _ = thread::Builder::new().spawn(action);
}

fn actions() -> MutexGuard<'static, BTreeMap<u64, Action>> {
    ucma::internal::lock(&ACTIONS)
}
