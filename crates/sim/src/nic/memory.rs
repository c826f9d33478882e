//! Registered memory. Every access by a device is checked here.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};
use std::{ptr, slice};

use ucma::internal::sys::ibv_sge;

const PAGE: u64 = 4096;

pub struct Registration {
    pub domain: u32,
    pub address: u64,
    pub len: u64,
    pub access: u32,
}

impl Registration {
    /// The bytes of the pages that it pins.
    pub fn pinned(&self) -> u64 {
        (self.address % PAGE + self.len).next_multiple_of(PAGE)
    }
}

/// A registration's two keys differ, so that one cannot pass for the other.
#[derive(Clone, Copy)]
pub enum Key {
    Local = 1,
    Remote = 2,
}

impl Key {
    pub fn of(self, registration: u32) -> u32 {
        registration << 8 | self as u32
    }
}

pub fn total_len(ranges: &[ibv_sge]) -> usize {
    ranges.iter().map(|range| range.length as usize).sum()
}

/// The data of a packet.
pub enum Bytes {
    Copied(Vec<u8>),
    Lent(Arc<Loan>),
}

impl Bytes {
    pub fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Lent(loan) => total_len(&loan.ranges),
        }
    }

    pub fn read(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Copied(bytes) => bytes.into(),
            Self::Lent(loan) => loan.recalled.get().map_or_else(|| loan.read().into(), Cow::from),
        }
    }
}

/// Memory that is read only when its packet arrives, or else when it is recalled.
pub struct Loan {
    ranges: Vec<ibv_sge>,
    /// The queue pair whose stop recalls it. The end of a registration always does.
    qp: Option<u32>,
    recalled: OnceLock<Vec<u8>>,
}

impl Loan {
    fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(total_len(&self.ranges));
        for range in &self.ranges {
            let start = ptr::with_exposed_provenance(range.addr as usize);
            // SAFETY: the range was checked, and is recalled before its registration ends. Memory stays valid
            // while it is registered, and no other simulated thread runs now.
            bytes.extend_from_slice(unsafe { slice::from_raw_parts(start, range.length as usize) });
        }
        bytes
    }
}

/// Ranges that a device may read.
pub struct Source<'a> {
    memory: &'a mut Memory,
    ranges: Vec<ibv_sge>,
}

impl Source<'_> {
    pub fn copy(self) -> Vec<u8> {
        Loan { ranges: self.ranges, qp: None, recalled: OnceLock::new() }.read()
    }

    pub fn lend(self, qp: Option<u32>) -> Bytes {
        let loans = &mut self.memory.loans;
        while loans.front().is_some_and(|loan| loan.strong_count() == 0) {
            loans.pop_front();
        }
        let loan = Arc::new(Loan { ranges: self.ranges, qp, recalled: OnceLock::new() });
        loans.push_back(Arc::downgrade(&loan));
        Bytes::Lent(loan)
    }
}

#[derive(Default)]
pub struct Memory {
    registrations: BTreeMap<u32, Registration>,
    loans: VecDeque<Weak<Loan>>,
}

impl Memory {
    pub fn register(&mut self, handle: u32, registration: Registration) {
        self.registrations.insert(handle, registration);
    }

    pub(super) fn deregister(&mut self, handle: u32) -> Option<Registration> {
        let registration = self.registrations.remove(&handle)?;
        self.recall(|loan| loan.ranges.iter().any(|range| range.lkey >> 8 == handle));
        Some(registration)
    }

    /// The packets that the queue pair has on their way keep the bytes that are there now.
    pub(super) fn recall_from(&mut self, qp: u32) {
        self.recall(|loan| loan.qp == Some(qp));
    }

    fn recall(&mut self, is_wanted: impl Fn(&Loan) -> bool) {
        self.loans.retain(|loan| match loan.upgrade() {
            Some(loan) if is_wanted(&loan) => {
                loan.recalled.get_or_init(|| loan.read());
                false
            }
            other => other.is_some(),
        });
    }

    /// Where a range starts, if its key grants `access` to all of it in that domain.
    fn check(&self, domain: u32, kind: Key, range: &ibv_sge, access: u32) -> Option<*mut u8> {
        let handle = range.lkey >> 8;
        let registration = self.registrations.get(&handle)?;
        let end = range.addr.checked_sub(registration.address)?.checked_add(range.length.into())?;
        let is_allowed = kind.of(handle) == range.lkey
            && registration.domain == domain
            && registration.access & access == access
            && end <= registration.len;
        is_allowed.then(|| ptr::with_exposed_provenance_mut(range.addr as usize))
    }

    /// `None` unless their keys grant `access`. No key is checked for an empty range.
    pub(super) fn source(
        &mut self,
        domain: u32,
        kind: Key,
        ranges: &[ibv_sge],
        access: u32,
    ) -> Option<Source<'_>> {
        let ranges: Vec<_> = ranges.iter().filter(|range| range.length > 0).copied().collect();
        let is_allowed = ranges.iter().all(|range| self.check(domain, kind, range, access).is_some());
        is_allowed.then_some(Source { memory: self, ranges })
    }

    /// Fills the ranges from the first on. `access` must be a right to write.
    pub(super) fn scatter(
        &self,
        domain: u32,
        kind: Key,
        ranges: &[ibv_sge],
        access: u32,
        mut bytes: &[u8],
    ) -> Option<()> {
        for range in ranges {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(range.length as usize));
            if !part.is_empty() {
                let start = self.check(domain, kind, range, access)?;
                // SAFETY: memory stays valid while it is registered, and this was registered to be written.
                unsafe { ptr::copy_nonoverlapping(part.as_ptr(), start, part.len()) };
            }
        }
        Some(())
    }
}
