//! libibverbs as C sees it: its types, and its functions, found at run time.
//!
//! The types are bindgen's output, checked in. The `-sys` crates need a C compiler, a build of rdma-core or librdmacm.
//! This way the crate builds with cargo alone, claims no `links` key that could clash with another RDMA crate, and
//! starts on a machine without RDMA. A test has the C compiler compare every size, offset and constant with the
//! system's `<infiniband/verbs.h>`.

#[allow(dead_code, non_camel_case_types, clippy::all)]
mod bindings;
#[cfg(test)]
mod layout_tests;
mod library;

pub use bindings::*;
pub use library::Library;

/// A C struct that we build field by field, starting from zeros.
///
/// # Safety
/// All-zero bytes must be a value of the type.
pub unsafe trait Zeroed: Sized {
    #[inline]
    fn zeroed() -> Self {
        // SAFETY: the implementor's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! zeroed {
    ($($name:ty),*) => {
        // SAFETY: these hold only integers and raw pointers.
        $(unsafe impl Zeroed for $name {})*
    };
}
zeroed!(ibv_ah_attr, ibv_async_event, ibv_device_attr, ibv_ece, ibv_gid, ibv_port_attr);
zeroed!(ibv_qp_attr, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_srq_attr, ibv_wc);

/// An object of libibverbs. Whoever holds one destroys it, once, when dropped.
pub struct Handle<T>(std::ptr::NonNull<T>);

// SAFETY: libibverbs and its providers lock their objects, so any thread may call on them.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what a constructor has just returned, or the errno that it left.
    pub fn new(pointer: *mut T) -> Result<Self, i32> {
        std::ptr::NonNull::new(pointer).map(Self).ok_or_else(errno)
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

pub fn errno() -> i32 {
    nix::errno::Errno::last_raw()
}

/// Reads a return code. Providers variously return an errno, its negative, or -1 with `errno` set.
#[inline]
pub fn check(code: std::ffi::c_int) -> Result<(), i32> {
    match code {
        0 => Ok(()),
        -1 => Err(errno()),
        _ => Err(code.saturating_abs()),
    }
}

/// How far the device has let go of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Teardown {
    Done,
    /// The device is being taken away. The kernel starts to answer EIO first and then destroys the
    /// objects, so for a moment the device may still write.
    Underway,
    Failed,
}

impl Teardown {
    /// Reads what destroying the object returned.
    pub fn of(code: std::ffi::c_int) -> Self {
        match check(code) {
            Ok(()) => Self::Done,
            Err(libc::EIO) => Self::Underway,
            Err(_) => Self::Failed,
        }
    }
}
