//! The real kernel behind the seam.

use std::fs::File;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use zerocopy::{FromZeros, IntoBytes};

use super::kernel::{fetch_one_by_one, one_by_one};
use super::{
    Call, CreateId, DestroyId, Errno, Exchange, GetEvent, Header, Kernel, MAX_FETCH, NO_HANDLE,
    PORT_SPACE_TCP, discovery,
};
use crate::{Error, Result};

/// How the device is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Fetches never block. Waits are on the device and an eventfd, so they can be ended.
    Nonblocking,
    /// The same, but never with `writev`, as on a kernel that fails the probe.
    Unbatched,
    /// As librdmacm opens it: a fetch blocks in the write, and there is no eventfd.
    Blocking,
}

/// One open descriptor of the device.
#[derive(Debug)]
pub struct Device {
    file: File,
    wakeup: Option<EventFd>,
    batches: bool,
}

impl Device {
    pub fn open(mode: Mode) -> Result<Self> {
        // Only success is remembered, so a probe that failed for lack of memory is repeated.
        static BATCHES: AtomicBool = AtomicBool::new(false);

        let file = discovery::open(mode != Mode::Blocking)?;
        let wakeup = (mode != Mode::Blocking)
            .then(|| EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK))
            .transpose()
            .map_err(|errno| Error::os(discovery::OPERATION, errno as i32))?;
        let mut device = Self { file, wakeup, batches: false };
        if mode != Mode::Unbatched && (BATCHES.load(Ordering::Relaxed) || device.probe_batching()) {
            BATCHES.store(true, Ordering::Relaxed);
            device.batches = true;
        }
        Ok(device)
    }

    /// Whether a batch is one system call.
    pub fn batches(&self) -> bool {
        self.batches
    }

    /// `writev` runs one command per iovec, and reads each only in its turn, because the driver has
    /// no vectored write of its own. Nothing promises that, so try it on a throwaway id.
    fn probe_batching(&self) -> bool {
        const UNTOUCHED: u32 = u32::MAX;
        let mut create = Exchange::new(CreateId { ps: PORT_SPACE_TCP, ..FromZeros::new_zeroed() });
        let mut destroy = Exchange::new(DestroyId { id: NO_HANDLE, ..FromZeros::new_zeroed() });
        destroy.reply = UNTOUCHED;
        let linked = destroy.call().with_previous_handle(offset_of!(DestroyId, id));
        let outcome = self.write_batch(&mut [create.call(), linked]);
        let works = outcome == Ok(2) && destroy.reply != UNTOUCHED;
        if !works && outcome.is_ok() {
            let mut destroy = Exchange::new(DestroyId { id: create.reply, ..FromZeros::new_zeroed() });
            let _ = self.execute(&mut destroy.call());
        }
        works
    }

    /// Takes no more than [`MAX_FETCH`] calls.
    #[inline(always)]
    pub(super) fn write_batch(&self, calls: &mut [Call<'_>]) -> Result<usize, Errno> {
        let mut vectors = [MaybeUninit::uninit(); MAX_FETCH];
        let vectors = &mut vectors[..calls.len()];
        // Backwards, so that each message is complete before any pointer into it is taken.
        let mut next_handle = None;
        for (call, vector) in calls.iter_mut().zip(&mut *vectors).rev() {
            let message = vector.write(complete(call, next_handle)).iov_base;
            next_handle =
                call.linked_handle.map(|at| message.wrapping_byte_add(size_of::<Header>() + at).cast());
        }
        // SAFETY: each vector is a completed call, and `calls` borrows all that they lead to.
        let mut written = unsafe { self.write_vectors(vectors) }?;

        let (mut done, mut previous_reply): (_, &mut [u8]) = (0, &mut []);
        for call in calls {
            if let Some(at) = call.linked_handle {
                previous_reply.copy_from_slice(call.field::<u32>(at));
            }
            let Some(rest) = written.checked_sub(call.message.len()) else { break };
            (done, written, previous_reply) = (done + 1, rest, &mut *call.reply);
        }
        Ok(done)
    }

    /// # Safety
    /// Each vector comes from [`complete`], for a call whose memory is still borrowed.
    #[inline]
    unsafe fn write_vectors(&self, vectors: &[MaybeUninit<libc::iovec>]) -> Result<usize, Errno> {
        // SAFETY: the vectors cover messages. Each pointer in a message leads to borrowed memory of the
        // size that the header or the request declares.
        let written =
            unsafe { libc::writev(self.file.as_raw_fd(), vectors.as_ptr().cast(), vectors.len() as i32) };
        usize::try_from(written).map_err(|_| nix::errno::Errno::last_raw())
    }
}

/// Points the request at its payload, or at where its reply goes: `handle`, or its own buffer.
#[inline(always)]
fn complete(call: &mut Call<'_>, handle: Option<*mut u8>) -> libc::iovec {
    if let Some(offset) = call.pointer {
        let target = match (call.payload, handle) {
            (Some(payload), _) => payload.as_ptr(),
            (None, Some(handle)) => {
                assert!(call.reply.len() == size_of::<u32>(), "only a handle can be linked");
                handle
            }
            (None, None) => call.reply.as_mut_ptr(),
        };
        call.field::<u64>(offset).copy_from_slice((target.expose_provenance() as u64).as_bytes());
    }
    libc::iovec { iov_base: call.message.as_mut_ptr().cast(), iov_len: call.message.len() }
}

impl Kernel for Device {
    #[inline(always)]
    fn execute(&self, call: &mut Call<'_>) -> Result<(), Errno> {
        let message = complete(call, None);
        // SAFETY: the message is readable, and its pointer leads to memory that `call` borrows, of
        // the size that the header or the request declares.
        let written = unsafe { libc::write(self.file.as_raw_fd(), message.iov_base, message.iov_len) };
        match usize::try_from(written) {
            Ok(written) if written == message.iov_len => Ok(()),
            Ok(_) => Err(libc::ENODATA),
            Err(_) => Err(nix::errno::Errno::last_raw()),
        }
    }

    fn execute_batch(&self, calls: &mut [Call<'_>]) -> Result<usize, Errno> {
        match calls.len() {
            2..=MAX_FETCH if self.batches => self.write_batch(calls),
            _ => one_by_one(self, calls),
        }
    }

    fn fetch(&self, slots: &mut [Exchange<GetEvent>]) -> Result<usize, Errno> {
        let mut vectors = [MaybeUninit::uninit(); MAX_FETCH];
        let Some(vectors) = vectors.get_mut(..slots.len()).filter(|_| self.batches) else {
            return fetch_one_by_one(self, slots);
        };
        for (slot, vector) in slots.iter_mut().zip(&mut *vectors) {
            vector.write(complete(&mut slot.call(), None));
        }
        // SAFETY: each vector is a completed call, and `slots` borrows all that they lead to.
        let written = unsafe { self.write_vectors(vectors) }?;
        Ok(written / (size_of::<Header>() + size_of::<GetEvent>()))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<(), Errno> {
        let wakeup = self.wakeup.as_ref().map_or(self.file.as_fd(), AsFd::as_fd);
        let mut fds = [self.file.as_fd(), wakeup].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        crate::deadline::poll(&mut fds, timeout)
    }

    fn wake(&self) {
        if let Some(wakeup) = &self.wakeup {
            // It can only fail when the counter is full, and then it is readable already.
            let _ = wakeup.write(1);
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
