//! Finishing what was sent when the process exits. No kernel does that for RDMA.
//!
//! The exiting thread may be in a signal handler, and hold any lock. So it only raises a flag and waits, for as
//! long as the reactors' threads show signs of life. They do the work.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::timers::Timers;
use crate::process::ProcessLocal;
use crate::sync::lock;

/// How long the reactors may be stuck before the exit goes on without them.
const STALL: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Exit {
    has_begun: AtomicBool,
    /// The reactors that have yet to finish, and how to wake each.
    unfinished: AtomicUsize,
    reactors: Mutex<Vec<Weak<Timers>>>,
    heartbeats: AtomicUsize,
}

static EXIT: ProcessLocal<Exit> = ProcessLocal::new();
static IS_NEEDED: AtomicBool = AtomicBool::new(false);
static IS_PANIC: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

/// Unlike a function given to `atexit`, this runs after the program's own handlers, which may still send.
#[used]
#[unsafe(link_section = ".fini_array")]
static HOOK: extern "C" fn() = finish;

/// Whether the process is exiting with the status that Rust gives it when `main` panics.
pub fn is_exit_a_panic() -> bool {
    IS_PANIC.load(SeqCst)
}

/// Only glibc tells an exit handler the status.
#[cfg(target_env = "gnu")]
fn learn_status_at_exit() {
    use std::ffi::{c_int, c_void};
    type Handler = extern "C" fn(*mut c_void, c_int);
    unsafe extern "C" {
        static __dso_handle: u8;
        fn __cxa_atexit(handler: Handler, argument: *mut c_void, object: *const u8) -> c_int;
    }
    extern "C" fn note(_: *mut c_void, status: c_int) {
        IS_PANIC.store(status == 101, SeqCst);
    }
    // SAFETY: the handle ties the handler to this object, so it is not called once that is unloaded.
    unsafe { __cxa_atexit(note, std::ptr::null_mut(), &raw const __dso_handle) };
}

extern "C" fn finish() {
    if !IS_NEEDED.load(SeqCst) {
        return;
    }
    let exit = EXIT.get();
    IS_EXITING.set(true);
    exit.has_begun.store(true, SeqCst);
    let (mut heartbeats, mut last_sign, mut are_woken) = (0, Instant::now(), false);
    while exit.unfinished.load(SeqCst) > 0 && last_sign.elapsed() < STALL {
        if !are_woken && let Ok(reactors) = exit.reactors.try_lock() {
            reactors.iter().filter_map(Weak::upgrade).for_each(|timers| timers.notifier.notify());
            are_woken = true;
        }
        thread::sleep(Duration::from_micros(200));
        if std::mem::replace(&mut heartbeats, exit.heartbeats.load(SeqCst)) != heartbeats {
            last_sign = Instant::now();
        }
    }
}

/// Holds up an exit until it is dropped. A reactor's thread has one.
pub struct Delay(&'static Exit);

impl Delay {
    pub fn new(timers: &Arc<Timers>) -> Self {
        // Makes the linker keep the hook.
        std::hint::black_box(&HOOK);
        let exit = EXIT.get();
        if !IS_NEEDED.swap(true, SeqCst) {
            #[cfg(target_env = "gnu")]
            learn_status_at_exit();
        }
        exit.unfinished.fetch_add(1, SeqCst);
        let mut reactors = lock(&exit.reactors);
        reactors.retain(|timers| timers.strong_count() > 0);
        reactors.push(Arc::downgrade(timers));
        Self(exit)
    }

    /// Whether the process is exiting. Asking counts as a sign of life.
    pub fn is_awaited(&self) -> bool {
        self.0.heartbeats.fetch_add(1, SeqCst);
        self.0.has_begun.load(SeqCst)
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        self.0.unfinished.fetch_sub(1, SeqCst);
    }
}

/// Holds back a thread that is about to report an error while the process exits. The exit has closed its
/// connection, and its complaint would be false.
#[cold]
pub fn yield_to_exit() {
    let exit = EXIT.get();
    if exit.has_begun.load(SeqCst) && !IS_EXITING.get() {
        while exit.unfinished.load(SeqCst) > 0 {
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_secs(1));
    }
}
