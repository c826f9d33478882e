//! An endpoint's devices and its memory. Each memory is registered with each device, whichever came first.

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use ucma::cm::{DevicePort, Identifier, Transport};
use ucma::verbs::{Access, CompletionChannel, Device, ProtectionDomain, Region};
use ucma::{Error, ErrorKind, Result};

use crate::signal::lock;

pub const REGISTER: &str = "register the memory";

/// An open device. If it is removed and comes back, that is another domain.
#[derive(Debug)]
pub struct Domain {
    /// Never reused within the endpoint.
    pub number: u32,
    /// False for one that only serves first connections at addresses which are not among the rails.
    pub has_memory: bool,
    pub port: DevicePort,
    pub pd: ProtectionDomain,
    pub channel: CompletionChannel,
    /// Bound to the device, to hear of its removal.
    pub sentinel: Identifier,
}

impl Domain {
    pub fn serves(&self, port: DevicePort, has_memory: bool) -> bool {
        (self.port.index(), self.port.guid(), self.has_memory) == (port.index(), port.guid(), has_memory)
    }

    pub fn is_iwarp(&self) -> bool {
        self.pd.device().transport() == Transport::Iwarp
    }

    /// What the protocol calls it.
    pub fn name(&self) -> u32 {
        if self.has_memory { self.number } else { 0 }
    }
}

/// A caller's value, which nobody touches until it is given back. Moving a `Box` would claim its bytes.
#[derive(Debug)]
pub struct Owner(NonNull<dyn Any + Send>);

impl Owner {
    /// With the bytes that `value` lends, which stay valid until the owner is dropped or unwrapped.
    pub fn new<M: AsMut<[u8]> + Send + 'static>(value: M) -> (Self, NonNull<[u8]>) {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        let owner = Self(value);
        // SAFETY: the value is alive, and this is the only reference that is ever made to it while it is owned.
        let bytes = NonNull::from(unsafe { value.as_mut() }.as_mut());
        // Reads name their places by address alone.
        bytes.as_ptr().expose_provenance();
        (owner, bytes)
    }

    /// # Safety
    /// It must have been made of an `M`.
    pub unsafe fn into_inner<M>(self) -> M {
        // SAFETY: the pointer is from a box of an `M`, which is not dropped again.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.cast::<M>().as_ptr()) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer is from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Debug)]
pub enum Backing {
    /// Bytes of the process, which an [`Owner`] keeps valid.
    Mapped(NonNull<[u8]>),
    DmaBuf {
        fd: OwnedFd,
        offset: u64,
        len: usize,
    },
}

impl Backing {
    pub fn len(&self) -> usize {
        match *self {
            Self::Mapped(bytes) => bytes.len(),
            Self::DmaBuf { len, .. } => len,
        }
    }

    fn register(&self, domain: &Domain) -> Result<Region> {
        let access = Access::REMOTE_READ | Access::RELAXED_ORDERING;
        match self {
            // SAFETY: no peer may write it, on any transport. Only this crate's reads do, into blocks that a transfer
            // holds, and their queue pairs are gone before the memory is. So a region that outlives its owner, as
            // one of a vanishing device can, only has pages pinned that nothing writes.
            Self::Mapped(bytes) => unsafe { Region::from_raw_parts(&domain.pd, *bytes, access, ()) },
            Self::DmaBuf { fd, offset, len } => {
                Region::from_dma_buf(&domain.pd, fd, *offset, *len, access | Access::READ_SINK)
            }
        }
    }
}

/// Memory that is registered with every domain of one registry.
#[derive(Debug)]
pub struct Pinned {
    /// By the numbers of their domains. They come first, to be dropped before the owner.
    regions: Mutex<Vec<(u32, Region)>>,
    pub owner: Option<Owner>,
    pub backing: Backing,
    /// Where every device takes it to start.
    pub address: u64,
    pub registry: Weak<Registry>,
    /// The start and end of each block that exists.
    pub lent: Mutex<BTreeMap<usize, usize>>,
}

// SAFETY: the owner's value is `Send` and is never shared. Each byte is reached only through the one block that has it.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Its local and its remote key.
    pub fn keys(&self, domain: u32) -> Option<(u32, u32)> {
        let regions = lock(&self.regions);
        regions
            .iter()
            .find(|(number, _)| *number == domain)
            .map(|(_, it)| (it.local_key(), it.remote().key()))
    }

    fn leave(&self, domain: u32) {
        // Deregistering is slow, so it happens after the lock is released.
        let _regions: Vec<_> = lock(&self.regions).extract_if(.., |(number, _)| *number == domain).collect();
    }
}

/// Its lock is held while memory is pinned, which can take seconds. So no transfer ever needs it.
#[derive(Debug, Default)]
pub struct Registry(Mutex<Contents>);

#[derive(Debug, Default)]
struct Contents {
    domains: Vec<Arc<Domain>>,
    last_number: u32,
    memories: Vec<Weak<Pinned>>,
}

impl Contents {
    fn leave(&self, domain: u32) {
        self.memories.iter().filter_map(Weak::upgrade).for_each(|memory| memory.leave(domain));
    }
}

impl Registry {
    /// It takes the `owner` only if it succeeds.
    pub fn pin(self: &Arc<Self>, backing: Backing, owner: &mut Option<Owner>) -> Result<Arc<Pinned>> {
        let Contents { domains, memories, .. } = &mut *lock(&self.0);
        let mut regions = Vec::new();
        for domain in domains.iter().filter(|domain| domain.has_memory) {
            let region = backing.register(domain).map_err(|error| explain(&error, domain, regions.len()))?;
            regions.push((domain.number, region));
        }
        let no_device =
            || Error::new(ErrorKind::NoDevice, REGISTER, "all the endpoint's devices were removed");
        let address = regions.first().ok_or_else(no_device)?.1.remote().address();
        let (regions, owner, registry) = (Mutex::new(regions), owner.take(), Arc::downgrade(self));
        let pinned = Arc::new(Pinned { regions, owner, backing, address, registry, lent: Mutex::default() });
        if memories.len() == memories.capacity() {
            memories.retain(|memory| memory.strong_count() > 0);
            memories.reserve(memories.len());
        }
        memories.push(Arc::downgrade(&pinned));
        Ok(pinned)
    }

    /// Opens the device that `sentinel` is bound to, and registers all memory with it. `None` if it is open.
    pub fn open(&self, sentinel: Identifier, has_memory: bool) -> Result<Option<Arc<Domain>>> {
        let (port, mut contents) = (sentinel.device()?, lock(&self.0));
        if contents.domains.iter().any(|domain| domain.serves(port, has_memory)) {
            return Ok(None);
        }
        let device = Device::open(port)?;
        let (pd, channel) = (ProtectionDomain::new(&device)?, CompletionChannel::new(&device)?);
        contents.last_number += 1;
        let domain =
            Arc::new(Domain { number: contents.last_number, has_memory, port, pd, channel, sentinel });
        for memory in contents.memories.iter().filter(|_| has_memory).filter_map(Weak::upgrade) {
            let region = memory.backing.register(&domain).inspect_err(|_| contents.leave(domain.number))?;
            lock(&memory.regions).push((domain.number, region));
        }
        contents.domains.push(Arc::clone(&domain));
        Ok(Some(domain))
    }

    /// Lets go of a device, whose removal may be waiting for that. Its links must be gone.
    pub fn close(&self, number: u32) {
        let mut contents = lock(&self.0);
        contents.domains.retain(|domain| domain.number != number);
        contents.leave(number);
    }
}

fn explain(error: &Error, domain: &Domain, earlier_devices: usize) -> Error {
    let hint = match error.kind() {
        ErrorKind::ResourceExhausted if earlier_devices > 0 => {
            "; it counts once for each device among the rails"
        }
        _ => "",
    };
    Error::new(error.kind(), REGISTER, format!("{} says: {error}{hint}", domain.pd.device().name()))
}
