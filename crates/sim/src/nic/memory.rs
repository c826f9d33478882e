//! Registered memory. Every access by a device is checked here.

use std::ptr;

use ucma::internal::sys::ibv_sge;

use super::Nic;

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

impl Nic {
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

    /// The bytes of the ranges. No key is checked for an empty one.
    pub(super) fn gather(&self, domain: u32, kind: Key, ranges: &[ibv_sge], access: u32) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        for range in ranges.iter().filter(|range| range.length > 0) {
            let start = self.check(domain, kind, range, access)?;
            // SAFETY: memory stays valid while it is registered, and no other simulated thread runs now.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, range.length as usize) });
        }
        Some(bytes)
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
                // SAFETY: as above, and it was registered to be written.
                unsafe { ptr::copy_nonoverlapping(part.as_ptr(), start, part.len()) };
            }
        }
        Some(())
    }
}
