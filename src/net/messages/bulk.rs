//! Moving many ranges between a region and the peer's memory, in batches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::operations::Load;
use super::pending::Pending;
use super::state::Messages;
use crate::deadline::Deadline;
use crate::net::conn::{Conn, Wait};
use crate::net::reactor::Interest;
use crate::verbs::{Batch, Local, Opcode, QueuePair, Region, RemoteRegion, Work};
use crate::{Error, ErrorKind, Result};

/// Every device carries this much in one request, and messages need not wait long behind it.
const LONGEST_PIECE: usize = 1 << 20;

/// Longer batches would save next to nothing.
const LONGEST_BATCH: usize = 32;

/// A range of the local region, and the peer's memory from whose start as many bytes move.
pub type Ranges = (Range<usize>, RemoteRegion);

/// What is left to post of one call.
struct Transfer<'a> {
    opcode: Opcode,
    local: &'a Region,
    ranges: &'a [Ranges],
    /// How much of the first range has been posted.
    offset: usize,
    batch_len: usize,
    /// A batch that has come back.
    spare: Option<Batch>,
    depth: usize,
    /// The position of the messages that it must not pass.
    mark: Option<u64>,
}

impl Conn<Messages> {
    /// `opcode` is that of a write or a read.
    pub async fn transfer(
        self: &Arc<Self>,
        opcode: Opcode,
        local: &Region,
        ranges: &[Ranges],
        timeout: Duration,
    ) -> Result<()> {
        let (operation, deadline) = (opcode.operation(), Deadline::after(timeout));
        if opcode == Opcode::Read {
            self.check_read_depth()?;
        }
        check(operation, local, ranges).map_err(|error| self.report(error))?;

        // With at least two batches to a queue, one runs while the other is refilled.
        let depth = self.config.send_depth() as usize;
        let batch_len = depth.div_ceil(2).min(LONGEST_BATCH);
        let mut transfer =
            Transfer { opcode, local, ranges, offset: 0, batch_len, spare: None, depth, mark: None };
        let mut in_flight = VecDeque::<Pending>::new();
        loop {
            let may_post = transfer.has_more() && in_flight.len() < depth.div_ceil(batch_len);
            let wait = Wait { timeout: deadline.remaining(), ..self.wait(operation, Interest::WRITE) };
            if may_post && deadline.has_passed() {
                return Err(self.timed_out(operation));
            } else if may_post {
                let key =
                    self.post(wait, None, |messages, rings| transfer.post_next(messages, rings.qp())).await?;
                in_flight.push_back(Pending::new(self, key));
            } else if let Some(mut oldest) = in_flight.pop_front() {
                transfer.spare = oldest.finish_within(operation, wait.timeout).await??.take_batch();
            } else {
                return Ok(());
            }
        }
    }
}

/// Checks the whole list before any of it moves.
fn check(operation: &'static str, local: &Region, ranges: &[Ranges]) -> Result<()> {
    for (index, (range, remote)) in ranges.iter().enumerate() {
        if range.start > range.end || range.end > local.len() {
            let cause = format!("range {index}, {range:?}, is not within the region's {} bytes", local.len());
            return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
        }
        if range.len() as u64 > remote.len() {
            let cause = format!(
                "range {index} has {} bytes, and its remote region only {}",
                range.len(),
                remote.len()
            );
            return Err(Error::new(ErrorKind::TooLarge, operation, cause));
        }
    }
    Ok(())
}

impl Transfer<'_> {
    /// Skips the ranges that are empty or posted.
    fn has_more(&mut self) -> bool {
        while let [(range, _), rest @ ..] = self.ranges
            && self.offset == range.len()
        {
            (self.ranges, self.offset) = (rest, 0);
        }
        !self.ranges.is_empty()
    }

    fn next_piece(&mut self) -> Result<(Local<'static>, RemoteRegion)> {
        let ((range, remote), offset) = (&self.ranges[0], self.offset);
        self.offset = range.len().min(offset + LONGEST_PIECE);
        let local = self.local.slice(range.start + offset..range.start + self.offset)?;
        Ok((local, remote.slice(offset..self.offset)?))
    }

    /// Posts as much as there is room for, if any, and gives the key of its operation.
    fn post_next(&mut self, messages: &mut Messages, qp: &QueuePair) -> Result<Option<usize>> {
        let room = self.depth.saturating_sub(messages.operations.used_places()).min(self.batch_len);
        if !messages.has_posted(&mut self.mark) || room == 0 {
            return Ok(None);
        }
        let mut batch = self.spare.take().map_or_else(|| Batch::new(qp, self.batch_len), Ok)?;
        batch.clear();
        let is_read = self.opcode == Opcode::Read;
        let mut load = Load { opcode: self.opcode, places: 0, len: 0 };
        while load.places < room && self.has_more() {
            let (local, remote) = self.next_piece()?;
            let work = match is_read {
                // The last vouches for those before it.
                true if load.places + 1 == room || !self.has_more() => Work::read(local, remote).checked(),
                true => Work::read(local, remote),
                false => Work::write(local, remote),
            };
            load.places += qp.places(&work);
            batch.push(work)?;
            load.len += remote.len();
        }
        let posted = qp.post_batch(messages.operations.next_key() as u64, batch);
        Ok(Some(messages.record(posted, load, None)?))
    }
}
