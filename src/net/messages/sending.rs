//! Posting messages and the caller's own work, under the lock. An error that leaves a
//! [fault](super::wire::Positions::fault) ends the connection, and any other only refuses the call.

use super::operations::{Load, address_of};
use super::state::{Messages, Overrun};
use crate::net::proto::messages::{Link, Machine, Outgoing, Purpose, TRAILER, Terms, Ticket};
use crate::net::proto::unsent::Unsent;
use crate::verbs::ring::{Rings, Verb};
use crate::verbs::{Opcode, Work, WorkError};
use crate::{Error, ErrorKind, Result};

/// Messages.
impl Messages {
    /// Whether a message of `len` bytes lacks room that a completion may have made by now.
    pub(super) fn lacks_room(&self, rings: &Rings, len: usize) -> bool {
        let (queued, credits) =
            self.machine.as_ref().map_or((0, 1), |machine| (machine.queued(), machine.credits()));
        queued == 0 && (credits == 0 || !rings.can_send(len + TRAILER))
    }

    /// The usual cases of [`Self::send`]: a message joins others in the queue, or has room to go as one frame. Tells
    /// whether it did.
    #[inline(always)]
    pub(super) fn send_at_once(&mut self, rings: &mut Rings, message: Unsent<'_>) -> bool {
        let ((Some(machine), mut wire), len) = (self.on(rings), message.len()) else { return false };
        let is_sent = match machine.queued() {
            0 if machine.can_send_whole(len) && wire.rings.can_send(len + TRAILER) => {
                machine.send_whole(&mut wire, message).is_ok() && wire.submit().is_ok()
            }
            0 => false,
            _ => machine.enqueue(message),
        };
        if is_sent {
            let queued = machine.queued();
            self.count_message(len, queued);
        }
        is_sent
    }

    /// Sends as much of a message as there is room for, and tells whether that was the last of it.
    pub(super) fn send(
        &mut self,
        rings: &mut Rings,
        message: &mut Outgoing<'_>,
        may_wait: bool,
    ) -> Result<bool> {
        let (Some(machine), mut wire) = self.on(rings) else { return self.send_plain(rings, message) };
        check_len(
            "send",
            message.len,
            machine.theirs().max_message as usize,
            "the peer's `max_message_size`",
        )?;
        let is_done = machine.send(&mut wire, message, may_wait)?;
        let (queued, credits) = (machine.queued(), machine.credits());
        wire.submit()?;
        if is_done {
            self.count_message(message.len, queued);
        } else if credits == 0 {
            self.count_wait();
        }
        Ok(is_done)
    }

    /// Such a peer acknowledges nothing, so each send asks for its completion.
    fn send_plain(&mut self, rings: &mut Rings, message: &mut Outgoing<'_>) -> Result<bool> {
        let ((_, mut wire), len) = (self.on(rings), message.len);
        if wire.room_for(len, len)?.is_none() {
            return Ok(false);
        }
        let end = wire.stage(Verb::Send, len, len.max(1), true, |bytes| message.rest.fill(bytes))?;
        wire.submit()?;
        if self.overrun == Overrun::Possible && self.inbox.posted() > 0 {
            self.overrun = Overrun::Unless(end);
        }
        self.stats.work_in_flight += 1;
        self.count_message(len, 0);
        Ok(true)
    }

    /// The connection now answers for a message, of which `unposted` bytes or those ahead of it have yet to go.
    #[inline]
    pub(super) fn count_message(&mut self, len: usize, unposted: usize) {
        self.positions.last_message = self.positions.posted + unposted as u64;
        self.stats.messages_sent += 1;
        self.stats.bytes_sent += len as u64;
    }

    /// Counts a wait for credits once, however often the sender looks.
    fn count_wait(&mut self) {
        self.stats.credit_waits += u64::from(!std::mem::replace(&mut self.awaits_credit, true));
    }
}

/// The caller's own work.
impl Messages {
    /// Whether the messages that were queued at the first call are posted, so that one-sided work does not pass them.
    pub(super) fn has_posted(&self, mark: &mut Option<u64>) -> bool {
        let queued = self.machine.as_ref().map_or(0, Machine::queued);
        self.positions.framed() >= *mark.get_or_insert(self.positions.framed() + queued as u64)
    }

    /// Whether work that takes one of the peer's receives can be posted now. If it is a send, that is announced.
    pub(super) fn prepare_message(
        &mut self,
        rings: &mut Rings,
        work: &Work<'_>,
        ticket: &mut Option<Ticket>,
        may_wait: bool,
    ) -> Result<bool> {
        // The announcement takes a place, and so may a void.
        let has_places = rings.sends_in_flight() + 2 <= rings.send_slots();
        let (Some(machine), mut wire) = self.on(rings) else { return Ok(true) };
        let (is_send, Terms { max_message, buffer_size, .. }) =
            (work.opcode() == Opcode::Send, *machine.theirs());
        if is_send {
            let most = buffer_size.min(max_message) as usize;
            check_len(
                "start the send",
                work.len(),
                most,
                "the peer's receive buffers; `send` takes any size",
            )?;
        }
        let has_credits = machine.credits() > u16::from(is_send);
        let may_go = has_credits
            && machine.is_next(*ticket)
            && (!is_send || (has_places && machine.announce_raw(&mut wire, work.len())?));
        if may_wait && !may_go {
            machine.join_line(ticket);
        }
        wire.submit()?;
        if !has_credits {
            self.count_wait();
        }
        Ok(may_go)
    }

    /// Posts work that has room and is [prepared](Self::prepare_message), and gives the key of its operation.
    pub(super) fn start(&mut self, rings: &mut Rings, work: Work<'_>) -> Result<usize, WorkError> {
        let (opcode, len, address, is_message) =
            (work.opcode(), work.len(), work.buffer().map(address_of), takes_receive(&work));
        let (key, work) = (self.operations.next_key(), work.checked());
        let load = Load { opcode, places: rings.qp().places(&work), len: len as u64 };
        let outcome = self.record(rings.qp().post(work.signalled().token(key as u64)), load, address);
        self.stats.messages_sent += u64::from(is_message && outcome.is_ok());
        match self.on(rings) {
            (Some(machine), wire) if is_message && outcome.is_ok() => {
                machine.spend_credit(wire.positions.posted)
            }
            // A send of another length than was announced is void.
            (Some(machine), mut wire) if opcode == Opcode::Send => {
                let void = &[0][..usize::from(len == 0)];
                let sent = wire.send(&mut Unsent::of(&[]), 0, void, Purpose::Control);
                machine.spend_credit(wire.positions.posted);
                let _ = sent.and_then(|_| wire.submit());
            }
            _ => {}
        }
        outcome
    }

    /// Enters work that was posted under the next key of the operations, and gives that.
    pub(super) fn record(
        &mut self,
        posted: Result<(), WorkError>,
        load: Load,
        buffer: Option<usize>,
    ) -> Result<usize, WorkError> {
        match posted {
            // Work that is queued may complete, even if the device failed to start it.
            Err(failure) if failure.is_queued => self.positions.fault = Some(failure.into()),
            posted => posted?,
        }
        match load.opcode {
            Opcode::Send => self.stats.bytes_sent += load.len,
            Opcode::Write => self.stats.bytes_written += load.len,
            Opcode::Read => self.stats.bytes_read += load.len,
            _ => {}
        }
        let start = self.positions.posted;
        self.positions.make_way(load.len.max(1));
        self.positions.posted += load.len.max(1);
        Ok(self.operations.insert(start..self.positions.posted, load, buffer))
    }
}

/// Whether it uses up one of the peer's receives.
pub fn takes_receive(work: &Work<'_>) -> bool {
    work.opcode() == Opcode::Send || work.has_immediate()
}

fn check_len(operation: &'static str, len: usize, most: usize, limit: &str) -> Result<()> {
    if len <= most {
        return Ok(());
    }
    Err(Error::new(ErrorKind::TooLarge, operation, format!("{len} bytes exceed the {most} of {limit}")))
}
