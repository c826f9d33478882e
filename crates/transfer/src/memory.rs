//! Registered memory, and the blocks that it is used in.

use std::any::TypeId;
use std::fmt;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapMut;
use ucma::{Error, ErrorKind, Result};

use crate::endpoint::Endpoint;
use crate::error::{ErrorWith, exhausted};
use crate::registry::{Backing, Owner, Pinned, REGISTER};
use crate::signal::lock;

const TAKE: &str = "take the block";

/// Bytes that are registered with all the devices of an [`Endpoint`], for all its sessions.
///
/// **Every peer of that endpoint can read all of it**, for as long as it or one of its blocks exists. None can write
/// it. It counts against `ulimit -l` once for each device. Registering is slow and blocks the thread, so make a few
/// large ones at the start. Clones are handles to the same memory.
#[derive(Clone)]
pub struct Memory {
    pinned: Arc<Pinned>,
    owner_type: Option<TypeId>,
}

#[expect(clippy::len_without_is_empty, reason = "memory is never empty")]
impl Memory {
    /// `len` zero bytes, starting at a page boundary.
    pub fn new(endpoint: &Endpoint, len: usize) -> Result<Self> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, REGISTER, "its length is 0"));
        }
        let mut pages = MmapMut::map_anon(len).map_err(|error| exhausted(REGISTER, error))?;
        // A fork would copy pinned pages, or before Linux 5.12 part the parent from them. A child sees zeros instead.
        // SAFETY: the range is the mapping just made.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_WIPEONFORK) };
        Ok(Self { owner_type: None, ..Self::register(endpoint, pages)? })
    }

    /// Takes over `memory`, and registers it where it is. It can be a `Vec<u8>`, a mapping of huge pages, or anything
    /// else that lends its bytes.
    pub fn register<M>(endpoint: &Endpoint, memory: M) -> Result<Self, ErrorWith<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let (owner, bytes) = Owner::new(memory);
        match endpoint.pin(Backing::Mapped(bytes), Some(owner)) {
            Ok(pinned) => Ok(Self { pinned, owner_type: Some(TypeId::of::<M>()) }),
            Err(ErrorWith { error, value }) => {
                // SAFETY: it was made of an `M` just now.
                Err(ErrorWith { error, value: unsafe { value.expect("it had an owner").into_inner() } })
            }
        }
    }

    /// Registers `len` bytes from `offset` of a dma-buf, which is how a GPU exports its memory.
    ///
    /// Its blocks are empty as slices. On iWARP, peers can also write it. The descriptor may be closed afterwards.
    #[doc(alias = "GPUDirect")]
    pub fn from_dma_buf(endpoint: &Endpoint, dma_buf: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let fd = dma_buf.as_fd().try_clone_to_owned().map_err(|error| exhausted(REGISTER, error))?;
        Ok(Self { pinned: endpoint.pin(Backing::DmaBuf { fd, offset, len }, None)?, owner_type: None })
    }

    /// Deregisters what [`register`](Self::register) took over, and gives it back. Gives the handle instead if that is
    /// not an `M`, or if a clone or a block is left.
    pub fn into_inner<M: 'static>(self) -> Result<M, Self> {
        let owner_type = self.owner_type;
        if owner_type != Some(TypeId::of::<M>()) {
            return Err(self);
        }
        let owner = Arc::try_unwrap(self.pinned).map_err(|pinned| Self { pinned, owner_type })?.owner;
        // SAFETY: the type was checked.
        Ok(unsafe { owner.expect("it has an owner's type").into_inner() })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.pinned.backing.len()
    }

    /// Takes a range of it. Fails with [`InvalidState`](ErrorKind::InvalidState) while another block has any of those
    /// bytes, so no two transfers can land on each other.
    pub fn block(&self, range: impl RangeBounds<usize>) -> Result<Block> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            let cause = format!("{start}..{end} is not within the memory's {} bytes", self.len());
            return Err(Error::new(ErrorKind::InvalidInput, TAKE, cause));
        }
        if start < end {
            let mut lent = lock(&self.pinned.lent);
            if let Some((from, to)) = lent.range(..end).next_back().filter(|&(_, &to)| to > start) {
                let cause = format!("{start}..{end} overlaps the block {from}..{to}, which is in use");
                return Err(Error::new(ErrorKind::InvalidState, TAKE, cause));
            }
            lent.insert(start, end);
        }
        Ok(Block { pinned: Arc::clone(&self.pinned), range: start..end })
    }

    /// Takes all of it, as blocks of `len` bytes. The last may be shorter.
    pub fn blocks(&self, len: usize) -> Result<Vec<Block>> {
        if len == 0 {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                TAKE,
                "memory cannot be cut into blocks of 0 bytes",
            ));
        }
        (0..self.len())
            .step_by(len)
            .map(|at| self.block(at..self.len().min(at.saturating_add(len))))
            .collect()
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A range of a [`Memory`] that has one owner, and is used as a slice. Dropping it frees the range for another block.
///
/// It moves into a transfer, so it cannot be touched while a device may:
///
/// ```compile_fail,E0382
/// fn misuse(session: &ucma_transfer::Session, block: ucma_transfer::Block) -> u8 {
///     std::mem::forget(session.fetch(b"", vec![block]));
///     block[0]
/// }
/// ```
pub struct Block {
    pub(crate) pinned: Arc<Pinned>,
    range: Range<usize>,
}

impl Block {
    /// Where it lies in its memory.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    fn bytes(&self) -> NonNull<[u8]> {
        match self.pinned.backing {
            Backing::Mapped(all) => {
                // SAFETY: the range is within the memory.
                NonNull::slice_from_raw_parts(unsafe { all.cast().add(self.range.start) }, self.range.len())
            }
            Backing::DmaBuf { .. } => NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: no other block has these bytes, and no peer may write them. A device does only while a transfer
        // owns the block.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { self.bytes().as_mut() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            lock(&self.pinned.lent).remove(&self.range.start);
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Block").field(&self.range).finish()
    }
}
