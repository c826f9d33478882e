//! The traffic of a `Connection`: the crate's protocol if the peer speaks it, and else plain verbs.

use super::operations::Outcome;
use super::state::{Messages, Overrun};
use crate::net::conn::{Progress, Traffic};
use crate::net::proto::lifecycle::End;
use crate::net::proto::messages::{Arrival, LONGEST_RECORD, Machine, PeerEnd};
use crate::net::reactor::Interest;
use crate::net::stats::Stats;
use crate::verbs::provider::NOWHERE;
use crate::verbs::ring::{Received, Rings, Verb};
use crate::verbs::{Buffer, Completion, Opcode};
use crate::{Error, ErrorKind, Result};

impl Messages {
    #[inline(never)]
    fn receive(&mut self, Received { bytes, immediate }: Received<'_>) -> Result<Interest> {
        let Some(machine) = &mut self.machine else {
            return self.receive_plain(bytes.unwrap_or_default(), immediate);
        };
        let (credits, peer_end) = (machine.credits(), machine.peer_end());
        let arrival = machine.receive(bytes)?;
        let has_news = self.inbox.receive(arrival, immediate, machine.is_mid_message())?;
        let has_credits = machine.credits() > credits;
        self.awaits_credit &= !has_credits;
        Ok(Interest::READ.only_if(has_news)
            | (Interest::WRITE | Interest::FLUSH).only_if(has_credits)
            | Interest::ALL.only_if(machine.peer_end() != peer_end))
    }

    fn receive_plain(&mut self, bytes: &[u8], immediate: Option<u32>) -> Result<Interest> {
        if bytes.len() > self.inbox.plain_limit() {
            return Err(self.inbox.too_large());
        }
        self.inbox.receive(Arrival::Message(bytes), immediate, false)?;
        self.overrun = if self.inbox.posted() == 0 { Overrun::Possible } else { Overrun::Impossible };
        Ok(Interest::READ)
    }

    #[inline(never)]
    fn transmit(&mut self, rings: &mut Rings) -> Result<Interest> {
        let (Some(machine), mut wire) = self.on(rings) else { return Ok(Interest::NONE) };
        let unsent = machine.unsent();
        let outcome = machine.transmit(&mut wire).and_then(|()| wire.submit());
        let has_moved = machine.unsent() < unsent;
        self.is_stopped |= outcome.is_err();
        outcome.map(|()| (Interest::WRITE | Interest::FLUSH).only_if(has_moved))
    }
}

impl Traffic for Messages {
    const IS_WRITTEN_TO: bool = false;

    fn start_sending(&mut self, _: &mut Rings) {
        self.may_post = true;
    }

    #[inline]
    fn on_received(&mut self, received: Received<'_>) -> Result<Interest> {
        if self.is_deaf {
            return Ok(Interest::NONE);
        }
        if let (Some(machine), Received { bytes: Some(bytes), immediate: None }) =
            (&mut self.machine, &received)
            && bytes.len() <= LONGEST_RECORD
            && let Some(message) = machine.receive_whole(bytes)
        {
            self.inbox.receive_short(message);
            return Ok(Interest::READ);
        }
        self.receive(received).inspect_err(|_| self.is_deaf = true)
    }

    #[inline]
    fn on_sent(&mut self, end: u64) -> Interest {
        self.positions.completed = end;
        if !self.is_iwarp() {
            self.on_delivered(end);
        }
        self.stats.work_in_flight = self.stats.work_in_flight.saturating_sub(1);
        if matches!(self.overrun, Overrun::Unless(send) if send <= end) {
            self.overrun = Overrun::Impossible;
        }
        Interest::WRITE | Interest::FLUSH
    }

    fn on_failure(&mut self, opcode: Opcode, error: Error) -> Error {
        self.is_stopped |= opcode != Opcode::Receive;
        if opcode == Opcode::Receive && error.kind() == ErrorKind::TooLarge {
            self.inbox.too_large()
        } else {
            error
        }
    }

    fn on_work(&mut self, completion: Completion) -> Interest {
        let (key, opcode, is_success) =
            (completion.token() as usize, completion.opcode(), completion.is_success());
        if opcode.is_receive() && is_success {
            self.inbox.total = (self.inbox.total.0 + 1, self.inbox.total.1 + completion.byte_len() as u64);
        }
        match self.operations.complete(key, Outcome::Completed(completion)).filter(|_| is_success) {
            // On iWARP any other completion only says that TCP has the bytes.
            Some(end) if opcode == Opcode::Read || !self.is_iwarp() => self.on_delivered(end),
            Some(end) => self.positions.last_work = self.positions.last_work.max(end),
            None => {}
        }
        Interest::operation(key) | (Interest::WRITE | Interest::FLUSH).only_if(!opcode.is_receive())
    }

    fn on_delivered(&mut self, position: u64) {
        self.positions.delivered = self.positions.delivered.max(position);
    }

    #[inline]
    fn advance(&mut self, rings: &mut Rings) -> Result<Interest> {
        // Some devices refuse receives as soon as the peer's disconnect arrives. What is in the queue then decides.
        let _ = self.inbox.replenish(rings, self.machine.as_mut(), &mut self.budget);
        if self.has_backlog() { self.transmit(rings) } else { Ok(Interest::NONE) }
    }

    #[inline]
    fn has_backlog(&self) -> bool {
        self.machine.as_ref().is_some_and(Machine::has_backlog) && self.may_post && !self.is_stopped
    }

    fn tick(&mut self, rings: &mut Rings) -> Result<()> {
        if rings.needs_grown_sends() {
            self.budget.note_use();
        }
        if self.budget.must_yield() {
            self.read_sink = None;
            rings.free_spare_receives();
            // A write of nothing brings the completion that frees the bytes of unsignalled sends.
            if rings.shrink_sends() && !rings.awaits_completion() && self.machine.is_some() {
                let nothing = Verb::Write { address: NOWHERE.address(), key: NOWHERE.key(), immediate: None };
                self.on(rings).1.stage(nothing, 0, 0, true, |_| {})?;
            }
        }
        let messages = self.stats.messages_sent + self.inbox.total.0;
        let is_quiet = std::mem::replace(&mut self.messages_by_tick, messages) == messages;
        self.machine.iter_mut().filter(|_| is_quiet).for_each(Machine::trim);
        self.inbox.tick(is_quiet)
    }

    fn needs_ticks(&self) -> bool {
        self.budget.is_in_use()
            || self.inbox.needs_ticks()
            || self.machine.as_ref().is_some_and(Machine::has_surplus)
    }

    fn finish(&mut self, _: &mut Rings) {
        self.machine.iter_mut().for_each(Machine::close);
    }

    fn progress(&self) -> Progress {
        let (positions, sent, has_peer_closed) =
            (&self.positions, self.sent(), self.peer_end() == PeerEnd::Everything);
        let of_ring = match positions.completed < positions.awaited {
            _ if self.is_stopped => sent,
            true => positions.completed,
            // What is not posted by then never will be.
            false if has_peer_closed => sent,
            false => positions.posted,
        };
        Progress {
            sent,
            settled: self.operations.unfinished().front().map_or(of_ring, |&start| start.min(of_ring)),
            delivered: self.delivered(),
            promised: positions.last_message.max(positions.last_work),
            // If the two closes have crossed, ours must still arrive, or the peer would take us for dead.
            is_peers_turn: has_peer_closed && !self.machine.as_ref().is_some_and(Machine::has_sent_close),
        }
    }

    fn stats(&self) -> Stats {
        let (messages_received, bytes_received) = self.inbox.total;
        let sends = self
            .machine
            .as_ref()
            .map_or(self.stats.work_in_flight, |machine| machine.sends_after(self.delivered()));
        let work_in_flight = self.operations.unfinished().len() + if self.is_stopped { 0 } else { sends };
        Stats {
            messages_received,
            bytes_received,
            work_in_flight,
            unread_messages: self.inbox.unread_count(),
            ..self.stats
        }
    }

    fn has_lost_data(&self) -> bool {
        // A plain peer never says what it has got.
        let known = if self.machine.is_some() { self.delivered() } else { self.positions.completed };
        self.positions.last_message > known || self.operations.has_unseen_loss()
    }

    fn explain(&self, end: &End) -> Option<Error> {
        use ErrorKind::{ConnectionReset, Disconnected};
        let (is_iwarp, progress) = (self.is_iwarp(), self.progress());
        let error = |kind, cause| Error::new(kind, "use the connection", cause);
        let kind = match end {
            End::Closed if progress.is_peers_turn => Disconnected,
            End::Closed | End::GaveUp | End::Unconfirmed => return None,
            End::Disconnected => Disconnected,
            // A post may be refused before the disconnect is reported.
            End::Failed(error) => error.kind(),
        };
        match (kind, &self.machine) {
            // What fails after that has only run into the close.
            (Disconnected | ConnectionReset | ErrorKind::PermissionDenied, _)
                if self.peer_end() == PeerEnd::Everything =>
            {
                Some(error(Disconnected, "the peer closed the connection"))
            }
            // It may not wait for a lost acknowledgement of our close.
            (Disconnected, Some(machine))
                if machine.has_sent_close() && progress.promised <= progress.delivered =>
            {
                Some(error(Disconnected, "the connection was closed at this end"))
            }
            (Disconnected, Some(_)) => {
                let cause = if is_iwarp {
                    "the connection went down before the peer had finished: its process died or gave up, \
                     or either end refused an access to memory"
                } else {
                    "the connection went down before the peer had finished: its process died or gave up"
                };
                Some(error(ConnectionReset, cause).with_errno(libc::ECONNRESET))
            }
            (Disconnected, None) if is_iwarp && self.overrun != Overrun::Impossible => {
                let cause = "the peer closed the connection, or sent more messages at once than there are \
                             `receive_buffers`, which ends a plain connection on iWARP";
                Some(error(Disconnected, cause).with_errno(libc::EOVERFLOW))
            }
            _ => None,
        }
    }

    fn release(&mut self, posted: Vec<Buffer>) {
        (self.is_stopped, self.read_sink, self.budget) = (true, None, Default::default());
        self.inbox.close();
        self.operations.abort(posted);
    }
}
