//! The functions of libc through which a thread starts, waits, and learns of the time, of its host and of chance.
//!
//! A program that links this crate calls these in place of libc's. Each goes straight on to libc's own, unless
//! the calling thread is a simulated one. Callers keep to libc's rules, and the `unsafe` here rests on that alone.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::time::Duration;
use std::{mem, ptr, slice};

use libc::{addrinfo, clockid_t, epoll_event, nfds_t, pollfd, pthread_attr_t, pthread_t, sigset_t, timespec};
use nix::errno::Errno;
use nix::sys::epoll::EpollFlags;
use nix::sys::time::TimeSpec;
use ucma::internal::lock;

use super::interfaces;
use super::scheduler::Wait;
use super::seat::{Seat, current};
use crate::{leftovers, tokio_counters};

/// The real time for which a lock in a static is taken to be held by a thread outside the run.
const STATIC_PATIENCE: Duration = Duration::from_secs(2);
/// What `SystemTime` shows at the start of every run: the first moment of 2030, in UTC.
const REALTIME_ORIGIN: Duration = Duration::from_secs(1_893_456_000);

type Start = extern "C" fn(*mut c_void) -> *mut c_void;

/// Each body runs outside the simulation, so its own calls are real. With `None` it leaves the call to libc.
macro_rules! stand_ins {
    ($(fn $name:ident($seat:ident, $($argument:ident: $type:ty),* $(,)?) -> $output:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $output {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            // SAFETY: see the top of the file. libc's function has this signature.
            unsafe {
                current(|$seat| $body).flatten().unwrap_or_else(|| {
                    let next = next(&NEXT, concat!(stringify!($name), "\0"));
                    mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $output>(next)($($argument),*)
                })
            }
        }
    )*};
}

/// libc's function of that name, which ends in a NUL.
fn next(cache: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let mut function = cache.load(Ordering::Relaxed);
    if function.is_null() {
        // SAFETY: the name is a C string.
        function = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
        assert!(!function.is_null(), "ucma-sim needs a program that is linked dynamically to glibc");
        cache.store(function, Ordering::Relaxed);
    }
    function
}

/// In C it is variadic. On Linux, whole numbers are passed the same way to both kinds of function.
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    // SAFETY: see the top of the file.
    unsafe {
        let simulated = current(|seat| match number {
            libc::SYS_futex => futex(seat, a, b as c_int, c as u32, d as *const timespec),
            libc::SYS_epoll_pwait => Some(wait_on_epoll(seat, a as _, b as _, c as _, d as _).into()),
            _ => None,
        });
        simulated.flatten().unwrap_or_else(|| {
            type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;
            mem::transmute::<*mut c_void, Syscall>(next(&NEXT, "syscall\0"))(number, a, b, c, d, e, f)
        })
    }
}

stand_ins! {
    fn clock_gettime(seat, clock: clockid_t, time: *mut timespec) -> c_int {
        *time = *TimeSpec::from(origin(seat, clock)? + seat.read_clock()).as_ref();
        Some(0)
    }

    fn nanosleep(seat, time: *const timespec, left: *mut timespec) -> c_int {
        seat.wait(Wait::Nothing, after(seat, duration(time)));
        Some(0)
    }

    fn clock_nanosleep(seat, clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int {
        let (origin, time) = (origin(seat, clock)?, duration(time)?);
        let is_absolute = flags & libc::TIMER_ABSTIME != 0;
        seat.wait(Wait::Nothing, if is_absolute { Some(time.saturating_sub(origin)) } else { after(seat, Some(time)) });
        Some(0)
    }

    fn sched_yield(seat,) -> c_int {
        seat.spin();
        seat.give_way(Wait::Stall, Duration::from_micros(1));
        Some(0)
    }

    fn poll(seat, fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        Some(wait_on_descriptors(seat, fds, count, milliseconds(timeout)))
    }

    fn ppoll(seat, fds: *mut pollfd, count: nfds_t, timeout: *const timespec, signals: *const sigset_t) -> c_int {
        Some(wait_on_descriptors(seat, fds, count, duration(timeout)))
    }

    fn epoll_wait(seat, epoll: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int {
        Some(wait_on_epoll(seat, epoll, events, most, timeout))
    }

    fn pthread_create(
        seat,
        thread: *mut pthread_t,
        attributes: *const pthread_attr_t,
        start: Start,
        argument: *mut c_void,
    ) -> c_int {
        let child = seat.core.add_thread(seat.process);
        let id = child.id;
        let launch = Box::into_raw(Box::new(Launch { seat: child, start, argument }));
        let errno = libc::pthread_create(thread, attributes, run_thread, launch.cast());
        if errno == 0 {
            seat.core.with(|_, scheduler| scheduler.pthreads.insert(*thread, id));
        } else {
            drop(Box::from_raw(launch));
            seat.core.with(|_, scheduler| scheduler.finish(id));
        }
        Some(errno)
    }

    fn pthread_join(seat, thread: pthread_t, outcome: *mut *mut c_void) -> c_int {
        if let Some(id) = seat.core.with(|_, scheduler| scheduler.pthreads.get(&thread).copied()) {
            seat.wait(Wait::Exit(id), None);
        }
        None
    }

    fn getrandom(seat, bytes: *mut c_void, len: usize, flags: c_uint) -> isize {
        // These may be the keys for a seed that tokio is about to draw.
        tokio_counters::level();
        let mut rng = lock(&seat.rng);
        (0..len).for_each(|index| bytes.cast::<u8>().add(index).write(rng.u8(..)));
        Some(len as isize)
    }

    fn eventfd(_seat, count: c_uint, flags: c_int) -> c_int {
        Some(leftovers::mark(libc::eventfd(count, flags)))
    }

    fn epoll_create1(_seat, flags: c_int) -> c_int {
        Some(leftovers::mark(libc::epoll_create1(flags)))
    }

    fn getifaddrs(seat, list: *mut *mut libc::ifaddrs) -> c_int {
        *list = seat.core.with(|world, _| interfaces::list(world, seat.process));
        Some(if (*list).is_null() { -1 } else { 0 })
    }

    fn getaddrinfo(
        seat,
        name: *const c_char,
        service: *const c_char,
        hints: *const addrinfo,
        found: *mut *mut addrinfo,
    ) -> c_int {
        let name = CStr::from_ptr(name.as_ref()?).to_string_lossy();
        let ip = match seat.core.with(|world, _| world.look_up(&name)) {
            Some(ip) => ip.into(),
            None if name.eq_ignore_ascii_case("localhost") => std::net::Ipv4Addr::LOCALHOST.into(),
            None => match name.parse::<std::net::IpAddr>() {
                Ok(ip) => ip,
                Err(_) => return Some(libc::EAI_NONAME),
            },
        };
        // With a number, libc asks no name server.
        let number = CString::new(ip.to_string()).ok()?;
        Some(libc::getaddrinfo(number.as_ptr(), service, hints, found))
    }
}

struct Launch {
    seat: Seat,
    start: Start,
    argument: *mut c_void,
}

extern "C" fn run_thread(launch: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` has made the box for this thread.
    let Launch { seat, start, argument } = *unsafe { Box::from_raw(launch.cast()) };
    seat.occupy();
    start(argument)
}

/// What the clock showed at the start of the run, unless it measures something else than time.
fn origin(seat: &Seat, clock: clockid_t) -> Option<Duration> {
    use libc::*;
    match clock {
        CLOCK_REALTIME | CLOCK_REALTIME_COARSE => Some(REALTIME_ORIGIN),
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE | CLOCK_MONOTONIC_RAW | CLOCK_BOOTTIME => {
            Some(seat.core.monotonic_origin)
        }
        _ => None,
    }
}

unsafe fn duration(time: *const timespec) -> Option<Duration> {
    // SAFETY: it is null, or valid.
    unsafe { time.as_ref() }.map(|time| Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec as u32))
}

fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

fn after(seat: &Seat, timeout: Option<Duration>) -> Option<Duration> {
    seat.now().checked_add(timeout?)
}

/// Calls `look` until it finds something or fails, and waits for the descriptors in between.
fn wait_until_ready(
    seat: &Seat,
    descriptors: &[(c_int, EpollFlags)],
    timeout: Option<Duration>,
    look: impl Fn() -> c_int,
) -> c_int {
    let deadline = after(seat, timeout);
    if timeout == Some(Duration::ZERO) {
        seat.spin();
        seat.give_way(Wait::Stall, Duration::from_nanos(100));
    }
    loop {
        let count = look();
        if count != 0 || deadline.is_some_and(|deadline| deadline <= seat.now()) {
            return count;
        }
        seat.wait(Wait::Descriptors(descriptors.to_vec()), deadline);
    }
}

unsafe fn wait_on_descriptors(
    seat: &Seat,
    fds: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
) -> c_int {
    // SAFETY: there are that many.
    unsafe {
        let all = if count == 0 { &[] } else { slice::from_raw_parts(fds, count as usize) };
        let watch = |fd: &pollfd| (fd.fd, EpollFlags::from_bits_truncate(fd.events.into()));
        let descriptors: Vec<_> = all.iter().filter(|fd| fd.fd >= 0).map(watch).collect();
        wait_until_ready(seat, &descriptors, timeout, || libc::poll(fds, count, 0))
    }
}

unsafe fn wait_on_epoll(
    seat: &Seat,
    epoll: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
) -> c_int {
    // SAFETY: there is room for that many.
    let look = || unsafe { libc::epoll_wait(epoll, events, most, 0) };
    wait_until_ready(seat, &[(epoll, EpollFlags::EPOLLIN)], milliseconds(timeout), look)
}

unsafe fn futex(
    seat: &Seat,
    address: usize,
    operation: c_int,
    value: u32,
    timeout: *const timespec,
) -> Option<c_long> {
    let is_realtime = operation & libc::FUTEX_CLOCK_REALTIME != 0;
    let origin = if is_realtime { REALTIME_ORIGIN } else { seat.core.monotonic_origin };
    // SAFETY: the word is valid, and so is the timeout of a wait.
    unsafe {
        let deadline = match operation & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT => after(seat, duration(timeout)),
            libc::FUTEX_WAIT_BITSET => duration(timeout).map(|time| time.saturating_sub(origin)),
            libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET => {
                let woken = seat.core.with(|_, scheduler| scheduler.wake_futex(address, value as usize));
                // Threads outside the run may wait there too.
                let wake = libc::FUTEX_WAKE | operation & libc::FUTEX_PRIVATE_FLAG;
                return Some(woken as c_long + libc::syscall(libc::SYS_futex, address, wake, value).max(0));
            }
            _ => return None,
        };
        if AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(address)).load(Ordering::Relaxed) != value {
            Errno::EAGAIN.set();
            return Some(-1);
        }
        if deadline.is_none() && waits_for_outsider(seat, address, value) {
            return Some(0);
        }
        seat.wait(Wait::Futex { address, value }, deadline);
        if deadline.is_some_and(|deadline| deadline <= seat.now()) {
            Errno::ETIMEDOUT.set();
            return Some(-1);
        }
        Some(0)
    }
}

/// A lock in a static, such as that of standard output, is most likely held by another test. So it is waited for
/// in real time, of which the run knows nothing. Tells whether that has ended the wait.
unsafe fn waits_for_outsider(seat: &Seat, address: usize, value: u32) -> bool {
    // SAFETY: the word is valid, and `dladdr` only fills the struct.
    unsafe {
        let is_static = libc::dladdr(ptr::without_provenance(address), &mut mem::zeroed()) != 0;
        if !is_static || seat.core.with(|_, scheduler| scheduler.own_statics.contains(&address)) {
            return false;
        }
        let (wait, patience) = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, TimeSpec::from(STATIC_PATIENCE));
        let outcome = libc::syscall(libc::SYS_futex, address, wait, value, ptr::from_ref(patience.as_ref()));
        let has_ended = outcome == 0 || Errno::last() != Errno::ETIMEDOUT;
        if !has_ended {
            seat.core.with(|_, scheduler| scheduler.own_statics.insert(address));
        }
        has_ended
    }
}
