//! What each piece of posted work holds, from its post until its completion.
//!
//! A device identifies work by a 64-bit id. Ours is never a pointer, because a completion can outlive
//! its queue pair. From the top, it names the use of a slot, a page of the ledger (one per work queue), the
//! lease of that page, and the slot. No lease is given twice, so a stale completion matches nothing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::{array, mem, ptr};

use super::device::MAX_DEPTH;
use super::held::{Compound, Entry, Extra, Held, Returned, fill};
use super::{Buffer, Completion, Opcode, sys};
use crate::process::ProcessLocal;
use crate::sync::{FastLock, Guard};
use crate::{Error, ErrorKind, Result};

const SLOT_BITS: u32 = MAX_DEPTH.ilog2();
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

/// The id of the work before the one with `id` in a batch. The last has the id of the slot, and the others borrow
/// those of its earlier uses.
#[inline]
pub fn previous_id(id: u64) -> u64 {
    id.wrapping_sub(1 << USE_SHIFT)
}

/// Pages are made this many at a time, and are never moved or freed. So finding one takes no shared lock.
const VOLUME_LEN: usize = 256;
type Volume = [PageLock; VOLUME_LEN];
static VOLUMES: [AtomicPtr<Volume>; (1 << PAGE_BITS) / VOLUME_LEN] =
    [const { AtomicPtr::new(ptr::null_mut()) }; (1 << PAGE_BITS) / VOLUME_LEN];

/// Pages are numbered from 1, so that no id is 0. A forked child counts on, since its parent's may be locked.
static LAST_PAGE: AtomicU32 = AtomicU32::new(0);
static NO_PAGE: PageLock = PageLock::closed();
static SPARE: ProcessLocal<Mutex<Spare>> = ProcessLocal::new();

/// Aligned so that threads on different queues share no cache line.
#[derive(Debug)]
#[repr(align(64))]
struct PageLock(FastLock<Page>);

impl PageLock {
    const fn closed() -> Self {
        Self(FastLock::new(Page::CLOSED))
    }
}

#[derive(Default)]
struct Spare {
    /// The next lease of each page that is not in use.
    leases: Vec<Lease>,
    /// Empty lists of slots, for the next pages. Even a short one is too large for malloc's fast path.
    lists: Vec<Vec<Slot>>,
}

/// The right to one page, which records the posted work of one queue.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    /// The bits that all the queue's ids share.
    bits: u64,
    page: &'static PageLock,
}

pub(super) struct Slot {
    /// The id of its entry, or 0 while it is vacant.
    id: u64,
    /// With an entry, the id of the unsignalled work just before that, or 0. Else the id to use after its own.
    link: u64,
    entry: Entry,
    /// If its sources are unclaimed: the id of such work before it, and the address that it sends from.
    unclaimed: (u64, u64),
    /// The requests that the entry has in the queue.
    places: u16,
    /// Whether the entry's completion is given to the caller.
    is_reported: bool,
    /// It is reported, takes one place, follows no unsignalled work, and holds nothing extra.
    is_plain: bool,
}

/// The posted work of one queue.
pub struct Page {
    lease_bits: u64,
    depth: usize,
    /// The places left in the queue. A read that is split can take it to -1.
    space: isize,
    /// Has capacity for `depth`. A slot is made at its first use, so a page opens in constant time.
    slots: Vec<Slot>,
    /// It names a vacant slot, or the first that is not made yet.
    next_id: u64,
    /// The id of the latest work if that was unsignalled, or 0.
    last_unsignalled: u64,
    unsignalled_run: usize,
    /// The id of the latest work whose sources are unclaimed, or 0.
    last_unclaimed: u64,
    /// The other queue of a connection. When work fails on one, both are finished.
    partner: Option<Lease>,
    /// Soft devices accept work on a failed queue pair and then never flush it, so we refuse it.
    pub failed: bool,
}

/// What becomes of work that succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The device says nothing of it.
    None,
    /// The device reports it, only so that its place and those before it are freed.
    Hidden,
    Reported,
}

impl Lease {
    /// A page that is never leased, and so is always full.
    pub fn none() -> Self {
        Self { bits: 0, page: &NO_PAGE }
    }

    /// Opens a page with room for `depth` pieces of work. This is where all allocation happens.
    pub fn new(operation: &'static str, depth: u32) -> Result<Self> {
        let (lease, list) = SPARE.lock_shared().take(operation)?;
        lease.open(list, depth, None);
        Ok(lease)
    }

    /// Opens the pages of a queue pair. If they are `partners`, failed work on one finishes both.
    pub fn two(operation: &'static str, depths: [u32; 2], partners: bool) -> Result<[Self; 2]> {
        let mut spare = SPARE.lock_shared();
        let (first, first_list) = spare.take(operation)?;
        let (second, second_list) = spare.take(operation).inspect_err(|_| spare.leases.push(first))?;
        drop(spare);
        first.open(first_list, depths[0], partners.then_some(second));
        second.open(second_list, depths[1], partners.then_some(first));
        Ok([first, second])
    }

    fn open(self, mut slots: Vec<Slot>, depth: u32, partner: Option<Self>) {
        let (depth, space) = (depth as usize, depth as isize);
        slots.reserve_exact(depth);
        *self.page() =
            Page { lease_bits: self.bits, next_id: self.bits, depth, space, slots, partner, ..Page::CLOSED };
    }

    /// Closes the page, and hands over the buffers that were still posted. The device must have let go of
    /// the queue.
    pub fn release(self, mut take: impl FnMut(Buffer)) {
        if self == Self::none() {
            return;
        }
        let mut slots = mem::replace(&mut *self.page(), Page::CLOSED).slots;
        for mut returned in slots.drain(..).map(|slot| slot.entry.held.give_back()) {
            match returned.take_buffer() {
                Some(buffer) => take(buffer),
                None => returned.take_buffers().into_iter().for_each(&mut take),
            }
        }
        SPARE.lock_shared().give_back(self, slots);
    }

    #[inline]
    pub fn page(self) -> Guard<'static, Page> {
        self.page.0.lock()
    }

    /// A number that no other queue has while this lease lasts.
    #[inline]
    pub fn number(self) -> u32 {
        page_number(self.bits) as u32
    }
}

impl PartialEq for Lease {
    fn eq(&self, other: &Self) -> bool {
        self.bits == other.bits
    }
}

#[inline]
fn page_number(id: u64) -> usize {
    ((id >> PAGE_SHIFT) & ones(PAGE_BITS)) as usize
}

/// Whether the id is of work that went through the ledger.
#[inline]
pub fn knows(id: u64) -> bool {
    page_number(id) != 0
}

#[inline]
fn slot_index(id: u64) -> usize {
    (id & ones(SLOT_BITS)) as usize
}

#[inline]
fn find_page(number: usize) -> Option<&'static PageLock> {
    // SAFETY: a published pointer is from a box that is never freed.
    let volume = unsafe { VOLUMES[number / VOLUME_LEN].load(Ordering::Acquire).as_ref() }?;
    Some(&volume[number % VOLUME_LEN])
}

/// Makes the work on that queue claim its sources, and then runs `done` with the page still locked.
pub fn claim_sources(queue: u32, done: impl FnOnce()) {
    let Some(mut page) = find_page(queue as usize).map(|page| page.0.lock()) else { return };
    let mut id = mem::take(&mut page.last_unclaimed);
    // Sends and writes finish in order, so all before one that is gone has finished too.
    while let Some(slot) = page.slots.get_mut(slot_index(id)).filter(|slot| slot.id == id && id != 0) {
        let (earlier, address) = mem::take(&mut slot.unclaimed);
        slot.is_plain = false;
        if address != 0 {
            slot.entry.claim_sources(address);
        }
        id = earlier;
    }
    done();
}

/// Takes note of a failure, ahead of [`settle`]. The failures of one completion queue must come here in its order,
/// while threads may settle in any.
#[cold]
pub fn note_failure(raw: &sys::ibv_wc) {
    let partner = find_page(page_number(raw.wr_id)).and_then(|page| page.0.lock().note_failure(raw));
    if let Some(partner) = partner {
        let mut page = partner.page();
        page.failed |= page.lease_bits == partner.bits;
    }
}

/// Matches a completion to its work. Gives `None` if that is gone, or is not to be reported. For a
/// batch, `raw` becomes the outcome of all of it.
#[inline(always)]
pub(super) fn settle(raw: &mut sys::ibv_wc) -> Option<Completion> {
    let id = raw.wr_id;
    let mut guard = find_page(page_number(id))?.0.lock();
    let page = &mut *guard;
    let mut slot = page.slots.get_mut(slot_index(id)).filter(|slot| slot.id == id)?;
    slot.entry.held.region = None;
    if slot.entry.opcode.fills() {
        slot.entry.held.set_filled(Completion::filled_len(raw, slot.entry.opcode, slot.entry.len));
    }
    let compound = if slot.is_plain {
        None
    } else {
        let compound = page.make_plain(raw);
        slot = page.slots.get_mut(slot_index(id)).filter(|slot| slot.id == id)?;
        compound
    };
    slot.vacate(&mut page.next_id);
    page.space += 1;
    let Entry { token, opcode, len, ref mut held } = slot.entry;
    let returned = Returned::new(held.buffer.take(), compound);
    drop(guard);
    Some(Completion::new(raw, token, opcode, len, returned))
}

impl Spare {
    const MOST_LISTS: usize = 64;
    const LONGEST_LIST: usize = 32;

    fn take(&mut self, operation: &'static str) -> Result<(Lease, Vec<Slot>)> {
        let Some(lease) = self.leases.pop().or_else(|| self.add_page()) else {
            return Err(Error::new(
                ErrorKind::ResourceExhausted,
                operation,
                "the process has too many queues",
            ));
        };
        Ok((lease, self.lists.pop().unwrap_or_default()))
    }

    /// The lock around `self` keeps other threads away from the statics that this changes.
    fn add_page(&mut self) -> Option<Lease> {
        let number = LAST_PAGE.load(Ordering::Relaxed) + 1;
        let volume = VOLUMES.get(number as usize / VOLUME_LEN)?;
        if volume.load(Ordering::Relaxed).is_null() {
            volume.store(Box::into_raw(Box::new(array::from_fn(|_| PageLock::closed()))), Ordering::Release);
        }
        LAST_PAGE.store(number, Ordering::Relaxed);
        Some(Lease { bits: u64::from(number) << PAGE_SHIFT, page: find_page(number as usize)? })
    }

    fn give_back(&mut self, lease: Lease, list: Vec<Slot>) {
        // A page that has used up its leases is retired.
        if (lease.bits >> LEASE_SHIFT) & ones(LEASE_BITS) < ones(LEASE_BITS) {
            self.leases.push(Lease { bits: lease.bits + (1 << LEASE_SHIFT), ..lease });
        }
        if self.lists.len() < Self::MOST_LISTS && (1..=Self::LONGEST_LIST).contains(&list.capacity()) {
            self.lists.push(list);
        }
    }
}

impl Slot {
    #[inline]
    pub fn fill(&mut self, Entry { token, opcode, len, held }: Entry) {
        (self.entry.token, self.entry.opcode, self.entry.len) = (token, opcode, len);
        self.is_plain &= held.extra.is_none();
        fill(&mut self.entry.held.buffer, held.buffer);
        fill(&mut self.entry.held.region, held.region);
        fill(&mut self.entry.held.extra, held.extra);
    }

    /// Puts it at the head of the vacant slots, under a new id. The caller takes what its entry holds.
    #[inline]
    fn vacate(&mut self, next_id: &mut u64) {
        self.link = mem::replace(next_id, self.id.wrapping_add(1 << USE_SHIFT));
        self.id = 0;
    }
}

impl Page {
    const CLOSED: Self = Self {
        lease_bits: 0,
        depth: 0,
        space: 0,
        slots: Vec::new(),
        next_id: 0,
        last_unsignalled: 0,
        unsignalled_run: 0,
        last_unclaimed: 0,
        partner: None,
        failed: false,
    };

    #[inline]
    pub fn space(&self) -> usize {
        self.space.max(0) as usize
    }

    /// Checks that the queue takes new work that needs `places`.
    #[inline]
    pub fn admit(&self, operation: &'static str, places: usize) -> Result<()> {
        if self.failed || self.space < places as isize {
            Err(self.refusal(operation, places))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn refusal(&self, operation: &'static str, places: usize) -> Error {
        if self.failed {
            return Error::new(
                ErrorKind::Disconnected,
                operation,
                "the queue pair was disconnected or has failed",
            );
        }
        let cause = match self.space() {
            0 => format!("the queue is full, at its depth of {}; poll for completions first", self.depth),
            space => {
                format!("it needs {places} places, and the queue has {space}; poll for completions first")
            }
        };
        Error::new(ErrorKind::QueueFull, operation, cause)
    }

    /// The id that the next [`record`](Self::record) will use.
    #[inline]
    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    /// The signal for the next work. Some must have one unasked, lest the queue fill with work that nothing frees.
    #[inline]
    pub fn signal(&self, is_wanted: bool) -> Signal {
        match is_wanted {
            true => Signal::Reported,
            false if self.unsignalled_run >= self.depth / 2 => Signal::Hidden,
            false => Signal::None,
        }
    }

    /// Enters work that was admitted, and posted under [`next_id`](Self::next_id). The caller fills the slot.
    #[inline]
    pub(super) fn record(&mut self, places: u16, signal: Signal) -> &mut Slot {
        let (id, follows) = (self.next_id, self.last_unsignalled);
        let index = slot_index(id);
        let slot =
            if index < self.slots.len() { &mut self.slots[index] } else { add_slot(&mut self.slots, id) };
        self.next_id = mem::replace(&mut slot.link, follows);
        self.space -= places as isize;
        (self.last_unsignalled, self.unsignalled_run) =
            if signal == Signal::None { (id, self.unsignalled_run + 1) } else { (0, 0) };
        (slot.id, slot.places, slot.is_reported) = (id, places, signal == Signal::Reported);
        slot.is_plain = slot.is_reported && places == 1 && follows == 0;
        slot
    }

    /// Like [`Self::record`], for work that sends from `address` in a region, or a batch that may.
    #[inline]
    pub(super) fn record_unclaimed(&mut self, places: u16, signal: Signal, address: u64) -> &mut Slot {
        let earlier = mem::replace(&mut self.last_unclaimed, self.next_id);
        let slot = self.record(places, signal);
        slot.unclaimed = (earlier, address);
        slot
    }

    /// Does all that settling `raw`'s work takes beyond the usual, and gives its list or batch. Work that is not
    /// reported is gone afterwards.
    #[inline(never)]
    fn make_plain(&mut self, raw: &mut sys::ibv_wc) -> Option<Box<dyn Compound>> {
        let id = raw.wr_id;
        if self.last_unsignalled == id {
            (self.last_unsignalled, self.unsignalled_run) = (0, 0);
        }
        let slot = self.slots.get_mut(slot_index(id))?;
        if !slot.is_reported {
            self.settle_unsignalled(id);
            return None;
        }
        self.space += slot.places as isize - 1;
        let (earlier, entry) = (slot.link, &mut slot.entry);
        let compound = entry.held.extra.take().and_then(Extra::give_back);
        if let Some(summary) = compound.as_ref().and_then(|compound| compound.summary()) {
            (*raw, entry.opcode, entry.len) = summary;
        }
        self.settle_unsignalled(earlier);
        compound
    }

    /// Takes the work with that id.
    #[inline]
    pub(super) fn take(&mut self, id: u64) -> Option<Entry> {
        let slot = self.slots.get_mut(slot_index(id)).filter(|slot| slot.id == id)?;
        slot.vacate(&mut self.next_id);
        self.space += slot.places as isize;
        Some(Entry { held: mem::take(&mut slot.entry.held), ..slot.entry })
    }

    /// Sends and writes finish in order, so a completion frees the unsignalled work before it, from `id` back.
    fn settle_unsignalled(&mut self, mut id: u64) {
        // Work that has failed is left for its own completion, which another thread may hold.
        while let Some(slot) = self.slots.get_mut(slot_index(id))
            && id != 0
            && slot.id == id
            && !slot.is_reported
        {
            id = slot.link;
            slot.vacate(&mut self.next_id);
            self.space += 1;
            // Unsignalled work has no buffer.
            slot.entry.held.region = None;
            if slot.entry.held.extra.is_some() {
                slot.entry.held.extra = None;
            }
        }
    }

    /// Gives the queue that has failed with this one.
    fn note_failure(&mut self, raw: &sys::ibv_wc) -> Option<Lease> {
        let slot = self.slots.get_mut(slot_index(raw.wr_id))?;
        let distance = Some(slot.id.wrapping_sub(raw.wr_id)).filter(|it| it & ones(USE_SHIFT) == 0)?;
        let is_ours = match slot.entry.held.compound() {
            Some(compound) => compound.note_failure((distance >> USE_SHIFT) as usize, raw),
            None => distance == 0,
        };
        slot.is_reported |= is_ours;
        let partner = self.partner.filter(|_| is_ours)?;
        self.failed = true;
        Some(partner)
    }
}

#[cold]
fn add_slot(slots: &mut Vec<Slot>, id: u64) -> &mut Slot {
    let entry = Entry { token: 0, opcode: Opcode::Send, len: 0, held: Held::default() };
    slots.push(Slot {
        id: 0,
        link: id + 1,
        entry,
        unclaimed: (0, 0),
        places: 0,
        is_reported: false,
        is_plain: false,
    });
    &mut slots[slot_index(id)]
}

#[cfg(test)]
mod tests {
    use super::sys::Zeroed;
    use super::*;

    fn post(lease: Lease, token: u64, signalled: bool) -> u64 {
        let mut page = lease.page();
        page.admit("test", 1).unwrap();
        let (id, signal) = (page.next_id(), if signalled { Signal::Reported } else { Signal::None });
        page.record(1, signal).fill(Entry { token, opcode: Opcode::Send, len: 0, held: Held::default() });
        id
    }

    /// What a poll does under the lock of its completion queue.
    fn fetch(wr_id: u64, status: u32) -> sys::ibv_wc {
        let raw = sys::ibv_wc { wr_id, status, ..Zeroed::zeroed() };
        if status != sys::IBV_WC_SUCCESS {
            note_failure(&raw);
        }
        raw
    }

    fn poll(id: u64, status: u32) -> Option<u64> {
        settle(&mut fetch(id, status)).map(|done| done.token())
    }

    #[test]
    fn no_id_comes_back_however_often_a_page_is_leased() {
        let mut seen = std::collections::HashSet::new();
        for _ in 0..ones(LEASE_BITS) + 10 {
            let lease = Lease::new("test", 1).unwrap();
            assert!(seen.insert(post(lease, 0, true)));
            lease.release(drop);
        }
    }

    #[test]
    fn a_repeated_or_foreign_id_matches_nothing() {
        let lease = Lease::new("test", 1).unwrap();
        let first = post(lease, 1, true);
        assert_eq!(poll(first, sys::IBV_WC_SUCCESS), Some(1));
        let second = post(lease, 2, true);
        for id in [first, 0, second + 1, u64::MAX] {
            assert_eq!(poll(id, sys::IBV_WC_SUCCESS), None);
        }
        assert_eq!(poll(second, sys::IBV_WC_SUCCESS), Some(2));
    }

    #[test]
    fn a_completion_frees_only_the_unsignalled_work_just_before_it() {
        let lease = Lease::new("test", 8).unwrap();
        let ids = [true, false, false, true, false].map(|signalled| post(lease, 7, signalled));
        // Soft-iWARP completes a write ahead of an earlier read.
        assert_eq!(poll(ids[3], sys::IBV_WC_SUCCESS), Some(7));
        assert_eq!(lease.page().space(), 6);
        assert_eq!(poll(ids[0], sys::IBV_WC_SUCCESS), Some(7));
        assert_eq!(poll(ids[4], sys::IBV_WC_WR_FLUSH_ERR), Some(7));
        assert_eq!(lease.page().space(), 8);
    }

    #[test]
    fn a_failure_survives_a_later_flush_that_another_thread_settles_first() {
        let lease = Lease::new("test", 8).unwrap();
        let (failed, flushed) = (post(lease, 1, false), post(lease, 2, true));
        let mut in_other_hands = fetch(failed, sys::IBV_WC_REM_ACCESS_ERR);
        assert_eq!(poll(flushed, sys::IBV_WC_WR_FLUSH_ERR), Some(2));
        assert_eq!(settle(&mut in_other_hands).map(|done| done.token()), Some(1));
        assert_eq!(lease.page().space(), 8);
    }
}
