//! Where the bytes of a transfer are, at one end.

/// The most extents in a transfer, which bounds what a peer can make this end store for one.
pub const MAX_EXTENTS: usize = 1 << 22;

/// The most separate registrations in a transfer.
pub const MAX_MEMORIES: usize = 1 << 16;

/// Bytes that are adjacent in one registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// An index into the transfer's registrations.
    pub memory: u16,
    pub address: u64,
    pub len: u64,
    /// Where it starts within the transfer.
    offset: u64,
}

#[derive(Debug, Default)]
pub struct Layout {
    extents: Vec<Extent>,
    len: u64,
    memories: usize,
}

impl Layout {
    /// Appends bytes. `None` if that makes too many extents, or they run past the end of the address space.
    pub fn push(&mut self, memory: u16, address: u64, len: u64) -> Option<()> {
        let (offset, total) = (self.len, address.checked_add(len).and(self.len.checked_add(len))?);
        let is_full = self.extents.len() == MAX_EXTENTS;
        match self.extents.last_mut() {
            _ if len == 0 => return Some(()),
            Some(last) if last.memory == memory && last.address + last.len == address => last.len += len,
            _ if is_full => return None,
            _ => self.extents.push(Extent { memory, address, len, offset }),
        }
        (self.len, self.memories) = (total, self.memories.max(usize::from(memory) + 1));
        Some(())
    }

    /// In bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// One more than the highest index of a registration.
    pub fn memories(&self) -> usize {
        self.memories
    }

    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// The extents from byte `offset` of the transfer on, of which the first may be a tail.
    pub fn from(&self, offset: u64) -> impl Iterator<Item = Extent> {
        let first = self.extents.partition_point(|extent| extent.offset + extent.len <= offset);
        self.extents[first..].iter().map(move |extent| extent.without(offset.saturating_sub(extent.offset)))
    }
}

impl Extent {
    /// What follows its first `len` bytes.
    pub fn without(self, len: u64) -> Self {
        Self { address: self.address + len, len: self.len - len, offset: self.offset + len, ..self }
    }
}
