//! Who is at work on which bytes of a region, so that none of them spoils another's result.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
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
    /// The work queue with this id, whose posted work will land there.
    Queue(u32),
}

/// The claimed ranges of one region. An error is the range where unfinished work will land.
#[derive(Debug, Default)]
pub struct Claims {
    table: Mutex<Table>,
    copy_ended: Condvar,
}

#[derive(Debug, Default)]
struct Table {
    /// How often each start and end is claimed by each holder.
    counts: BTreeMap<(usize, usize, Holder), usize>,
    /// No claim is longer, which bounds a search for overlaps.
    longest: usize,
    waiting: usize,
}

impl Claims {
    /// Runs `copy` for a reader or a writer, when no other thread's copy conflicts with it.
    #[inline]
    pub fn copy(&self, range: Range<usize>, holder: Holder, copy: impl FnOnce()) -> Result<(), Range<usize>> {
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
    ) -> Result<(), Range<usize>> {
        while let Some((taken, other)) = table.conflict(&range, holder) {
            if let Holder::Queue(_) = other {
                return Err(taken);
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

    /// Claims `range` for work on `queue`, until it is [released](Self::release).
    pub fn claim(&self, range: &Range<usize>, queue: u32) -> Result<(), Range<usize>> {
        let mut table = lock(&self.table);
        if let Some((taken, _)) = table.conflict(range, Holder::Queue(queue)) {
            return Err(taken);
        }
        table.insert(range, Holder::Queue(queue));
        Ok(())
    }

    pub fn release(&self, range: &Range<usize>, queue: u32) {
        lock(&self.table).remove(range, Holder::Queue(queue));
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
    fn conflict(&self, range: &Range<usize>, holder: Holder) -> Option<(Range<usize>, Holder)> {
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
        claims.claim(&(10..50), 1).unwrap();
        claims.claim(&(12..14), 1).unwrap();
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
        claims.release(&(10..50), 1);
        assert_eq!(claims.claim(&(0..60), 2), Err(12..14));
    }
}
