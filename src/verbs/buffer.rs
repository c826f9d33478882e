//! Registered memory with one owner.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use super::registration::{REGISTER, Registration, Use};
use super::{ProtectionDomain, RegisterError, sys};
use crate::{Error, ErrorKind, Result};

/// Buffers of one registration start this far apart at least, so that none share a cache line.
const ALIGNMENT: usize = 64;

/// No peer gets any access.
const ACCESS: u32 = sys::IBV_ACCESS_LOCAL_WRITE;

/// Registered memory that no peer can reach, used like a `Vec<u8>` that cannot grow past its capacity.
///
/// A send transmits its [length](slice::len). A receive may fill its whole [capacity](Self::capacity),
/// and sets the length. It moves into a post, so it cannot be touched while the device has it:
///
/// ```compile_fail,E0382
/// # use ucma::verbs::*;
/// fn misuse(qp: &QueuePair, mut buffer: Buffer) {
///     let _ = qp.post(Work::send(buffer));
///     buffer[0] = 1;
/// }
/// ```
///
/// Nor can a slice of it outlive the post:
///
/// ```compile_fail,E0505
/// # use ucma::verbs::*;
/// fn misuse(qp: &QueuePair, buffer: Buffer) -> u8 {
///     let bytes = &buffer[..];
///     let _ = qp.post_receive(0, buffer);
///     bytes[0]
/// }
/// ```
#[doc(alias = "ibv_mr")]
pub struct Buffer {
    registration: Arc<Registration>,
    /// The first of `capacity` initialised bytes that no other buffer covers.
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
}

// SAFETY: a buffer owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The largest capacity: 2 GiB, the longest message that RDMA carries.
    pub const MAX_CAPACITY: usize = 1 << 31;

    /// An empty buffer with a registration of its own.
    ///
    /// Registering is slow and pins whole pages. Reuse buffers, and make small ones with
    /// [`many`](Self::many).
    #[doc(alias = "ibv_reg_mr", alias = "rdma_reg_msgs", alias = "rdma_dereg_mr")]
    pub fn new(pd: &ProtectionDomain, capacity: usize) -> Result<Self> {
        let capacity = Self::check_capacity(capacity)?;
        let registration = Arc::new(Registration::allocate(pd, capacity as usize, ACCESS, Use::Buffer)?);
        Ok(Self { start: registration.start, registration, len: 0, capacity })
    }

    /// `count` empty buffers that share one registration, which lasts until all are dropped.
    pub fn many(pd: &ProtectionDomain, count: usize, capacity: usize) -> Result<Vec<Self>> {
        let capacity = Self::check_capacity(capacity)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let stride = (capacity as usize).next_multiple_of(ALIGNMENT);
        let registration =
            Arc::new(Registration::allocate(pd, stride.saturating_mul(count), ACCESS, Use::Buffer)?);
        let carve = |index: usize| Self {
            // SAFETY: the registration is `count` strides long.
            start: unsafe { registration.start.add(index * stride) },
            registration: Arc::clone(&registration),
            len: 0,
            capacity,
        };
        Ok((0..count).map(carve).collect())
    }

    /// Takes over `memory`, registers it once, and cuts it into full buffers of `capacity` bytes. The last may be
    /// shorter.
    ///
    /// It can be a `Vec<u8>`, a boxed slice, a mapping of huge pages, or anything else that lends its bytes. It is
    /// dropped with the last buffer, unless [`into_inner`](Self::into_inner) takes it back.
    ///
    /// ```no_run
    /// # use ucma::verbs::*;
    /// # fn example(pd: &ProtectionDomain) -> ucma::Result<()> {
    /// let mut blocks = Buffer::register(pd, vec![0u8; 1 << 20], 16 << 10)?;
    /// assert_eq!(blocks.len(), 64);
    /// // Post them and collect them. Then:
    /// let last = blocks.pop().expect("there are 64");
    /// drop(blocks);
    /// let memory: Vec<u8> = last.into_inner().expect("no other buffer is left");
    /// # Ok(()) }
    /// ```
    pub fn register<M>(
        pd: &ProtectionDomain,
        memory: M,
        capacity: usize,
    ) -> Result<Vec<Self>, RegisterError<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let locate = |memory: &mut M| Self::check_capacity(capacity).map(|_| NonNull::from(memory.as_mut()));
        // SAFETY: the bytes are borrowed from the owner, and so are valid and ours alone until that is used again.
        let registration = Arc::new(unsafe { Registration::adopt(pd, memory, ACCESS, locate) }?);
        let cut = |offset: usize| {
            let len = capacity.min(registration.len - offset) as u32;
            // SAFETY: the offset is within the registration.
            let start = unsafe { registration.start.add(offset) };
            Self { registration: Arc::clone(&registration), start, len, capacity: len }
        };
        Ok((0..registration.len).step_by(capacity).map(cut).collect())
    }

    /// A buffer with the contents and the capacity of `bytes`, up to [`MAX_CAPACITY`](Self::MAX_CAPACITY).
    ///
    /// If that cannot be registered, it holds the bytes all the same, and posts refuse it.
    pub(crate) fn from_vec(pd: &ProtectionDomain, mut bytes: Vec<u8>) -> Self {
        let capacity = bytes.capacity().clamp(1, Self::MAX_CAPACITY);
        let len = bytes.len().min(capacity) as u32;
        bytes.resize(capacity, 0);
        // SAFETY: the bytes are borrowed from the vector, and so are valid and ours alone until that is used again.
        let registration =
            unsafe { Registration::adopt(pd, bytes, ACCESS, |bytes| Ok(NonNull::from(&mut bytes[..]))) }
                .unwrap_or_else(|refused| Registration::stand_in(pd, refused.into_parts().1));
        Self {
            start: registration.start,
            registration: Arc::new(registration),
            len,
            capacity: capacity as u32,
        }
    }

    /// Deregisters the memory that [`register`](Self::register) took over, and gives all of it back.
    ///
    /// Gives the buffer instead if another of that memory is left, if the memory is not an `M`, or if the device
    /// was removed.
    pub fn into_inner<M: 'static>(mut self) -> Result<M, Self> {
        // SAFETY: this is the only view, and is dropped if the memory comes back.
        let memory = Arc::get_mut(&mut self.registration).and_then(|only| unsafe { only.give_back() });
        memory.ok_or(self)
    }

    /// Cuts it in two, with no copy. This keeps the first `at` bytes of the capacity, and the result has the rest.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        if !(1..self.capacity()).contains(&at) {
            let cause = format!("a cut at {at} would leave one part of its {} bytes empty", self.capacity);
            return Err(Error::new(ErrorKind::InvalidInput, "split the buffer", cause));
        }
        let at = at as u32;
        let rest = Self {
            registration: Arc::clone(&self.registration),
            // SAFETY: the cut is within the capacity.
            start: unsafe { self.start.add(at as usize) },
            len: self.len.saturating_sub(at),
            capacity: self.capacity - at,
        };
        (self.len, self.capacity) = (self.len.min(at), at);
        Ok(rest)
    }

    fn check_capacity(capacity: usize) -> Result<u32> {
        if (1..=Self::MAX_CAPACITY).contains(&capacity) {
            return Ok(capacity as u32);
        }
        let cause = format!("a buffer holds 1 to {} bytes, not {capacity}", Self::MAX_CAPACITY);
        Err(Error::new(ErrorKind::InvalidInput, REGISTER, cause))
    }

    /// The most bytes that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets the length without writing. Bytes that come into view hold what they last held: at
    /// first zeros, later perhaps part of an earlier message.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(self.too_small(len));
        }
        self.len = len as u32;
        Ok(())
    }

    /// Appends `bytes`. If they do not fit, nothing changes.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.len();
        self.set_len(end.saturating_add(bytes.len()))?;
        self[end..].copy_from_slice(bytes);
        Ok(())
    }

    /// Shortens it to `len` bytes, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len().min(len) as u32;
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The domain whose queue pairs can use it.
    #[inline]
    pub fn protection_domain(&self) -> &ProtectionDomain {
        &self.registration.pd
    }

    #[cold]
    fn too_small(&self, len: usize) -> Error {
        let cause = format!("{len} bytes do not fit its capacity of {}", self.capacity);
        Error::new(ErrorKind::TooLarge, "fill the buffer", cause)
    }

    /// Its registration and where it starts. This makes no reference to the bytes.
    #[inline]
    pub(super) fn location(&self) -> (&Registration, NonNull<u8>) {
        (&self.registration, self.start)
    }

    #[inline]
    pub(super) fn into_registration(self) -> Arc<Registration> {
        self.registration
    }

    /// Records what the device wrote. Its count is not trusted.
    #[inline]
    pub(super) fn set_filled(&mut self, len: u32) {
        self.len = len.min(self.capacity);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone. The device writes them only while the
        // buffer is posted, and the registration allows no remote access.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}
