//! The way in and out of every exported function: errno, and thread cancellation.
//!
//! A cancelled thread runs none of our destructors, so it would leave locks held and objects leaked.
//! Cancellation is therefore off inside the library, except where it waits and owns nothing.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ucma::ErrorKind;
pub use ucma::internal::lock;

/// All that C is told of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Where a function puts its result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub const INVALID: Errno = Errno(libc::EINVAL);

impl Errno {
    pub fn last() -> Self {
        // Some providers fail without saying why.
        Self(Some(ucma::internal::sys::errno()).filter(|&errno| errno > 0).unwrap_or(libc::ENOMEM))
    }

    pub fn set(self) {
        // SAFETY: the C library gives each thread a valid errno.
        unsafe { *libc::__errno_location() = self.0 }
    }

    pub fn is_exhaustion(self) -> bool {
        matches!(self.0, libc::EMFILE | libc::ENFILE | libc::ENOMEM)
    }
}

impl From<ucma::Error> for Errno {
    fn from(error: ucma::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(match error.kind() {
            ErrorKind::NoDevice | ErrorKind::NotInstalled => libc::ENODEV,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            _ => libc::EINVAL,
        }))
    }
}

/// Runs the body of a function that returns `failure` and sets errno when it fails.
pub fn returning<T>(failure: T, body: impl FnOnce(Caller) -> Result<T>) -> T {
    let caller = Caller { cancel_state: set_cancel_state(CANCEL_DISABLE) };
    let outcome = body(caller);
    set_cancel_state(caller.cancel_state);
    outcome.unwrap_or_else(|errno| {
        errno.set();
        failure
    })
}

/// Runs the body of a function that returns 0, or -1 with errno set.
pub fn status(body: impl FnOnce(Caller) -> Result<()>) -> c_int {
    returning(-1, |caller| body(caller).map(|()| 0))
}

/// [`status`], for a body that reaches no cancellation point before its first wait, or none at all. Turning
/// cancellation off and on again would be a good part of what such a call costs.
pub fn status_from_wait(body: impl FnOnce(&mut Waiter) -> Result<()>) -> c_int {
    let mut waiter = Waiter(None);
    let outcome = body(&mut waiter);
    if let Some(caller) = waiter.0 {
        set_cancel_state(caller.cancel_state);
    }
    outcome.map_or_else(
        |errno| {
            errno.set();
            -1
        },
        |()| 0,
    )
}

/// Runs the body of a function that returns nothing.
pub fn void(body: impl FnOnce()) {
    returning((), |_| {
        body();
        Ok(())
    });
}

/// The calling thread, as it was when it entered the library.
#[derive(Clone, Copy)]
pub struct Caller {
    cancel_state: c_int,
}

impl Caller {
    /// Runs a wait during which the thread may be cancelled. No frame of ours may hold a lock or a
    /// value with a destructor meanwhile: see [`keeping`].
    pub fn cancellable<T>(self, wait: impl FnOnce() -> T) -> T {
        set_cancel_state(self.cancel_state);
        let outcome = wait();
        set_cancel_state(CANCEL_DISABLE);
        outcome
    }
}

/// A [`Caller`] whose cancellation may still be as the program has it.
pub struct Waiter(Option<Caller>);

impl Waiter {
    /// As [`Caller::cancellable`]. Cancellation is off afterwards.
    pub fn cancellable<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        if let Some(caller) = self.0 {
            set_cancel_state(caller.cancel_state);
        }
        let outcome = wait();
        self.0 = Some(Caller { cancel_state: set_cancel_state(CANCEL_DISABLE) });
        outcome
    }
}

impl From<Caller> for Waiter {
    fn from(caller: Caller) -> Self {
        Self(Some(caller))
    }
}

const CANCEL_DISABLE: c_int = 1;

fn set_cancel_state(state: c_int) -> c_int {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    }
    let mut previous = MaybeUninit::uninit();
    // SAFETY: the state is one of the two valid ones, so the call succeeds and stores the previous.
    unsafe {
        pthread_setcancelstate(state, previous.as_mut_ptr());
        previous.assume_init()
    }
}

/// Lends `value` to `body` while the thread, rather than this frame, owns it. If the thread is
/// cancelled in `body`, its exit releases the value.
pub fn keeping<T: Any, R>(value: Arc<T>, body: impl FnOnce(&T) -> R) -> R {
    thread_local! {
        static KEPT: RefCell<Vec<Arc<dyn Any>>> = const { RefCell::new(Vec::new()) };
    }
    let (pointer, mut value) = (Arc::as_ptr(&value), Some(value));
    // This fails in a thread's last destructors, where the frame has to remain the owner.
    let kept = KEPT.try_with(|kept| {
        let mut kept = kept.borrow_mut();
        if let Some(value) = value.take() {
            kept.push(value);
        }
    });
    // SAFETY: the list or `value` holds a reference until after this call.
    let outcome = body(unsafe { &*pointer });
    if kept.is_ok() {
        drop(KEPT.with_borrow_mut(Vec::pop));
    }
    outcome
}

/// The caller's bytes. A null pointer stands for none.
///
/// # Safety
/// `pointer` is null, or leads to `length` bytes that outlive `'a`.
pub unsafe fn bytes<'a, T>(pointer: *const T, length: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if pointer.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(pointer.cast(), length) } }
}
