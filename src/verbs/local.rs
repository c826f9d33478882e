//! The local side of work.

use std::any::Any;
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::bounds::within;
use super::held::{Compound, Extra, Held};
use super::region::Claim;
use super::registration::Registration;
use super::{Buffer, Region, sys};
use crate::Result;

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

/// A scatter list. The post fills in all but the parts.
#[derive(Default)]
pub(super) struct List {
    /// None is a list itself.
    pub parts: Vec<Memory<'static>>,
    pub elements: Vec<sys::ibv_sge>,
    pub claims: Vec<Claim>,
    pub path: Option<Arc<dyn Any + Send + Sync>>,
}

/// Where memory is, as a device is told. Of a list, only the length counts.
pub(super) struct Extent<'a> {
    pub address: u64,
    pub len: usize,
    pub key: u32,
    pub registration: Option<&'a Registration>,
}

impl Region {
    /// A range of it, as the local side of some work. The work keeps the region alive.
    ///
    /// Work that fills it is refused while another queue's unfinished work will land there.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Local<'static>> {
        let range = within("slice the region", range, self.len())?;
        Ok(Local(Memory::Region(self.clone(), range)))
    }

    /// The key for [`Local::from_raw_parts`]. The address is that of its [`remote`](Self::remote).
    #[inline]
    #[doc(alias = "lkey")]
    pub fn local_key(&self) -> u32 {
        self.registration().local_key
    }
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
    #[inline]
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

    /// Moves what has to stay alive out of it, and adds `extra`, which a list has no need of.
    #[inline]
    pub fn take(&mut self, extra: Option<Extra>) -> Held {
        match std::mem::replace(self, Self::None) {
            Self::Buffer(buffer) => Held { buffer: Some(buffer), region: None, extra },
            Self::Region(region, _) => Held { buffer: None, region: Some(region), extra },
            Self::List(list) => Held { buffer: None, region: None, extra: Some(Extra::Compound(list)) },
            Self::None | Self::Inline(_) | Self::Raw { .. } => Held { buffer: None, region: None, extra },
        }
    }
}

impl List {
    #[inline(never)]
    fn len(&self, fills: bool) -> usize {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.extent(fills).len))
    }
}

impl Compound for List {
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

    fn release(&mut self) {
        self.claims.clear();
        for part in &mut self.parts {
            // Only its length is of use any more.
            if let Memory::Region(_, range) = part {
                *part = Memory::Raw { address: 0, len: range.len().try_into().unwrap_or(u32::MAX), key: 0 };
            }
        }
    }

    fn into_buffers(self: Box<Self>) -> Vec<Buffer> {
        self.parts.into_iter().filter_map(|mut part| part.take(None).buffer).collect()
    }
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.fmt(f)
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
