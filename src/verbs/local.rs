//! The local side of work, from before its post until it is given back.

use std::ops::Range;

use super::region::Claim;
use super::registration::Registration;
use super::{Batch, Buffer, Region, sys};

/// The local side of some work. Each of these converts into one:
///
/// | From | The bytes | Afterwards |
/// |---|---|---|
/// | [`Buffer`] | its length when sent, its capacity when filled | comes back in the completion |
/// | [`Region::slice`] | that range | stays yours throughout |
/// | [`Local::list`] | those of each part in turn | its buffers come back in the completion |
/// | `&[u8]` | copied at once, up to [`max_inline`](super::QueuePair::max_inline); never filled | free when the post returns |
/// | `()` | none | |
///
/// Borrowed bytes cannot wait for a message:
///
/// ```compile_fail,E0521
/// fn misuse(qp: &ucma::verbs::QueuePair, bytes: &[u8]) {
///     let _ = qp.post_receive(0, bytes);
/// }
/// ```
#[derive(Debug)]
#[doc(alias = "ibv_sge")]
pub struct Local<'a>(pub(super) Memory<'a>);

#[derive(Debug)]
pub(super) enum Memory<'a> {
    None,
    Buffer(Buffer),
    Region(Region, Range<usize>),
    Inline(&'a [u8]),
    Raw { address: u64, len: u32, key: u32 },
    List(Box<List>),
}

/// A scatter list. The post fills in the elements and the claims.
#[derive(Debug, Default)]
pub(super) struct List {
    /// None is a list itself.
    pub parts: Vec<Memory<'static>>,
    pub elements: Vec<Element>,
    pub claims: Vec<Claim>,
}

/// One range, as the device reads it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Element(pub sys::ibv_sge);

/// Where memory is, as a device is told. Of a list, only the length counts.
pub(super) struct Extent<'a> {
    pub address: u64,
    pub len: usize,
    pub key: u32,
    pub registration: Option<&'a Registration>,
}

/// What the device uses while work is posted.
#[derive(Debug)]
pub(super) enum Held {
    Nothing,
    Buffer(Buffer),
    /// A region that the work only reads.
    Region(Region),
    /// The part of a region that the work fills.
    Claim(Claim),
    List(Box<List>),
    Batch(Batch),
}

/// What the poster gets back.
#[derive(Debug, Default)]
pub(super) enum Returned {
    #[default]
    Nothing,
    Buffer(Buffer),
    List(Box<List>),
    Batch(Batch),
}

impl Local<'static> {
    /// Several buffers and slices of regions, sent as one message or filled in order.
    ///
    /// The queue pair must be built for that many [ranges](super::QueuePairBuilder::send_ranges). The buffers
    /// come back from [`take_buffers`](super::Completion::take_buffers).
    #[doc(alias = "sg_list", alias = "rdma_post_sendv", alias = "rdma_post_recvv")]
    #[doc(alias = "rdma_post_readv", alias = "rdma_post_writev")]
    pub fn list(parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let mut list = Box::<List>::default();
        for part in parts {
            match part.into().0 {
                Memory::List(inner) => list.parts.extend(inner.parts),
                part => list.parts.push(part),
            }
        }
        Self(Memory::List(list))
    }

    /// Memory that you registered yourself, such as a GPU's, under its local key.
    ///
    /// # Safety
    /// The memory must stay valid and registered until the work has completed, or its queue is reset
    /// or dropped. If the work fills it, no reference to it may be live until then.
    pub unsafe fn from_raw_parts(address: u64, len: u32, local_key: u32) -> Self {
        Self(Memory::Raw { address, len, key: local_key })
    }
}

impl Memory<'_> {
    /// What the device reads or, if it `fills`, may write.
    #[inline(always)]
    pub fn extent(&self, fills: bool) -> Extent<'_> {
        let unregistered = |address, len, key| Extent { address, len, key, registration: None };
        let (start, len, registration) = match self {
            Self::None => return unregistered(0, 0, 0),
            &Self::Raw { address, len, key } => return unregistered(address, len as usize, key),
            Self::List(list) => return unregistered(0, list.len(fills), 0),
            Self::Inline(bytes) => (bytes.as_ptr(), bytes.len(), None),
            Self::Buffer(buffer) => {
                let (registration, start) = buffer.location();
                let len = if fills { buffer.capacity() } else { buffer.len() };
                (start.as_ptr().cast_const(), len, Some(registration))
            }
            Self::Region(region, range) => {
                let start = region.registration().start.as_ptr().cast_const().wrapping_add(range.start);
                (start, range.end - range.start, Some(region.registration()))
            }
        };
        let key = registration.map_or(0, |registration| registration.local_key);
        Extent { address: start.expose_provenance() as u64, len, key, registration }
    }

    #[inline]
    pub fn has_buffer(&self) -> bool {
        match self {
            Self::List(list) => list.parts.iter().any(|part| matches!(part, Memory::Buffer(_))),
            other => matches!(other, Self::Buffer(_)),
        }
    }

    #[inline(always)]
    pub fn give_back(self) -> Returned {
        match self {
            Self::Buffer(buffer) => Returned::Buffer(buffer),
            Self::List(list) => List::give_back(list),
            Self::Region(region, _) => {
                drop(region);
                Returned::Nothing
            }
            Self::None | Self::Inline(_) | Self::Raw { .. } => Returned::Nothing,
        }
    }
}

impl List {
    #[inline(never)]
    fn len(&self, fills: bool) -> usize {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.extent(fills).len))
    }

    fn set_filled(&mut self, len: u32) {
        let mut left = len as usize;
        for part in &mut self.parts {
            let taken = left.min(part.extent(true).len);
            left -= taken;
            if let Memory::Buffer(buffer) = part {
                buffer.set_filled(taken as u32);
            }
        }
    }

    /// Lets go of the regions.
    #[inline(never)]
    fn give_back(mut list: Box<Self>) -> Returned {
        list.claims.clear();
        list.parts.retain(Memory::has_buffer);
        Returned::List(list)
    }
}

impl Held {
    /// Records how much the device wrote.
    #[inline(always)]
    pub fn set_filled(&mut self, len: u32) {
        match self {
            Self::Buffer(buffer) => buffer.set_filled(len),
            Self::List(list) => list.set_filled(len),
            _ => {}
        }
    }

    /// Lets others write where the work has landed.
    pub fn release_claims(&mut self) {
        match self {
            Self::Claim(_) => *self = Self::Nothing,
            Self::List(list) => list.claims.clear(),
            _ => {}
        }
    }

    /// Lets go of any region.
    #[inline(always)]
    pub fn give_back(self) -> Returned {
        match self {
            Self::Nothing => Returned::Nothing,
            Self::Buffer(buffer) => Returned::Buffer(buffer),
            Self::Region(region) => {
                drop(region);
                Returned::Nothing
            }
            Self::Claim(claim) => {
                drop(claim);
                Returned::Nothing
            }
            Self::List(list) => List::give_back(list),
            Self::Batch(batch) => Returned::Batch(batch),
        }
    }
}

impl Returned {
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Nothing => None,
            Self::Buffer(buffer) => Some(buffer),
            Self::List(list) => {
                drop(list);
                None
            }
            Self::Batch(batch) => {
                drop(batch);
                None
            }
        }
    }

    #[inline]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffer()?;
        std::mem::take(self).into_buffer()
    }

    /// Every buffer, in the order in which they were given.
    pub fn into_buffers(self) -> Vec<Buffer> {
        match self {
            Self::Nothing => Vec::new(),
            Self::Buffer(buffer) => vec![buffer],
            Self::List(list) => {
                list.parts.into_iter().filter_map(|part| part.give_back().into_buffer()).collect()
            }
            Self::Batch(mut batch) => batch.drain().flat_map(|mut done| done.take_buffers()).collect(),
        }
    }

    pub fn take_batch(&mut self) -> Option<Batch> {
        match std::mem::take(self) {
            Self::Batch(batch) => Some(batch),
            other => {
                *self = other;
                None
            }
        }
    }
}

impl std::fmt::Debug for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x}", self.0.length, self.0.addr)
    }
}

impl From<Buffer> for Local<'_> {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Memory::Buffer(buffer))
    }
}

impl<'a> From<&'a [u8]> for Local<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self(Memory::Inline(bytes))
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Local<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self(Memory::Inline(bytes))
    }
}

impl From<()> for Local<'_> {
    #[inline]
    fn from((): ()) -> Self {
        Self(Memory::None)
    }
}
