//! Who is at work on which bytes of a region, so that none of them spoils another's result.
//!
//! Work claims its sink as it is posted. A claim costs more than a short post, so work claims its source only once a
//! thread wants to write to the region. Until then the region just notes which queues to ask.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::lock;

/// A longer copy claims its range and lets go of the lock, so that threads on other ranges run beside it.
const LONGEST_LOCKED_COPY: usize = 4096;

/// Who has claimed a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// A thread that copies out of it.
    Reader,
    /// A thread that copies into it.
    Writer,
    /// Posted work, which reads it anew for each resend.
    Source,
    /// The work queue with this id, whose posted work will land there.
    Queue(u32),
}

/// The claimed ranges of one region. An error is a range that unfinished work has, with its holder.
#[derive(Debug, Default)]
pub struct Claims {
    table: Mutex<Table>,
    copy_ended: Condvar,
    /// The latest queue whose work may read the region with no claim, or 0 if there is none.
    latest_sender: AtomicU32,
}

pub type Conflict = (Range<usize>, Holder);

#[derive(Debug, Default)]
struct Table {
    /// How often each start and end is claimed by each holder.
    counts: BTreeMap<(usize, usize, Holder), usize>,
    /// No claim is longer, which bounds a search for overlaps.
    longest: usize,
    waiting: usize,
    /// The other such queues.
    senders: BTreeSet<u32>,
}

impl Claims {
    /// Runs `copy` for a reader or a writer, when no other thread's copy conflicts with it.
    #[inline]
    pub fn copy(&self, range: Range<usize>, holder: Holder, copy: impl FnOnce()) -> Result<(), Conflict> {
        let table = lock(&self.table);
        if table.counts.is_empty() && range.len() <= LONGEST_LOCKED_COPY {
            copy();
            return Ok(());
        }
        self.copy_beside_others(table, range, holder, copy)
    }

    #[inline(never)]
    fn copy_beside_others(
        &self,
        mut table: MutexGuard<'_, Table>,
        range: Range<usize>,
        holder: Holder,
        copy: impl FnOnce(),
    ) -> Result<(), Conflict> {
        while let Some((taken, other)) = table.conflict(&range, holder) {
            if let Holder::Source | Holder::Queue(_) = other {
                return Err((taken, other));
            }
            table.waiting += 1;
            table = self.copy_ended.wait(table).unwrap_or_else(PoisonError::into_inner);
            table.waiting -= 1;
        }
        if range.len() <= LONGEST_LOCKED_COPY {
            copy();
            return Ok(());
        }
        table.insert(&range, holder);
        drop(table);

        copy();

        let mut table = lock(&self.table);
        table.remove(&range, holder);
        if table.waiting > 0 {
            self.copy_ended.notify_all();
        }
        Ok(())
    }

    /// Claims `range` for posted work, until it is [released](Self::release). A source is never refused.
    pub fn claim(&self, range: &Range<usize>, holder: Holder) -> Result<(), Conflict> {
        let mut table = lock(&self.table);
        if let Some(conflict) = (holder != Holder::Source).then(|| table.conflict(range, holder)).flatten() {
            return Err(conflict);
        }
        table.insert(range, holder);
        Ok(())
    }

    pub fn release(&self, range: &Range<usize>, holder: Holder) {
        lock(&self.table).remove(range, holder);
    }

    /// Notes that work on `queue` reads the region. Its page of the ledger must be locked.
    #[inline]
    pub fn add_sender(&self, queue: u32) {
        #[cold]
        fn add(claims: &Claims, queue: u32) {
            let mut table = lock(&claims.table);
            table.senders.remove(&queue);
            table.senders.extend(
                Some(claims.latest_sender.swap(queue, Ordering::Relaxed)).filter(|&other| other != 0),
            );
        }
        if self.latest_sender.load(Ordering::Relaxed) != queue {
            add(self, queue);
        }
    }

    /// Forgets a queue whose work has claimed its sources. Its page must still be locked.
    pub fn remove_sender(&self, queue: u32) {
        let mut table = lock(&self.table);
        if !table.senders.remove(&queue) && self.latest_sender.load(Ordering::Relaxed) == queue {
            self.latest_sender.store(table.senders.pop_first().unwrap_or(0), Ordering::Release);
        }
    }

    /// The first of those queues after the one with this number.
    #[inline]
    pub fn sender_after(&self, queue: u32) -> Option<u32> {
        (self.latest_sender.load(Ordering::Acquire) != 0).then_some(())?;
        let table = lock(&self.table);
        let latest = Some(self.latest_sender.load(Ordering::Relaxed)).filter(|&latest| latest > queue);
        table.senders.range(queue + 1..).next().copied().into_iter().chain(latest).min()
    }
}

impl Holder {
    fn must_yield_to(self, earlier: Self) -> bool {
        match (self, earlier) {
            (Self::Writer, _) | (Self::Reader, Self::Writer) => true,
            // One queue's work lands in the order of its posts.
            (Self::Queue(own), Self::Queue(other)) => own != other,
            _ => false,
        }
    }
}

impl Table {
    fn conflict(&self, range: &Range<usize>, holder: Holder) -> Option<Conflict> {
        if range.is_empty() {
            return None;
        }
        let first = (range.start.saturating_sub(self.longest), 0, Holder::Reader);
        self.counts
            .range(first..(range.end, 0, Holder::Reader))
            .map(|(&(start, end, other), _)| (start..end, other))
            .find(|(taken, other)| taken.end > range.start && holder.must_yield_to(*other))
    }

    fn insert(&mut self, range: &Range<usize>, holder: Holder) {
        self.longest = self.longest.max(range.len());
        *self.counts.entry((range.start, range.end, holder)).or_default() += 1;
    }

    fn remove(&mut self, range: &Range<usize>, holder: Holder) {
        if let Entry::Occupied(mut count) = self.counts.entry((range.start, range.end, holder)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if self.counts.is_empty() {
            self.longest = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_refused_exactly_where_it_overlaps() {
        let claims = Claims::default();
        claims.claim(&(10..50), Holder::Queue(1)).unwrap();
        claims.claim(&(12..14), Holder::Queue(1)).unwrap();
        for start in 0..60 {
            for end in start..60 {
                let overlaps = start < end && start < 50 && end > 10;
                assert_eq!(
                    claims.copy(start..end, Holder::Writer, || {}).is_err(),
                    overlaps,
                    "{start}..{end}"
                );
                assert_eq!(claims.copy(start..end, Holder::Reader, || {}), Ok(()));
            }
        }
        claims.release(&(10..50), Holder::Queue(1));
        assert_eq!(claims.claim(&(0..60), Holder::Queue(2)), Err((12..14, Holder::Queue(1))));
    }
}
