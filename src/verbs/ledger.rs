//! What each piece of posted work holds, from its post until its completion.
//!
//! A device identifies work by a 64-bit id. Ours is never a pointer, because a completion can outlive
//! its queue pair. From the top, it names the use of a slot, a page of the ledger (one per work queue), the
//! lease of that page, and the slot. No lease is given twice, so a stale completion matches nothing.

use std::sync::{Mutex, MutexGuard, OnceLock};

use super::local::Held;
use super::{AddressHandle, Buffer, Opcode, lock, sys};
use crate::{Error, ErrorKind, Result};

const SLOT_BITS: u32 = 18;
const LEASE_BITS: u32 = 16;
const PAGE_BITS: u32 = 20;
const LEASE_SHIFT: u32 = SLOT_BITS;
const PAGE_SHIFT: u32 = LEASE_SHIFT + LEASE_BITS;
const USE_SHIFT: u32 = PAGE_SHIFT + PAGE_BITS;

/// The most work under one slot.
pub const MAX_CHAIN: usize = 1 << (u64::BITS - USE_SHIFT);

const fn ones(bits: u32) -> u64 {
    (1 << bits) - 1
}

/// The id of the work `before_last` places from the end of a batch. The last has the id of the slot, and the
/// others borrow those of its earlier uses.
#[inline(always)]
pub fn chain_id(last: u64, before_last: usize) -> u64 {
    last.wrapping_sub((before_last as u64) << USE_SHIFT)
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

/// The right to one page: the bits that all ids of one work queue share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease(u64);

impl Lease {
    /// Page 0, which is never leased, and so is always full.
    pub const NONE: Self = Self(0);

    /// A number that no other queue of the device has while this lease lasts.
    #[inline(always)]
    pub fn page(self) -> u32 {
        ((self.0 >> PAGE_SHIFT) & ones(PAGE_BITS)) as u32
    }
}

/// One piece of posted work, or one batch.
#[derive(Debug)]
pub struct Entry {
    pub token: u64,
    pub opcode: Opcode,
    /// The bytes that it moves, or has room for.
    pub len: u32,
    /// The requests that it has in the queue.
    pub places: u16,
    /// Whether its poster wants to hear of success.
    pub reported: bool,
    pub(super) held: Held,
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
    /// The places left in the queue. A read that is split can take it to -1.
    space: isize,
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
        let (depth, space) = (depth as usize, depth as isize);
        slots.reserve_exact(depth);
        *self.page(lease) = Page { lease, depth, space, slots, partner, ..Page::default() };
    }

    /// Closes a page, and hands over the buffers that were still posted. The device must have let go of
    /// the queue.
    pub fn release(&self, lease: Lease, mut take: impl FnMut(Buffer)) {
        let mut slots = std::mem::take(&mut *self.page(lease)).slots;
        for entry in slots.drain(..).filter_map(|slot| slot.entry) {
            match entry.held {
                Held::Nothing => {}
                Held::Buffer(buffer) => take(buffer),
                other => other.give_back().into_buffers().into_iter().for_each(&mut take),
            }
        }
        lock(&self.spare).give_back(lease, slots);
    }

    #[inline(always)]
    pub fn page(&self, lease: Lease) -> MutexGuard<'_, Page> {
        let number = lease.page() as usize + 1;
        let first = 1 << number.ilog2();
        let volume = self.volumes[number.ilog2() as usize]
            .get_or_init(|| std::iter::repeat_with(PageLock::default).take(first).collect());
        lock(&volume[number - first].0)
    }

    /// Takes note of a failure, ahead of [`settle`](Self::settle). The failures of one completion queue must
    /// come here in its order, while threads may settle in any.
    #[cold]
    pub fn note_failure(&self, raw: &sys::ibv_wc) {
        let mut page = self.page(Lease(raw.wr_id));
        let Some(partner) = page.note_failure(raw) else { return };
        drop(page);
        let mut page = self.page(partner);
        page.failed |= page.lease == partner;
    }

    /// Takes the work that has completed under `id`, unless that is gone.
    #[inline(always)]
    pub fn settle(&self, id: u64) -> Option<Entry> {
        let mut page = self.page(Lease(id));
        let (entry, earlier) = page.vacate(id)?;
        if earlier != 0 || !entry.reported {
            page.settle_unsignalled(id, earlier);
        }
        Some(entry)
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
        self.space.max(0) as usize
    }

    #[inline(always)]
    pub fn has_space(&self, places: usize) -> bool {
        self.space >= places as isize
    }

    /// The id that the next [`record`](Self::record) will use.
    #[inline(always)]
    pub fn next_id(&mut self) -> u64 {
        self.vacant_slot().id
    }

    #[inline(always)]
    fn vacant_slot(&mut self) -> &mut Slot {
        let index = self.first_vacant;
        if index < self.slots.len() { &mut self.slots[index] } else { self.add_slot() }
    }

    #[cold]
    fn add_slot(&mut self) -> &mut Slot {
        let index = self.slots.len();
        self.slots.push(Slot {
            id: self.lease.0 | index as u64,
            entry: None,
            follows: 0,
            next_vacant: index + 1,
        });
        &mut self.slots[index]
    }

    /// Whether the next work must be signalled, lest the queue fill with work that nothing frees.
    #[inline]
    pub fn needs_signal(&self) -> bool {
        self.unsignalled_run >= self.depth / 2
    }

    /// Enters the work that was posted under [`next_id`](Self::next_id). The queue must have had space.
    #[inline(always)]
    pub fn record(&mut self, entry: Entry, signalled: bool) {
        self.space -= entry.places as isize;
        let follows = self.last_unsignalled;
        let slot = self.vacant_slot();
        // There is no entry to drop, which the compiler cannot know.
        std::mem::forget(slot.entry.replace(entry));
        slot.follows = follows;
        let id = slot.id;
        self.first_vacant = slot.next_vacant;
        (self.last_unsignalled, self.unsignalled_run) =
            if signalled { (0, 0) } else { (id, self.unsignalled_run + 1) };
    }

    /// Takes back a receive that was recorded and then refused.
    pub(super) fn withdraw(&mut self, id: u64) -> Option<Held> {
        self.vacate(id).map(|(entry, _)| entry.held)
    }

    /// Takes the work with that id, and gives the id of the unsignalled work before it.
    #[inline(always)]
    fn vacate(&mut self, id: u64) -> Option<(Entry, u64)> {
        let index = (id & ones(SLOT_BITS)) as usize;
        let slot = self.slots.get_mut(index).filter(|slot| slot.id == id)?;
        let entry = slot.entry.take()?;
        slot.id = id.wrapping_add(1 << USE_SHIFT);
        slot.next_vacant = std::mem::replace(&mut self.first_vacant, index);
        self.space += entry.places as isize;
        Some((entry, slot.follows))
    }

    /// Sends and writes finish in order, so the unsignalled work from `earlier` back is done, now that `id` is.
    #[inline(never)]
    fn settle_unsignalled(&mut self, id: u64, mut earlier: u64) {
        if self.last_unsignalled == id {
            (self.last_unsignalled, self.unsignalled_run) = (0, 0);
        }
        // Work that has failed is left for its own completion, which another thread may hold.
        while self.entry(earlier).is_some_and(|entry| !entry.reported)
            && let Some((entry, before)) = self.vacate(earlier)
        {
            drop(entry.held.give_back());
            earlier = before;
        }
    }

    #[inline(always)]
    fn entry(&self, id: u64) -> Option<&Entry> {
        self.slots.get((id & ones(SLOT_BITS)) as usize).filter(|slot| slot.id == id)?.entry.as_ref()
    }

    /// Gives the queue that has failed with this one.
    fn note_failure(&mut self, raw: &sys::ibv_wc) -> Option<Lease> {
        let slot = self.slots.get_mut((raw.wr_id & ones(SLOT_BITS)) as usize)?;
        let distance = slot.id.wrapping_sub(raw.wr_id);
        let entry = slot.entry.as_mut().filter(|_| distance & ones(USE_SHIFT) == 0)?;
        let is_ours = match &mut entry.held {
            Held::Batch(batch) => batch.note_failure((distance >> USE_SHIFT) as usize, raw),
            _ => distance == 0,
        };
        entry.reported |= is_ours;
        let partner = self.partner.filter(|_| is_ours)?;
        self.failed = true;
        Some(partner)
    }
}

impl Entry {
    #[inline(always)]
    pub(super) fn receive(token: u64, len: u32, held: Held) -> Self {
        Self { token, opcode: Opcode::Receive, len, places: 1, reported: true, held, _path: None }
    }
}

#[cfg(test)]
mod tests {
    use super::sys::Zeroed;
    use super::*;

    fn post(ledger: &Ledger, lease: Lease, token: u64, signalled: bool) -> u64 {
        let mut page = ledger.page(lease);
        assert!(page.has_space(1));
        let id = page.next_id();
        let entry =
            Entry { opcode: Opcode::Send, reported: signalled, ..Entry::receive(token, 0, Held::Nothing) };
        page.record(entry, signalled);
        id
    }

    /// What a poll does under the lock of its completion queue.
    fn fetch(ledger: &Ledger, wr_id: u64, status: u32) {
        if status != sys::IBV_WC_SUCCESS {
            ledger.note_failure(&sys::ibv_wc { wr_id, status, ..Zeroed::zeroed() });
        }
    }

    fn report(ledger: &Ledger, id: u64) -> Option<u64> {
        ledger.settle(id).filter(|entry| entry.reported).map(|entry| entry.token)
    }

    fn settle(ledger: &Ledger, id: u64, status: u32) -> Option<u64> {
        fetch(ledger, id, status);
        report(ledger, id)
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

    #[test]
    fn a_failure_survives_a_later_flush_that_another_thread_settles_first() {
        let ledger = Ledger::default();
        let lease = ledger.lease("test", 8).unwrap();
        let (failed, flushed) = (post(&ledger, lease, 1, false), post(&ledger, lease, 2, true));
        fetch(&ledger, failed, sys::IBV_WC_REM_ACCESS_ERR);
        assert_eq!(settle(&ledger, flushed, sys::IBV_WC_WR_FLUSH_ERR), Some(2));
        assert_eq!(report(&ledger, failed), Some(1));
        assert_eq!(ledger.page(lease).space(), 8);
    }
}
