//! The messages that wait for `recv`, and the receives that are posted for more.
//!
//! What arrives is copied to the heap at once, so its receive is free again. The peer is held back only by the bounds
//! on unread data: beyond those, receives stay vacant.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::heap::{GRANULE, HeapShare};
use super::message::{Message, Origin};
use crate::net::config::Config;
use crate::net::locked_memory::Budget;
use crate::net::proto::messages::{
    Arrival, HEADER, LARGE_BUFFER, LONGEST_RECORD, MOST_QUEUED, Machine, Packed, PeerEnd, Records,
};
use crate::net::proto::unsent::Unsent;
use crate::verbs::ProtectionDomain;
use crate::verbs::ring::{Layout, Rings};
use crate::{Error, ErrorKind, Result};

/// What a message in a vector of its own costs beyond its bytes.
const OVERHEAD: usize = 64;
/// While the process is at its bound, a message must grow by this much within so many ticks.
const LEAST_PROGRESS: (usize, u8) = (1 << 20, 100);

/// A message in a vector of its own, with its immediate data.
type Other = (Vec<u8>, Option<u32>);

pub struct Inbox {
    origin: Arc<Origin>,
    slots: u32,
    slot_len: usize,
    posted: u32,

    /// All messages in order, with a placeholder for each of the `others`: those that are long or have immediate data.
    records: Records,
    others: VecDeque<Other>,
    other_bytes: usize,
    count: usize,
    /// The message that is arriving in parts. Its memory grows with what has come, not with what was announced.
    partial: Vec<u8>,
    /// How many messages have ever arrived, and their bytes.
    pub total: (u64, u64),

    max_unread: usize,
    heap: HeapShare,
    /// The bytes that the peer was told it may still send, whatever the bounds say by then.
    promised: usize,
    /// Whether `recv` has found nothing, and has yet to get a message.
    is_awaited: bool,
    /// Whether taking a message changes what the bounds allow.
    is_near_bound: bool,
    /// The length of `partial` when it had last made progress, and the ticks since.
    stall: (usize, u8),
}

impl Inbox {
    pub fn new(pd: &ProtectionDomain, layout: Layout, config: &Config) -> Self {
        Self {
            origin: Arc::new(Origin { pd: pd.clone(), receive_size: config.receive_size() }),
            slots: layout.receive_slots,
            slot_len: layout.receive_len,
            posted: 0,
            records: Records::default(),
            others: VecDeque::new(),
            other_bytes: 0,
            count: 0,
            partial: Vec::new(),
            total: (0, 0),
            max_unread: config.unread_limit(),
            heap: HeapShare::new(config.heap_limit()),
            promised: 0,
            is_awaited: false,
            is_near_bound: false,
            stall: (0, 0),
        }
    }

    pub fn posted(&self) -> u32 {
        self.posted
    }

    #[inline]
    pub fn unread_count(&self) -> usize {
        self.count
    }

    /// How much has come of the message that is arriving in parts.
    pub fn partial_len(&self) -> usize {
        self.partial.len() + self.records.unfinished()
    }

    #[inline]
    pub fn is_near_bound(&self) -> bool {
        self.is_near_bound
    }

    /// The usual case of [`Self::receive`]: a message with no immediate data, while no other has begun.
    #[inline]
    pub fn receive_short(&mut self, message: &[u8]) {
        self.records.push(Unsent::of(message));
        (self.posted, self.count) = (self.posted - 1, self.count + 1);
        self.promised = self.promised.saturating_sub(message.len() + HEADER);
        self.total = (self.total.0 + 1, self.total.1 + message.len() as u64);
    }

    /// Takes what a receive has brought, and tells whether `recv` has news. `continues` says that a message has begun
    /// and not ended.
    pub fn receive(&mut self, arrival: Arrival<'_>, immediate: Option<u32>, continues: bool) -> Result<bool> {
        self.posted -= 1;
        let is_kept = if let Arrival::Part { is_first, .. } = arrival { !is_first } else { continues };
        if !is_kept && !self.partial.is_empty() {
            // Its sender has given it up.
            self.take_partial();
        }
        let (count, len) = match arrival {
            Arrival::Message(bytes) if bytes.len() <= LONGEST_RECORD && immediate.is_none() => {
                self.records.push(Unsent::of(bytes));
                (1, bytes.len())
            }
            Arrival::Message(bytes) => (1, self.append(bytes, 0, immediate)?),
            Arrival::Packed(packed) => self.records.extend(packed)?,
            Arrival::Part { bytes, remaining, .. } => {
                (usize::from(remaining == 0), self.append(bytes, remaining, None)?)
            }
            Arrival::Nothing => return Ok(false),
        };
        // Even an empty message uses some of the promise up.
        let used = match arrival {
            Arrival::Part { bytes, .. } | Arrival::Packed(Packed { bytes, .. }) => bytes.len(),
            _ if immediate.is_some() => self.slot_len,
            _ => len + count * HEADER,
        };
        self.promised = self.promised.saturating_sub(used);
        self.count += count;
        self.total = (self.total.0 + count as u64, self.total.1 + len as u64);
        Ok(count > 0)
    }

    /// Gives the length of the message if this completes it.
    fn append(&mut self, bytes: &[u8], remaining: usize, immediate: Option<u32>) -> Result<usize> {
        let len = self.partial.len();
        if self.partial.capacity() - len < bytes.len() {
            let more = len.max(bytes.len()).min(bytes.len() + remaining);
            self.partial.try_reserve_exact(more).map_err(|_| Error::os("receive", libc::ENOMEM))?;
        }
        self.partial.extend_from_slice(bytes);
        if remaining > 0 {
            return Ok(0);
        }
        let message = self.take_partial();
        self.other_bytes += len + bytes.len() + OVERHEAD;
        self.records.push_placeholder();
        self.others.push_back((message, immediate));
        Ok(len + bytes.len())
    }

    fn take_partial(&mut self) -> Vec<u8> {
        self.heap.repay();
        self.stall = (0, 0);
        mem::take(&mut self.partial)
    }

    /// The oldest message.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Message> {
        let (bytes, immediate) = match self.next()? {
            Some(bytes) => (bytes.to_vec(), None),
            None => self.take_other()?,
        };
        Some(Message { bytes, immediate, origin: Arc::clone(&self.origin) })
    }

    /// Puts it in place of what `into` holds.
    #[inline(always)]
    pub fn take_into(&mut self, into: &mut Vec<u8>) -> Option<()> {
        let Some(bytes) = self.next()? else { return self.swap_other(into) };
        into.clear();
        into.extend_from_slice(bytes);
        Some(())
    }

    #[inline]
    fn next(&mut self) -> Option<Option<&[u8]>> {
        self.is_awaited = self.count == 0;
        self.count = self.count.checked_sub(1)?;
        self.records.pop()
    }

    fn take_other(&mut self) -> Option<Other> {
        self.others.pop_front().inspect(|(bytes, _)| self.other_bytes -= bytes.len() + OVERHEAD)
    }

    /// The old memory serves the next long message.
    #[inline(never)]
    fn swap_other(&mut self, into: &mut Vec<u8>) -> Option<()> {
        let mut old = mem::replace(into, self.take_other()?.0);
        if self.partial.is_empty() {
            old.clear();
            self.partial = old;
        }
        Some(())
    }

    /// Brings its share of the process's bound up to date, and gives the bytes.
    #[inline]
    pub fn count_unread(&mut self) -> usize {
        let unread = self.records.len() + self.other_bytes + self.partial.len();
        self.heap.set(unread);
        unread
    }

    /// Posts the vacant receives, as far as the bounds allow.
    #[inline]
    pub fn replenish(
        &mut self,
        rings: &mut Rings,
        machine: Option<&mut Machine>,
        budget: &mut Budget,
    ) -> Result<()> {
        let vacant = self.slots - self.posted;
        if (vacant == 0 && !self.is_near_bound)
            || machine.as_ref().is_some_and(|it| it.peer_end() == PeerEnd::Everything)
        {
            return Ok(());
        }
        let (unread, is_exhausted) = (self.count_unread(), self.heap.is_exhausted());
        let is_crowded = is_exhausted && unread >= GRANULE;
        let is_within = self.promised > 0 || (unread <= self.max_unread && !is_crowded);
        let mut count = if is_within { vacant } else { self.room_beyond_bound(vacant, is_crowded) };

        let mut large = 0;
        if let Some(machine) = machine {
            count = count.max(machine.owed_receives());
            let mut room =
                self.posted as usize * self.slot_len + rings.large_receives() as usize * LARGE_BUFFER;
            let wanted = machine.large_wanted(count, room);
            if wanted > 0 || machine.is_mid_message() {
                large = provide_large(wanted, rings, budget);
            }
            machine.posted(count, large);
            room += count as usize * self.slot_len + large as usize * LARGE_BUFFER + MOST_QUEUED;
            machine.has_spare_room = unread + room <= self.max_unread && !is_exhausted;
            self.promised = if machine.has_spare_room { room } else { self.promised };
        }
        self.posted += count;
        self.is_near_bound = count < vacant || unread >= GRANULE;
        rings.post_receives(count, large)
    }

    #[cold]
    fn room_beyond_bound(&mut self, vacant: u32, is_crowded: bool) -> u32 {
        if self.is_awaited && self.count == 0 {
            return if !is_crowded || self.heap.overdraw() { vacant } else { 0 };
        }
        // The bound is on what waits beyond one message for each receive.
        let has_only_short =
            self.partial.is_empty() && self.other_bytes <= self.count * (self.slot_len + OVERHEAD);
        if has_only_short { vacant.saturating_sub(self.count.try_into().unwrap_or(u32::MAX)) } else { 0 }
    }

    pub fn needs_ticks(&self) -> bool {
        let is_withholding = self.is_near_bound && self.heap.is_exhausted();
        is_withholding || self.partial.capacity() >= GRANULE || self.records.has_surplus()
    }

    /// Frees what only a burst has needed if `is_quiet`. Fails if the peer stalls while others wait for the memory.
    pub fn tick(&mut self, is_quiet: bool) -> Result<()> {
        if is_quiet {
            self.records.trim();
            self.others.shrink_to(16);
            self.partial.shrink_to(if self.partial.is_empty() { 0 } else { usize::MAX });
        }
        let (len, (mark, ticks)) = (self.partial.len(), self.stall);
        let is_in_the_way = len >= GRANULE && self.posted == self.slots && self.heap.is_exhausted();
        self.stall =
            if is_in_the_way && len < mark + LEAST_PROGRESS.0 { (mark, ticks + 1) } else { (len, 0) };
        if self.stall.1 < LEAST_PROGRESS.1 {
            return Ok(());
        }
        let cause =
            "the peer stalled in the middle of a message, while the process had no memory left for others";
        Err(Error::new(ErrorKind::ResourceExhausted, "receive", cause))
    }

    /// Nothing more will arrive.
    pub fn close(&mut self) {
        self.take_partial();
        self.is_near_bound = self.count_unread() >= GRANULE;
    }

    #[cold]
    pub fn too_large(&self) -> Error {
        let cause = format!(
            "the message is larger than the receive buffer of {} bytes, which a plain connection cannot take",
            self.origin.receive_size
        );
        Error::new(ErrorKind::TooLarge, "receive", cause)
    }

    /// The longest message that a plain peer may send.
    pub fn plain_limit(&self) -> usize {
        self.origin.receive_size
    }
}

/// Has up to `wanted` large buffers ready, and says how many. Without them, it is only slower.
fn provide_large(wanted: u32, rings: &mut Rings, budget: &mut Budget) -> u32 {
    if wanted > 0 && budget.is_over() {
        rings.free_spare_receives();
    }
    while rings.spare_receives() < wanted {
        if budget
            .charge_receive(LARGE_BUFFER)
            .is_none_or(|charge| rings.add_spare_receive(LARGE_BUFFER, charge).is_err())
        {
            budget.refuse();
            break;
        }
    }
    budget.note_use();
    wanted.min(rings.spare_receives())
}
