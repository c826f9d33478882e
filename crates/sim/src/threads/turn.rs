//! How a thread sleeps until it may run.

use std::backtrace::Backtrace;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, mpsc};
use std::{ptr, thread};

use ucma::internal::lock;

use crate::leftovers;

// What a thread is told.
const WAIT: u32 = 0;
const RUN: u32 = 1;
const SHOW_STACK: u32 = 2;
const DIE: u32 = 3;

/// Where a sleeping thread is.
pub struct Stack {
    pub thread_name: Option<String>,
    pub backtrace: Backtrace,
}

#[derive(Default)]
pub struct Turn {
    order: AtomicU32,
    asker: Mutex<Option<mpsc::Sender<Stack>>>,
}

impl Turn {
    pub fn give(&self) {
        self.tell(RUN);
    }

    pub fn kill(&self) {
        self.tell(DIE);
    }

    /// Only a thread itself can walk its stack, so this wakes it for that. It must not have the turn.
    pub fn stack(&self) -> Option<Stack> {
        let (asker, answer) = mpsc::channel();
        *lock(&self.asker) = Some(asker);
        self.tell(SHOW_STACK);
        answer.recv().ok()
    }

    /// Returns when the calling thread, whose turn this is, may run.
    pub fn take(&self) {
        loop {
            match self.order.swap(WAIT, Ordering::Acquire) {
                WAIT => self.futex(libc::FUTEX_WAIT, WAIT),
                RUN => return,
                SHOW_STACK => {
                    let thread_name = thread::current().name().map(String::from);
                    let stack = Stack { thread_name, backtrace: Backtrace::force_capture() };
                    let asker = lock(&self.asker).take();
                    asker.into_iter().zip([stack]).for_each(|(asker, stack)| drop(asker.send(stack)));
                }
                // A killed process runs no destructor.
                // SAFETY: libc is not told, so the stack is not freed, and all that borrows from it stays valid.
                _ => unsafe {
                    leftovers::shed_guards();
                    libc::syscall(libc::SYS_exit, 0);
                },
            }
        }
    }

    fn tell(&self, order: u32) {
        self.order.store(order, Ordering::Release);
        self.futex(libc::FUTEX_WAKE, 1);
    }

    fn futex(&self, operation: i32, value: u32) {
        // Not a private one: recent kernels keep those in a table that is sized for the CPUs, not the threads.
        let no_timeout = ptr::null::<libc::timespec>();
        // SAFETY: the word is alive. A wait that ends early is repeated.
        unsafe { libc::syscall(libc::SYS_futex, self.order.as_ptr(), operation, value, no_timeout) };
    }
}
