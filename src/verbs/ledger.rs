//! What each piece of posted work holds, from its post until its completion.
//!
//! A device identifies work by a 64-bit id. Ours is never a pointer, because a completion can outlive
//! its queue pair. It names a page of the ledger (one per work queue), the lease of that page, a slot
//! on it, and the use of that slot. No lease is given twice, so a stale completion matches nothing.

use std::sync::{Mutex, MutexGuard, OnceLock};

use super::{AddressHandle, Buffer, Completion, Opcode, Region, lock, sys};
use crate::{Error, ErrorKind, Result};

const SLOT_BITS: u32 = 18;
const USE_BITS: u32 = 10;
const LEASE_BITS: u32 = 16;
const PAGE_BITS: u32 = 20;
const LEASE_SHIFT: u32 = SLOT_BITS + USE_BITS;
const PAGE_SHIFT: u32 = LEASE_SHIFT + LEASE_BITS;

const fn ones(bits: u32) -> u64 {
    (1 << bits) - 1
}

/// All posted work of one device.
#[derive(Default)]
pub struct Ledger {
    /// Volume `n` holds 2ⁿ pages. Pages never move, so finding one takes no shared lock.
    volumes: [OnceLock<Box<[PageLock]>>; PAGE_BITS as usize + 1],
    spare: Mutex<Spare>,
}

/// Aligned so that threads on different queues share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct PageLock(Mutex<Page>);

#[derive(Default)]
struct Spare {
    /// The next lease of each page that is not in use.
    leases: Vec<Lease>,
    /// Pages are numbered from 1, so that no id is 0.
    last_page: u64,
    /// Empty lists of slots, for the next pages. Even a short one is too large for malloc's fast path.
    lists: Vec<Vec<Slot>>,
}

/// The right to one page: the high bits of the ids of one work queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease(u64);

impl Lease {
    /// Page 0, which is never leased, and so is always full.
    pub const NONE: Self = Self(0);
}

/// What the device uses while work is posted.
#[derive(Debug)]
pub enum Held {
    Nothing,
    Buffer(Buffer),
    Region(#[expect(dead_code, reason = "only kept alive")] Region),
}

/// One piece of posted work.
#[derive(Debug)]
pub struct Entry {
    pub token: u64,
    pub opcode: Opcode,
    /// The bytes that it moves, or has room for.
    pub len: u32,
    /// Whether its poster wants to hear of success.
    pub reported: bool,
    pub held: Held,
    pub _path: Option<AddressHandle>,
}

struct Slot {
    /// The id of its entry, or of its next one.
    id: u64,
    entry: Option<Entry>,
    /// The id of the unsignalled work just before it, or 0.
    follows: u64,
    /// While it has no entry, the slot to use after it.
    next_vacant: usize,
}

/// The posted work of one queue.
#[derive(Default)]
pub struct Page {
    lease: Lease,
    depth: usize,
    space: usize,
    /// Has capacity for `depth`. A slot is made at its first use, so a page opens in constant time.
    slots: Vec<Slot>,
    /// The slot to use next, which may be the first that is not made yet.
    first_vacant: usize,
    /// The id of the latest work if that was unsignalled, or 0.
    last_unsignalled: u64,
    unsignalled_run: usize,
    /// The other queue of a connection. When work fails on one, both are finished.
    partner: Option<Lease>,
    /// Soft devices accept work on a failed queue pair and then never flush it, so we refuse it.
    pub failed: bool,
}

impl Ledger {
    pub const MAX_DEPTH: u32 = 1 << SLOT_BITS;

    /// Opens a page with room for `depth` pieces of work. This is where all allocation happens.
    pub fn lease(&self, operation: &'static str, depth: u32) -> Result<Lease> {
        let (lease, list) = lock(&self.spare).take(operation)?;
        self.open(lease, list, depth, None);
        Ok(lease)
    }

    /// Opens the pages of a queue pair. If they are `partners`, failed work on one finishes both.
    pub fn lease_two(&self, operation: &'static str, depths: [u32; 2], partners: bool) -> Result<[Lease; 2]> {
        let mut spare = lock(&self.spare);
        let (first, first_list) = spare.take(operation)?;
        let (second, second_list) = spare.take(operation).inspect_err(|_| spare.leases.push(first))?;
        drop(spare);
        self.open(first, first_list, depths[0], partners.then_some(second));
        self.open(second, second_list, depths[1], partners.then_some(first));
        Ok([first, second])
    }

    fn open(&self, lease: Lease, mut slots: Vec<Slot>, depth: u32, partner: Option<Lease>) {
        let depth = depth as usize;
        slots.reserve_exact(depth);
        *self.page(lease) = Page { lease, depth, space: depth, slots, partner, ..Page::default() };
    }

    /// Closes a page, and hands over the buffers that were still posted. The device must have let go of
    /// the queue.
    pub fn release(&self, lease: Lease, take: impl FnMut(Buffer)) {
        let mut slots = std::mem::take(&mut *self.page(lease)).slots;
        slots.drain(..).filter_map(|slot| slot.entry?.into_buffer()).for_each(take);
        lock(&self.spare).give_back(lease, slots);
    }

    #[inline]
    pub fn page(&self, lease: Lease) -> MutexGuard<'_, Page> {
        let number = (lease.0 >> PAGE_SHIFT) as usize + 1;
        let first = 1 << number.ilog2();
        let volume = self.volumes[number.ilog2() as usize]
            .get_or_init(|| std::iter::repeat_with(PageLock::default).take(first).collect());
        lock(&volume[number - first].0)
    }

    /// Matches a completion to its work. Gives `None` if that is gone, or is not to be reported.
    #[inline]
    pub fn settle(&self, raw: &sys::ibv_wc) -> Option<Completion> {
        let mut page = self.page(Lease(raw.wr_id));
        let (entry, mut earlier) = page.vacate(raw.wr_id)?;
        // Sends and writes finish in order, so the unsignalled ones before this have.
        while let Some((_, before)) = page.vacate(earlier) {
            earlier = before;
        }
        let succeeded = raw.status == sys::IBV_WC_SUCCESS;
        let partner = page.partner.filter(|_| !succeeded);
        page.failed |= partner.is_some();
        drop(page);
        if let Some(partner) = partner {
            let mut page = self.page(partner);
            page.failed |= page.lease == partner;
        }
        (entry.reported || !succeeded).then(|| Completion::new(raw, entry))
    }
}

impl Spare {
    const MOST_LISTS: usize = 64;
    const LONGEST_LIST: usize = 32;

    fn take(&mut self, operation: &'static str) -> Result<(Lease, Vec<Slot>)> {
        let lease = match self.leases.pop() {
            Some(lease) => lease,
            None if self.last_page < ones(PAGE_BITS) => {
                self.last_page += 1;
                Lease(self.last_page << PAGE_SHIFT)
            }
            None => {
                let cause = "the process has too many queues on this device";
                return Err(Error::new(ErrorKind::ResourceExhausted, operation, cause));
            }
        };
        Ok((lease, self.lists.pop().unwrap_or_default()))
    }

    fn give_back(&mut self, lease: Lease, list: Vec<Slot>) {
        // A page that has used up its leases is retired.
        if lease != Lease::NONE && (lease.0 >> LEASE_SHIFT) & ones(LEASE_BITS) < ones(LEASE_BITS) {
            self.leases.push(Lease(lease.0 + (1 << LEASE_SHIFT)));
        }
        if self.lists.len() < Self::MOST_LISTS && (1..=Self::LONGEST_LIST).contains(&list.capacity()) {
            self.lists.push(list);
        }
    }
}

impl Page {
    pub fn depth(&self) -> usize {
        self.depth
    }

    #[inline]
    pub fn space(&self) -> usize {
        self.space
    }

    /// The id that the next [`record`](Self::record) will use, unless the queue is full.
    #[inline]
    pub fn next_id(&self) -> Option<u64> {
        let first_id = self.lease.0 | self.first_vacant as u64;
        (self.space > 0).then(|| self.slots.get(self.first_vacant).map_or(first_id, |slot| slot.id))
    }

    /// Whether the next work must be signalled, lest the queue fill with work that nothing frees.
    #[inline]
    pub fn needs_signal(&self) -> bool {
        self.unsignalled_run >= self.depth / 2
    }

    /// Enters the work that was posted under [`next_id`](Self::next_id).
    #[inline]
    pub fn record(&mut self, entry: Entry, signalled: bool) {
        let (Some(id), index) = (self.next_id(), self.first_vacant) else { return };
        if index == self.slots.len() {
            self.slots.push(Slot { id, entry: None, follows: 0, next_vacant: index + 1 });
        }
        let slot = &mut self.slots[index];
        (self.first_vacant, self.space) = (slot.next_vacant, self.space - 1);
        slot.entry = Some(entry);
        slot.follows = self.last_unsignalled;
        (self.last_unsignalled, self.unsignalled_run) =
            if signalled { (0, 0) } else { (slot.id, self.unsignalled_run + 1) };
    }

    /// Takes the work with that id, and gives the id of the unsignalled work before it.
    #[inline]
    fn vacate(&mut self, id: u64) -> Option<(Entry, u64)> {
        let index = (id & ones(SLOT_BITS)) as usize;
        let slot = self.slots.get_mut(index).filter(|slot| slot.id == id)?;
        let entry = slot.entry.take()?;
        slot.id = self.lease.0 | (id.wrapping_add(1 << SLOT_BITS) & ones(LEASE_SHIFT));
        (slot.next_vacant, self.first_vacant, self.space) = (self.first_vacant, index, self.space + 1);
        if self.last_unsignalled == id {
            (self.last_unsignalled, self.unsignalled_run) = (0, 0);
        }
        Some((entry, slot.follows))
    }
}

impl Entry {
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        if let Held::Buffer(buffer) = self.held { Some(buffer) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::sys::Zeroed;
    use super::*;

    fn post(ledger: &Ledger, lease: Lease, token: u64, signalled: bool) -> u64 {
        let mut page = ledger.page(lease);
        let id = page.next_id().expect("space");
        let (opcode, held) = (Opcode::Send, Held::Nothing);
        page.record(Entry { token, opcode, len: 0, reported: signalled, held, _path: None }, signalled);
        id
    }

    fn settle(ledger: &Ledger, wr_id: u64, status: u32) -> Option<u64> {
        ledger.settle(&sys::ibv_wc { wr_id, status, ..Zeroed::zeroed() }).map(|completion| completion.token())
    }

    #[test]
    fn no_id_comes_back_however_often_a_page_is_leased() {
        let ledger = Ledger::default();
        let mut seen = std::collections::HashSet::new();
        for _ in 0..ones(LEASE_BITS) + 10 {
            let lease = ledger.lease("test", 1).unwrap();
            assert!(seen.insert(post(&ledger, lease, 0, true)));
            ledger.release(lease, drop);
        }
    }

    #[test]
    fn a_repeated_or_foreign_id_matches_nothing() {
        let ledger = Ledger::default();
        let lease = ledger.lease("test", 1).unwrap();
        let first = post(&ledger, lease, 1, true);
        assert_eq!(settle(&ledger, first, sys::IBV_WC_SUCCESS), Some(1));
        let second = post(&ledger, lease, 2, true);
        for id in [first, 0, second + 1, u64::MAX] {
            assert_eq!(settle(&ledger, id, sys::IBV_WC_SUCCESS), None);
        }
        assert_eq!(settle(&ledger, second, sys::IBV_WC_SUCCESS), Some(2));
    }

    #[test]
    fn a_completion_frees_only_the_unsignalled_work_just_before_it() {
        let ledger = Ledger::default();
        let lease = ledger.lease("test", 8).unwrap();
        let ids = [true, false, false, true, false].map(|signalled| post(&ledger, lease, 7, signalled));
        // Soft-iWARP completes a write ahead of an earlier read.
        assert_eq!(settle(&ledger, ids[3], sys::IBV_WC_SUCCESS), Some(7));
        assert_eq!(ledger.page(lease).space(), 6);
        assert_eq!(settle(&ledger, ids[0], sys::IBV_WC_SUCCESS), Some(7));
        assert_eq!(settle(&ledger, ids[4], sys::IBV_WC_WR_FLUSH_ERR), Some(7));
        assert_eq!(ledger.page(lease).space(), 8);
    }
}
