//! The receive queue, and the messages that wait for `recv`.
//!
//! The inbox always owns a buffer for each place in the queue, so receiving needs no new locked memory. A message
//! is handed out in its buffer only in exchange for a spare one, and is otherwise copied to the heap.

use std::collections::VecDeque;
use std::sync::Arc;

use super::message::{Body, Message};
use super::spares::Spares;
use crate::net::config::Config;
use crate::net::locked_memory::Quota;
use crate::net::proto::messages::{Arrival, Machine, PeerEnd, WIDE};
use crate::verbs::{Buffer, QueuePair};
use crate::{Error, ErrorKind, Result};

pub const RECEIVE: u64 = u64::MAX - 1;

/// What a message on the heap costs beyond its bytes.
const OVERHEAD: usize = 64;

/// How many messages the program may hold in their buffers.
const MOST_LENT: usize = 16;

pub struct Inbox {
    /// The capacity of its own buffers, and the longest message that a plain peer may send.
    size: usize,
    plain_limit: usize,
    max_unread: usize,
    idle: Vec<Buffer>,

    /// Each place in the queue is posted, held by a message in its buffer, or vacant.
    posted: u32,
    held: u32,
    vacant: u32,
    /// The vacant places of frames that took no credit.
    uncredited: u32,
    posted_bytes: usize,

    arrived: VecDeque<(Body, Option<u32>)>,
    /// The message that is arriving in parts.
    partial: Vec<u8>,
    /// The bytes on the heap.
    unread: usize,
    /// Whether `recv` has found nothing, and has yet to get a message.
    is_awaited: bool,
    overrun: Overrun,
    /// How many messages have ever arrived, and their bytes.
    pub total: (u64, u64),
    /// Whether registering a wide buffer has failed, so that it is not tried for each part.
    is_starved: bool,
    /// For the wide buffers that are posted, from the first on.
    quota: Option<Quota>,
}

/// Whether a plain peer may have sent into an empty queue, which on iWARP looks like its close.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overrun {
    Impossible,
    /// Every receive was used up, the last time that one completed.
    Possible,
    /// The same, but there are receives again, and the success of this send would show that all is well.
    Unless(u64),
}

impl Inbox {
    pub fn new(buffers: Vec<Buffer>, size: usize, config: &Config) -> Self {
        Self {
            size,
            plain_limit: config.receive_size(),
            max_unread: config.unread_limit(),
            posted: 0,
            held: 0,
            vacant: buffers.len() as u32,
            uncredited: 0,
            posted_bytes: 0,
            idle: buffers,
            arrived: VecDeque::new(),
            partial: Vec::new(),
            unread: 0,
            is_awaited: false,
            overrun: Overrun::Impossible,
            total: (0, 0),
            is_starved: false,
            quota: None,
        }
    }

    pub fn posted(&self) -> u32 {
        self.posted
    }

    pub fn unread_count(&self) -> usize {
        self.arrived.len()
    }

    /// How much has come of the message that is arriving in parts.
    pub fn partial_len(&self) -> usize {
        self.partial.len()
    }

    pub fn may_have_overrun(&self) -> bool {
        self.overrun != Overrun::Impossible
    }

    pub fn note_send(&mut self, number: u64) {
        if self.overrun == Overrun::Possible && self.posted > 0 {
            self.overrun = Overrun::Unless(number);
        }
    }

    #[inline]
    pub fn note_success(&mut self, number: u64) {
        if self.overrun == Overrun::Unless(number) {
            self.overrun = Overrun::Impossible;
        }
    }

    /// Whether a frame's receive has yet to be replaced, before which nothing may be sent.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.uncredited > 0
    }

    /// Takes a frame with what the machine has made of it, and tells whether `recv` has news.
    #[inline(always)]
    pub fn receive(
        &mut self,
        mut buffer: Buffer,
        immediate: Option<u32>,
        arrival: Result<Arrival>,
        machine: &Machine,
        spares: &Spares,
    ) -> Result<bool> {
        self.unpost(&buffer);
        // Its sender has given it up.
        if !self.partial.is_empty() && !continues(&arrival, machine) {
            self.unread -= std::mem::take(&mut self.partial).len();
        }
        let has_news = match arrival {
            Ok(Arrival::Message { len }) => {
                buffer.truncate(len);
                self.hold(buffer, immediate);
                return Ok(true);
            }
            Ok(Arrival::Part { len, remaining, .. }) => self.append(&buffer[..len], remaining),
            Ok(Arrival::Control { took_credit }) => {
                self.uncredited += u32::from(!took_credit);
                Ok(false)
            }
            Err(error) => Err(error),
        };
        self.vacate(buffer, spares);
        has_news
    }

    pub fn receive_plain(&mut self, buffer: Buffer, immediate: Option<u32>, spares: &Spares) -> Result<()> {
        self.unpost(&buffer);
        self.overrun = if self.posted == 0 { Overrun::Possible } else { Overrun::Impossible };
        if buffer.len() > self.plain_limit {
            self.vacate(buffer, spares);
            return Err(self.too_large());
        }
        self.hold(buffer, immediate);
        Ok(())
    }

    /// Takes back the buffer of a receive that has failed, and gives the cause.
    #[cold]
    pub fn fail(&mut self, buffer: Option<Buffer>, error: Error, spares: &Spares) -> Error {
        if let Some(buffer) = buffer {
            self.unpost(&buffer);
            self.vacate(buffer, spares);
        }
        if error.kind() == ErrorKind::TooLarge { self.too_large() } else { error }
    }

    #[inline(always)]
    fn unpost(&mut self, buffer: &Buffer) {
        self.posted -= 1;
        self.posted_bytes -= buffer.capacity();
        if buffer.capacity() != self.size
            && let Some(quota) = &mut self.quota
        {
            quota.give_back(WIDE);
        }
    }

    #[inline(always)]
    fn hold(&mut self, buffer: Buffer, immediate: Option<u32>) {
        self.held += 1;
        self.count(buffer.len());
        self.arrived.push_back((Body::Registered(buffer), immediate));
    }

    #[inline]
    pub fn count(&mut self, len: usize) {
        self.total = (self.total.0 + 1, self.total.1 + len as u64);
    }

    #[cold]
    fn too_large(&self) -> Error {
        let cause = format!(
            "the message is larger than the receive buffer of {} bytes, which a plain connection cannot take",
            self.plain_limit
        );
        Error::new(ErrorKind::TooLarge, "receive", cause)
    }

    /// Tells whether that completes the message. Its memory grows with what has come, not with what was announced.
    fn append(&mut self, bytes: &[u8], remaining: usize) -> Result<bool> {
        let len = self.partial.len();
        if self.partial.capacity() - len < bytes.len() {
            let more = len.max(bytes.len()).min(bytes.len() + remaining);
            self.partial.try_reserve_exact(more).map_err(|_| Error::os("receive", libc::ENOMEM))?;
        }
        self.partial.extend_from_slice(bytes);
        self.unread += bytes.len();
        if remaining == 0 {
            self.unread += OVERHEAD;
            self.count(self.partial.len());
            self.arrived.push_back((Body::Heap(std::mem::take(&mut self.partial)), None));
        }
        Ok(remaining == 0)
    }

    #[inline]
    fn vacate(&mut self, buffer: Buffer, spares: &Spares) {
        self.vacant += 1;
        if buffer.capacity() == self.size { self.idle.push(buffer) } else { spares.give(buffer) }
    }

    /// The oldest message that has arrived.
    #[inline(always)]
    pub fn take(&mut self, spares: &Arc<Spares>) -> Option<Message> {
        self.is_awaited = self.arrived.is_empty();
        let (body, immediate) = self.arrived.pop_front()?;
        let body = match body {
            Body::Heap(bytes) => {
                self.unread -= bytes.len() + OVERHEAD;
                Body::Heap(bytes)
            }
            Body::Registered(buffer) => {
                self.held -= 1;
                let may_lend = Arc::strong_count(spares) <= MOST_LENT && buffer.capacity() == self.size;
                if let Some(spare) = may_lend.then(|| spares.take_usual()).flatten() {
                    self.vacate(spare, spares);
                    Body::Registered(buffer)
                } else {
                    let bytes = buffer.to_vec();
                    self.vacate(buffer, spares);
                    Body::Heap(bytes)
                }
            }
        };
        Some(Message::new(body, immediate, Arc::clone(spares)))
    }

    /// Moves messages from their buffers to the heap if the peer may be waiting for those. Tells whether it did.
    pub fn relieve(&mut self, machine: Option<&Machine>, spares: &Spares) -> bool {
        let is_pressing =
            machine.map_or(self.held > self.posted, |machine| machine.is_worth_a_grant(self.held));
        let does_spill = self.held > 0 && is_pressing && self.unread <= self.max_unread;
        if does_spill {
            self.spill(spares);
        }
        does_spill
    }

    fn spill(&mut self, spares: &Spares) {
        for index in (0..self.arrived.len()).rev() {
            if self.held == 0 {
                break;
            }
            let body = &mut self.arrived[index].0;
            let Body::Registered(buffer) = body else { continue };
            let bytes = buffer.to_vec();
            self.unread += bytes.len() + OVERHEAD;
            if let Body::Registered(buffer) = std::mem::replace(body, Body::Heap(bytes)) {
                self.held -= 1;
                self.vacate(buffer, spares);
            }
        }
    }

    /// Posts receives in the vacant places, as far as the bound on unread data allows.
    #[inline(always)]
    pub fn replenish(
        &mut self,
        qp: &QueuePair,
        mut machine: Option<&mut Machine>,
        spares: &Spares,
    ) -> Result<()> {
        if self.vacant == 0
            || machine.as_ref().is_some_and(|machine| machine.peer_end() == PeerEnd::Everything)
        {
            return Ok(());
        }
        let has_room = self.unread <= self.max_unread || (self.is_awaited && self.arrived.is_empty());
        while self.uncredited > 0 || (self.vacant > 0 && has_room) {
            let wants_wide = machine.as_ref().is_some_and(|machine| machine.wants_wide(self.posted_bytes));
            let wide = if wants_wide { self.wide_buffer(spares) } else { None };
            let is_wide = wide.is_some();
            let Some(buffer) = wide.or_else(|| self.idle.pop()) else { break };
            self.vacant -= 1;
            self.posted += 1;
            self.posted_bytes += buffer.capacity();
            if let Err(failure) = qp.post_receive(RECEIVE, buffer) {
                let (error, buffer) = failure.into_parts();
                return Err(self.fail(buffer, error, spares));
            }
            if let Some(machine) = &mut machine {
                machine.posted(self.uncredited == 0, is_wide);
            }
            self.uncredited = self.uncredited.saturating_sub(1);
        }
        Ok(())
    }

    /// Without locked memory for one, a long message is only slower.
    #[cold]
    fn wide_buffer(&mut self, spares: &Spares) -> Option<Buffer> {
        let quota = self.quota.get_or_insert_with(Quota::new);
        if !quota.take(WIDE) {
            return None;
        }
        let buffer = spares.take(WIDE).or_else(|| (!self.is_starved).then(|| spares.register(WIDE).ok())?);
        if buffer.is_none() {
            quota.give_back(WIDE);
            self.is_starved = true;
        }
        buffer
    }

    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    pub fn trim(&mut self) {
        self.is_starved = false;
        self.arrived.shrink_to(16);
    }

    /// Gives its buffers. Those with messages in them come too if they are `wanted`.
    pub fn close(&mut self, wanted: bool, spares: &Spares) -> Vec<Buffer> {
        if wanted {
            self.spill(spares);
        }
        self.quota = None;
        self.unread -= std::mem::take(&mut self.partial).len();
        std::mem::take(&mut self.idle)
    }
}

/// Whether the message that was arriving in parts still is, or has just been completed.
fn continues(arrival: &Result<Arrival>, machine: &Machine) -> bool {
    match arrival {
        Ok(Arrival::Part { is_first, .. }) => !is_first,
        _ => machine.is_mid_message(),
    }
}
