//! Lets a signal interrupt a call that is made of several sleeps, as it would one system call.

use std::ffi::c_int;
use std::{mem, ptr};

use libc::sigset_t;

/// These come from the thread's own instructions. They never end a sleep, and kill if they are blocked.
const FAULTS: [c_int; 7] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGABRT, libc::SIGSYS];

/// The signals that the program has blocked in this thread.
pub struct Mask(pub sigset_t);

/// Runs `body` with signals blocked. It lets them in by sleeping under the mask that it is given.
///
/// A handler that ran between two sleeps would go unnoticed, and the call would sleep on. There is no
/// guard, because a thread that is cancelled in `body` must own nothing, and needs its mask no more.
pub fn held<T>(body: impl FnOnce(&Mask) -> T) -> T {
    // SAFETY: zeros are a valid set, and the calls touch only these two.
    let mask = unsafe {
        let (mut held, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut held);
        for fault in FAULTS {
            libc::sigdelset(&mut held, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut previous);
        Mask(previous)
    };
    let outcome = body(&mask);
    // SAFETY: the call only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask.0, ptr::null_mut()) };
    outcome
}

impl Mask {
    /// The kernel never restarts a poll, and does not say which signal ended it. So a call goes on only if
    /// every handler that can have run has `SA_RESTART`. A program with any other expects `EINTR` anyway.
    pub fn all_handlers_restart(&self) -> bool {
        (1..=libc::SIGRTMAX()).filter(|signal| !FAULTS.contains(signal)).all(|signal| {
            // SAFETY: zeros are a valid action, and the calls only store it and read the set.
            let (is_blocked, action) = unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                (libc::sigismember(&self.0, signal) == 1, action)
            };
            // A one-shot handler is gone once it has run, but its flags stay.
            let is_handled = ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                || action.sa_flags & libc::SA_RESETHAND != 0;
            is_blocked || !is_handled || action.sa_flags & libc::SA_RESTART != 0
        })
    }
}
