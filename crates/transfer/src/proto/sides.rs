//! What each end of one transfer knows of its bytes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use zerocopy::big_endian::U32;

use super::layout::{Layout, MAX_EXTENTS, MAX_MEMORIES};
use super::wire::{Body, ExtentEntry, Message, Violation};

/// An offer with no more extents than this is described at once, which saves a round trip.
const EAGER_EXTENTS: usize = 16;

/// The most devices of a source, with those that are removed during the transfer.
const MAX_DOMAINS: usize = 32;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Gives the remote key for a transfer, the index of one of its memories, and a domain, unless the domain is gone.
pub type KeyOf<'a> = &'a dyn Fn(u64, u16, u32) -> Option<u32>;

/// The end that has the bytes. It tells where they are.
#[derive(Debug, Default)]
pub struct Source {
    layout: Layout,
    /// Whether the sink is ready to hear of the extents.
    pub is_wanted: bool,
    /// The next key to send, as indexes of a domain and of a memory.
    next_key: (usize, usize),
    /// How many extents were sent. Until that is something, the sink cannot read.
    described: Option<usize>,
}

impl Source {
    pub fn new(layout: Layout, is_asked_for: bool) -> Self {
        let is_short = layout.extents().len().max(layout.memories()) <= EAGER_EXTENTS;
        Self { layout, is_wanted: is_asked_for || is_short, ..Self::default() }
    }

    pub fn is_exposed(&self) -> bool {
        self.described.is_some()
    }

    pub fn is_described(&self) -> bool {
        self.described == Some(self.layout.extents().len())
    }

    pub fn has_news(&self, domains: &[u32]) -> bool {
        self.is_wanted && (self.next_key.0 < domains.len() || !self.is_described())
    }

    /// Adds the next keys or extents. `None` if there is no room.
    pub fn describe(&mut self, id: u64, body: &mut Body, domains: &[u32], key_of: KeyOf<'_>) -> Option<()> {
        if let Some(&domain) = domains.get(self.next_key.0) {
            let (index, first) = self.next_key;
            let end = self.layout.memories().min(first + body.room_for::<U32>().filter(|&room| room > 0)?);
            let keys: Option<Vec<_>> =
                (first..end).map(|at| key_of(id, at as u16, domain).map(U32::new)).collect();
            self.next_key =
                if keys.is_some() && end < self.layout.memories() { (index, end) } else { (index + 1, 0) };
            keys.inspect(|keys| body.push(Message::Keys { id, domain, keys }));
        } else {
            let first = self.described.unwrap_or(0);
            let extents = self.layout.extents()[first..].iter().map(|extent| ExtentEntry {
                memory: extent.memory.into(),
                address: extent.address.into(),
                len: extent.len.into(),
            });
            let extents: Vec<_> =
                extents.take(body.room_for::<ExtentEntry>().filter(|&room| room > 0)?).collect();
            body.push(Message::Extents { id, extents: &extents });
            self.described = Some(first + extents.len());
        }
        Some(())
    }
}

/// One RDMA read.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    /// The index of the local memory.
    pub memory: u16,
    pub local_address: u64,
    pub remote_address: u64,
    pub remote_key: u32,
    pub len: u32,
}

/// The end that gets the bytes. It cuts them into slices, for the rails to read.
#[derive(Debug, Default)]
pub struct Sink {
    /// Empty until the transfer is accepted.
    pub local: Layout,
    remote: Layout,
    /// Whether the source has begun to describe its side, and so has accepted.
    pub has_source: bool,
    /// For each of the source's domains, the key of each of its memories.
    keys: BTreeMap<u32, Vec<u32>>,
    /// Where the bytes begin that no rail has been given yet.
    next: u64,
    /// What failed rails had not finished.
    lost: VecDeque<Range<u64>>,
    /// When a slice was first lost, if none has landed since.
    stuck_since: Option<Instant>,
    pub slices_in_flight: usize,
    pub owes_progress: bool,
    told_at: Option<Instant>,
}

impl Sink {
    pub fn new(local: Layout) -> Self {
        Self { local, ..Self::default() }
    }

    pub fn take_keys(&mut self, domain: u32, keys: &[U32], is_accepted: bool) -> Result<(), Violation> {
        let known = self.keys.entry(domain).or_default();
        known.extend(keys.iter().map(|key| key.get()));
        let is_within = known.len() <= if is_accepted { MAX_MEMORIES } else { EAGER_EXTENTS };
        if is_within && self.keys.len() <= MAX_DOMAINS { Ok(()) } else { Err("sent too many keys") }
    }

    /// `len` is that of the whole transfer.
    pub fn take_extents(
        &mut self,
        extents: &[ExtentEntry],
        len: u64,
        is_accepted: bool,
    ) -> Result<(), Violation> {
        const TOO_MANY: Violation = "described more than it offered, or than a transfer can have";
        self.has_source = true;
        for extent in extents {
            self.remote.push(extent.memory.get(), extent.address.get(), extent.len.get()).ok_or(TOO_MANY)?;
        }
        let is_within = self.remote.extents().len() <= if is_accepted { MAX_EXTENTS } else { EAGER_EXTENTS };
        if is_within && self.remote.len() <= len { Ok(()) } else { Err(TOO_MANY) }
    }

    fn unread(&self) -> Range<u64> {
        self.lost.front().cloned().unwrap_or(self.next..self.remote.len().min(self.local.len()))
    }

    pub fn has_unread(&self) -> bool {
        !self.unread().is_empty()
    }

    /// The keys for a link that ends in `domain`, once all have come.
    pub fn keys(&self, domain: u32) -> Option<&[u32]> {
        self.keys.get(&domain).map(Vec::as_slice).filter(|keys| keys.len() >= self.remote.memories())
    }

    /// Fills `reads` with up to `count` reads of up to `len` bytes in all, and gives their place in the transfer.
    pub fn cut_slice(
        &mut self,
        domain: u32,
        (len, count): (u32, usize),
        reads: &mut Vec<Read>,
    ) -> Option<Range<u64>> {
        let (unread, keys) = (self.unread(), self.keys(domain)?);
        let (mut at, end) = (unread.start, unread.end.min(unread.start.saturating_add(len.into())));
        {
            let (mut locals, mut remotes) = (self.local.from(at), self.remote.from(at));
            let (mut local, mut remote) = (locals.next()?, remotes.next()?);
            reads.clear();
            while at < end && reads.len() < count {
                local = if local.len == 0 { locals.next()? } else { local };
                remote = if remote.len == 0 { remotes.next()? } else { remote };
                let len = local.len.min(remote.len).min(end - at);
                reads.push(Read {
                    memory: local.memory,
                    local_address: local.address,
                    remote_address: remote.address,
                    remote_key: keys[usize::from(remote.memory)],
                    len: len as u32,
                });
                (local, remote, at) = (local.without(len), remote.without(len), at + len);
            }
        }
        match self.lost.front_mut() {
            Some(lost) if at < lost.end => lost.start = at,
            Some(_) => drop(self.lost.pop_front()),
            None => self.next = at,
        }
        self.slices_in_flight += 1;
        Some(unread.start..at)
    }

    pub fn slice_landed(&mut self, now: Instant) {
        (self.slices_in_flight, self.stuck_since) = (self.slices_in_flight - 1, None);
        if now - *self.told_at.get_or_insert(now) >= PROGRESS_INTERVAL {
            (self.owes_progress, self.told_at) = (true, Some(now));
        }
    }

    /// Tells for how long slices have only been lost.
    pub fn slice_lost(&mut self, range: Range<u64>, now: Instant) -> Duration {
        self.slices_in_flight -= 1;
        self.lost.push_back(range);
        now - *self.stuck_since.get_or_insert(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_many_gibibytes_once_even_if_some_are_lost() {
        const GIB: u64 = 1 << 30;
        let mut local = Layout::default();
        local.push(0, 100 * GIB, 5 * GIB + 1).and(local.push(1, 0, GIB - 1)).unwrap();
        let (mut sink, mut reads, mut landed) = (Sink::new(local), Vec::new(), Vec::new());
        let remote = ExtentEntry { memory: 0.into(), address: 7.into(), len: (6 * GIB).into() };
        sink.take_keys(1, &[9.into()], true).and(sink.take_extents(&[remote], 6 * GIB, true)).unwrap();
        for turn in 1_u32.. {
            let Some(range) =
                sink.has_unread().then(|| sink.cut_slice(1, (1_000_000 + turn % 7, 32), &mut reads))
            else {
                break;
            };
            if turn % 5 == 0 {
                sink.slice_lost(range.unwrap(), Instant::now());
            } else {
                landed.extend_from_slice(&reads);
            }
        }
        landed.sort_by_key(|read| read.remote_address);
        let mut offset = 0;
        for read in landed {
            let place = if offset <= 5 * GIB { (0, 100 * GIB + offset) } else { (1, offset - 5 * GIB - 1) };
            assert_eq!(((read.memory, read.local_address), read.remote_address), (place, 7 + offset));
            offset += u64::from(read.len);
        }
        assert_eq!(offset, 6 * GIB);
    }
}
