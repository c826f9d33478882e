//! Posting messages, operations and the protocol's own frames.

use super::send_queue::Purpose;
use super::state::{Messages, Outgoing};
use crate::net::proto::messages::{LONGEST_TRAILER, Machine, PeerEnd, TRAILER, Terms, Trailer, WIDE};
use crate::net::queues::address_of;
use crate::net::reactor::Interest;
use crate::verbs::{Buffer, Opcode, QueuePair, Work, WorkError};
use crate::{Error, ErrorKind, Result};

/// Marks the tokens of the receives that the caller posts.
pub const CALLERS_RECEIVE: u64 = 1 << 62;

/// The most bytes that one hold of the lock copies into sends. The reactor takes that lock too.
const MOST_COPIED: usize = 4 * WIDE;

/// How far the sending of one message has come.
#[derive(Default)]
pub struct Transfer {
    pub offset: usize,
    /// A copy of the whole message, which was too long to make under the lock.
    pub copy: Option<Buffer>,
    /// There is no locked memory for such a copy.
    pub is_starved: bool,
}

pub enum Step {
    Done,
    /// Call again, after letting go of the lock.
    Continue,
    /// The same, with a copy in a buffer of this size.
    NeedsCopy(usize),
}

impl Messages {
    /// Sends `data` if it is short enough to go inline and nothing is in its way, and tells whether it did.
    #[inline(always)]
    pub(super) fn send_short(&mut self, qp: &QueuePair, data: &[u8]) -> bool {
        let is_free =
            matches!(self.outgoing, Outgoing::None) && self.queue.has_room() && !self.inbox.is_behind();
        let fits = data.len() + TRAILER <= self.queue.max_inline();
        let machine = self.machine.as_mut().filter(|_| is_free && fits);
        let Some(trailer) = machine.and_then(|machine| machine.send_whole(data.len())) else { return false };
        // The machine has counted the frame, so a failure to post it ends the connection.
        match self.queue.send_inline(qp, [data, &trailer], Purpose::Copy) {
            Ok(()) => self.note_post(Opcode::Send, data.len() as u64),
            Err(failure) => self.queue.fault = Some(failure.into()),
        }
        true
    }

    /// Sends as much of `data` as there is room for. `None` has to wait.
    #[inline]
    pub(super) fn send(
        &mut self,
        qp: &QueuePair,
        data: &[u8],
        transfer: &mut Transfer,
    ) -> Result<Option<Step>> {
        let Some(machine) = &self.machine else { return self.send_plain(qp, data, transfer) };
        let Terms { max_message, buffer_size, .. } = *machine.theirs();
        if transfer.offset == 0 {
            check_len("send", data.len(), max_message as usize, "the peer's `max_message_size`")?;
            if !matches!(self.outgoing, Outgoing::None) {
                return Ok(None);
            }
            let len = data.len() + TRAILER;
            if len > WIDE && len <= buffer_size as usize && transfer.copy.is_none() && !transfer.is_starved {
                return Ok(self.may_send(1).then_some(Step::NeedsCopy(len)));
            }
        }
        let start = transfer.offset;
        let is_done =
            self.send_parts(qp, data.len(), &data[start..], &mut transfer.offset, &mut transfer.copy);
        if transfer.offset > 0 {
            self.outgoing = if matches!(is_done, Ok(true)) { Outgoing::None } else { Outgoing::Borrowed };
        }
        Ok(if is_done? { Some(Step::Done) } else { (transfer.offset > start).then_some(Step::Continue) })
    }

    #[inline]
    pub(super) fn may_send(&mut self, credits: u16) -> bool {
        if self.machine.as_ref().is_some_and(|machine| machine.credits() < credits) {
            self.note_wait();
            return false;
        }
        self.may_post && self.queue.has_room() && !self.inbox.is_behind()
    }

    /// Sends `rest`, which is a message of `total` bytes from `offset` on. Tells whether all of it has gone.
    #[inline]
    fn send_parts(
        &mut self,
        qp: &QueuePair,
        total: usize,
        mut rest: &[u8],
        offset: &mut usize,
        copy: &mut Option<Buffer>,
    ) -> Result<bool> {
        let limit = *offset + MOST_COPIED;
        while *offset < limit && self.may_send(1) {
            let Some(size) = self.machine.as_ref().map(Machine::next_buffer_size) else { break };
            let is_copied = copy.is_some();
            let (buffer, len) = match copy.take() {
                Some(buffer) => (Some(buffer), total),
                None => match self.room_for_part(qp, total, *offset, size.min(WIDE))? {
                    Some(room) => room,
                    None => break,
                },
            };
            let Some(machine) = &mut self.machine else { break };
            let trailer = machine.send_part(total, *offset, len);
            let payload = if is_copied { &[] } else { &rest[..len] };
            self.send_frame(qp, buffer, [payload, &trailer], Purpose::Copy)?;
            rest = &rest[len..];
            *offset += len;
            if rest.is_empty() {
                self.note_post(Opcode::Send, total as u64);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A buffer unless it goes inline, and the length of the part. `None` waits for an earlier copy's memory.
    #[inline]
    fn room_for_part(
        &self,
        qp: &QueuePair,
        total: usize,
        offset: usize,
        size: usize,
    ) -> Result<Option<(Option<Buffer>, usize)>> {
        let len = Machine::part_len(total, offset, size);
        let needed = if offset + len == total { len + TRAILER } else { size };
        match self.buffer_for(qp, needed) {
            Ok(buffer) => Ok(Some((buffer, len))),
            Err(error) if error.kind() != ErrorKind::ResourceExhausted => Err(error),
            Err(_) if self.queue.unfinished_copies > 0 => Ok(None),
            // Short of locked memory, it takes shorter parts.
            Err(error) => {
                let buffer = self.spares.take_usual();
                let size = buffer.as_ref().map_or(qp.max_inline(), Buffer::capacity).min(size);
                if size <= LONGEST_TRAILER {
                    return Err(error);
                }
                Ok(Some((buffer, Machine::part_len(total, offset, size))))
            }
        }
    }

    /// `None` if so many bytes go inline.
    #[inline]
    pub(super) fn buffer_for(&self, qp: &QueuePair, len: usize) -> Result<Option<Buffer>> {
        if len <= qp.max_inline() {
            return Ok(None);
        }
        self.spares.take(len).map_or_else(|| self.spares.register(len), Ok).map(Some)
    }

    /// The machine has counted the frame, so a failure to post it ends the connection.
    #[inline]
    fn send_frame(
        &mut self,
        qp: &QueuePair,
        buffer: Option<Buffer>,
        bytes: [&[u8]; 2],
        purpose: Purpose,
    ) -> Result<()> {
        self.queue
            .send(qp, buffer, bytes, purpose)
            .map_err(|failure| self.queue.fault.insert(failure.into()).clone())
    }

    fn send_control(
        &mut self,
        qp: &QueuePair,
        purpose: Purpose,
        frame: impl FnOnce(&mut Machine) -> Option<Trailer>,
    ) -> Result<()> {
        let buffer = self.buffer_for(qp, LONGEST_TRAILER)?;
        match self.machine.as_mut().and_then(frame) {
            Some(trailer) => self.send_frame(qp, buffer, [&[], &trailer], purpose),
            None => {
                buffer.into_iter().for_each(|buffer| self.spares.give(buffer));
                Ok(())
            }
        }
    }

    fn send_plain(&mut self, qp: &QueuePair, data: &[u8], transfer: &mut Transfer) -> Result<Option<Step>> {
        if !self.may_send(0) {
            return Ok(None);
        }
        let (buffer, payload) = match transfer.copy.take() {
            Some(copy) => (Some(copy), &[][..]),
            // An earlier copy will free its memory.
            None if transfer.is_starved && self.queue.unfinished_copies > 0 => return Ok(None),
            None if data.len() > WIDE => return Ok(Some(Step::NeedsCopy(data.len()))),
            None => match self.buffer_for(qp, data.len()) {
                Err(error)
                    if error.kind() == ErrorKind::ResourceExhausted && self.queue.unfinished_copies > 0 =>
                {
                    return Ok(None);
                }
                buffer => (buffer?, data),
            },
        };
        self.inbox.note_send(self.queue.next());
        self.queue.send(qp, buffer, [payload, &[]], Purpose::Copy)?;
        self.note_post(Opcode::Send, data.len() as u64);
        Ok(Some(Step::Done))
    }

    /// Whether `work` can be posted now.
    pub(super) fn may_start(&mut self, work: &Work<'_>) -> Result<bool> {
        let Some(machine) = self.machine.as_ref().filter(|_| takes_receive(work)) else {
            return Ok(self.may_send(0));
        };
        let is_send = work.opcode() == Opcode::Send;
        if is_send {
            let Terms { max_message, buffer_size, .. } = *machine.theirs();
            let most = buffer_size.min(max_message) as usize;
            check_len(
                "start the send",
                work.len(),
                most,
                "the peer's receive buffers; `send` takes any size",
            )?;
        }
        Ok(matches!(self.outgoing, Outgoing::None) && self.may_send(1 + u16::from(is_send)))
    }

    /// Posts work that [may start](Self::may_start), and gives the key of its operation.
    pub(super) fn start(&mut self, qp: &QueuePair, work: Work<'_>) -> Result<usize, WorkError> {
        let (opcode, len, address) = (work.opcode(), work.len(), work.buffer().map(address_of));
        let (is_counted, is_announced) =
            (takes_receive(&work), opcode == Opcode::Send && self.machine.is_some());
        if is_announced
            && let Err(error) =
                self.send_control(qp, Purpose::Control, |machine| Some(machine.announce_raw(len)))
        {
            return Err(work.refuse(error));
        }
        let outcome = self.queue.post(qp, work, Purpose::Operation(self.operations.next_key()));
        if let Some(machine) = &mut self.machine
            && (is_announced || (is_counted && outcome.is_ok()))
        {
            machine.send_raw();
        }
        if outcome.is_ok() {
            self.note_post(opcode, len as u64);
            self.stats.messages_sent += u64::from(is_counted && opcode == Opcode::Write);
        }
        if is_announced && outcome.is_err() {
            // A send of another length than was announced is void.
            let void = &[0][..usize::from(len == 0)];
            let sent = self
                .buffer_for(qp, void.len())
                .and_then(|buffer| self.send_frame(qp, buffer, [void, &[]], Purpose::Control));
            self.queue.fault = self.queue.fault.take().or(sent.err());
        }
        outcome.map(|()| self.operations.insert(address, opcode != Opcode::Read))
    }

    pub(super) fn start_receive(&mut self, qp: &QueuePair, buffer: Buffer) -> Result<usize, WorkError> {
        let address = address_of(&buffer);
        qp.post_receive(CALLERS_RECEIVE | self.operations.next_key() as u64, buffer)?;
        Ok(self.operations.insert(Some(address), false))
    }

    /// Posts what the protocol has due: a grant, the rest of a message, and then the goodbye.
    #[cold]
    pub(super) fn send_due(&mut self, qp: &QueuePair) -> Result<Interest> {
        let may_post =
            |this: &Self| this.may_post && this.queue.has_room_for_control() && !this.inbox.is_behind();
        if may_post(self) && self.machine.as_ref().is_some_and(Machine::owes_grant) {
            self.send_control(qp, Purpose::Control, |machine| Some(machine.grant()))?;
        }
        let mut changed = Interest::NONE;
        if matches!(self.outgoing, Outgoing::Left { .. })
            && self.peer_end() != PeerEnd::Everything
            && let Outgoing::Left { bytes, start, sent } =
                std::mem::replace(&mut self.outgoing, Outgoing::None)
        {
            let mut offset = start + sent;
            let outcome = self.send_parts(qp, start + bytes.len(), &bytes[sent..], &mut offset, &mut None);
            match outcome {
                Ok(true) => changed = Interest::WRITE | Interest::FLUSH,
                _ => self.outgoing = Outgoing::Left { bytes, start, sent: offset - start },
            }
            outcome?;
        }
        let is_last = !matches!(self.outgoing, Outgoing::Left { .. });
        if is_last && may_post(self) && self.machine.as_ref().is_some_and(Machine::owes_end) {
            self.send_control(qp, Purpose::Goodbye, Machine::next_end)?;
        }
        Ok(changed)
    }
}

/// Whether it uses up one of the peer's receives.
pub fn takes_receive(work: &Work<'_>) -> bool {
    work.opcode() == Opcode::Send || work.has_immediate()
}

#[inline]
fn check_len(operation: &'static str, len: usize, most: usize, limit: &str) -> Result<()> {
    if len <= most {
        return Ok(());
    }
    Err(Error::new(ErrorKind::TooLarge, operation, format!("{len} bytes exceed the {most} of {limit}")))
}
