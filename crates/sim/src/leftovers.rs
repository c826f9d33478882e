//! Taking back the descriptors and the registered memory that killed threads still hold when a run ends.
//!
//! Their stacks and heap blocks stay, since a static may point there: parking_lot's table of sleepers does.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::RawFd;
use std::{fs, mem, ptr};

use nix::unistd::{SysconfVar, gettid, sysconf};

const F_SETOWN_EX: c_int = 15;
const F_GETOWN_EX: c_int = 16;
const F_OWNER_TID: c_int = 0;

/// What marks the descriptors of a run: the thread that supervises it, as their `struct f_owner_ex`.
///
/// That field is unused without `O_ASYNC`. It passes to duplicates and ends with the last close, so no list is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Mark {
    kind: c_int,
    thread: libc::pid_t,
}

thread_local! {
    static MARK: Cell<Option<Mark>> = const { Cell::new(None) };
}

impl Mark {
    /// For a run that the calling thread supervises.
    pub fn new() -> Self {
        Self { kind: F_OWNER_TID, thread: gettid().as_raw() }
    }

    /// Makes it the one that [`mark`] gives on the calling thread.
    pub fn adopt(self) {
        MARK.set(Some(self));
    }

    /// Closes all that bear it. The run must be over, and the simulator must have dropped its own.
    pub fn close_descriptors(self) {
        let open = fs::read_dir("/proc/self/fd").into_iter().flatten();
        for fd in open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<RawFd>().ok()) {
            let mut found = Self { kind: F_OWNER_TID, thread: 0 };
            // SAFETY: `fcntl` only fills the struct. Nothing leaves a run, so a marked descriptor's owner is dead.
            unsafe {
                if libc::fcntl(fd, F_GETOWN_EX, &raw mut found) == 0 && found == self {
                    libc::close(fd);
                }
            }
        }
    }
}

/// Marks a new descriptor as the calling thread's run's, and passes it on. So it does with a failure's -1.
pub fn mark(fd: RawFd) -> RawFd {
    if let Some(mark) = MARK.get().filter(|_| fd >= 0) {
        // SAFETY: it only reads the struct.
        unsafe { libc::fcntl(fd, F_SETOWN_EX, &raw const mark) };
    }
    fd
}

/// Halves the mappings that the calling thread will leave, of which a program may have only 65,530.
///
/// # Safety
/// It exits next, without libc's knowledge.
pub unsafe fn shed_guards() {
    // SAFETY: the calls fill structs, for which zeros are a value. Both ranges are this thread's alone.
    unsafe {
        let (none, mut for_signals) =
            (libc::stack_t { ss_flags: libc::SS_DISABLE, ..mem::zeroed() }, mem::zeroed());
        if libc::sigaltstack(&none, &mut for_signals) == 0 && for_signals.ss_flags == 0 {
            libc::munmap(for_signals.ss_sp, for_signals.ss_size);
        }
        let (mut attributes, mut stack, mut len, mut guard) = (mem::zeroed(), ptr::null_mut(), 0, 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut stack, &mut len);
            libc::pthread_attr_getguardsize(&attributes, &mut guard);
            libc::pthread_attr_destroy(&mut attributes);
            // With the stack's own rights, the guard becomes one mapping with it.
            libc::mprotect(stack.wrapping_byte_sub(guard), guard, libc::PROT_READ | libc::PROT_WRITE);
        }
    }
}

/// Frees the whole pages among those addresses. They stay mapped, and hold zeros.
///
/// # Safety
/// The memory is registered for a device to write, by a run that is over.
pub unsafe fn discard(addresses: Range<usize>) {
    let Ok(Some(page)) = sysconf(SysconfVar::PAGE_SIZE) else { return };
    let page = page as usize;
    let (start, end) = (addresses.start.next_multiple_of(page), addresses.end / page * page);
    if start < end {
        // SAFETY: the caller's promise.
        unsafe { libc::madvise(ptr::with_exposed_provenance_mut(start), end - start, libc::MADV_DONTNEED) };
    }
}
