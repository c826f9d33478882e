//! Checking a caller's range.

use std::ops::{Bound, Range, RangeBounds};

use crate::{Error, ErrorKind, Result};

/// Resolves `range` within `len` bytes.
#[inline]
pub fn within(operation: &'static str, range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(out_of_bounds(operation, start.unwrap_or(usize::MAX)..end.unwrap_or(usize::MAX), len)),
    }
}

#[cold]
fn out_of_bounds(operation: &'static str, range: Range<usize>, len: usize) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        operation,
        format!("the range {range:?} is not within its {len} bytes"),
    )
}
