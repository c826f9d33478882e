//! The calls of a `Connection` for messages, once for both front ends.

use std::sync::Arc;
use std::time::Duration;

use super::inbox::Inbox;
use super::message::Message;
use super::state::Messages;
use crate::net::config::Protocol;
use crate::net::conn::{Conn, Owner, Progress, State, Traffic, Wait, is_orderly_end};
use crate::net::proto::lifecycle::Delivery;
use crate::net::proto::messages::{Machine, Outgoing, PeerEnd};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Call, Interest, block_on};
use crate::verbs::ring::Rings;
use crate::verbs::{Buffer, Work};
use crate::{Error, ErrorKind, Result};

const SEND: &str = "send";
pub const RECEIVE: &str = "receive";
const FLUSH: &str = "flush";
/// A longer message to a plain peer gets a buffer of its own, which is filled with the lock released.
const LONGEST_PLAIN_COPY: usize = 4 << 20;

/// Sending.
impl Conn<Messages> {
    /// The usual case of [`Self::send`], which needs no future. Tells whether it applied.
    #[inline(always)]
    pub fn send_now(&self, message: Unsent<'_>) -> bool {
        let Some(mut state) = self.enter_quietly() else { return false };
        let Some((messages, rings)) = state.parts_unchecked() else { return false };
        messages.positions.fault.is_none() && messages.send_at_once(rings, message)
    }

    pub fn try_send(self: &Arc<Self>, bytes: &[u8]) -> Result<()> {
        self.withdraw(Call::Write(bytes.len()));
        if self.send_now(Unsent::of(bytes)) { Ok(()) } else { block_on(self.send(Unsent::of(bytes), false)) }
    }

    /// Unless it `may_block`, it leaves the connection a copy of what has no room yet, if any has gone.
    pub async fn send(self: &Arc<Self>, message: Unsent<'_>, may_block: bool) -> Result<()> {
        let attempt = (!may_block).then_some(Call::Write(message.len()));
        let wait = Wait { attempt, ..self.wait(SEND, Interest::WRITE) };
        if message.len() > LONGEST_PLAIN_COPY && self.protocol() == Protocol::Plain {
            return self.send_in_own_buffer(wait, message).await;
        }
        let (mut sender, len) = (Sender { conn: self, message: Outgoing::new(message) }, message.len());
        loop {
            let message = &mut sender.message;
            // After each part the lock is released, and the time starts anew.
            let step = |messages: &mut Messages, rings: &mut Rings| {
                let (left, is_done) = (message.rest.len(), messages.send(rings, message, may_block)?);
                Ok((is_done || message.rest.len() < left).then_some(is_done))
            };
            match self.post(wait, Some(len), step).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if error.kind() == ErrorKind::QueueFull && message.has_begun() => {
                    return self.hand_over(message);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Leaves the connection a copy of the rest of the message, unless it has closed meanwhile.
    fn hand_over(&self, message: &mut Outgoing<'_>) -> Result<()> {
        self.withdraw(Call::Write(message.len));
        let mut rest = Vec::new();
        message.rest.append_to(&mut rest);
        let mut state = self.enter(SEND)?;
        if let Some(error) = refusal(&mut state, SEND, true) {
            drop(state);
            return Err(self.report(error));
        }
        state.traffic.count_message(message.len, rest.len());
        if let Some((machine, ticket)) = state.traffic.machine.as_mut().zip(message.ticket.take()) {
            machine.take_over(rest, ticket);
        }
        state.advance();
        Ok(())
    }

    async fn send_in_own_buffer(self: &Arc<Self>, wait: Wait, mut message: Unsent<'_>) -> Result<()> {
        let mut buffer = Buffer::new(&self.pd, message.len());
        // Earlier ones free their memory as they complete.
        if wait.attempt.is_none()
            && buffer.as_ref().is_err_and(|error| error.kind() == ErrorKind::ResourceExhausted)
        {
            self.flush().await?;
            buffer = Buffer::new(&self.pd, message.len());
        }
        let mut buffer = buffer.map_err(|error| self.report(error))?;
        buffer.set_len(message.len())?;
        message.fill(&mut buffer);
        Ok(self.submit(wait, Work::send(buffer)).await.map(drop)?)
    }

    /// Tries `post` whenever there may be room, until it gives a value. If it sends a `message`, that has so many bytes.
    pub(super) async fn post<V>(
        &self,
        wait: Wait,
        message: Option<usize>,
        mut post: impl FnMut(&mut Messages, &mut Rings) -> Result<Option<V>>,
    ) -> Result<V> {
        let check = |state: &mut State<Messages>| {
            end_at_fault(state);
            if state
                .parts_if_open()
                .zip(message)
                .is_some_and(|((messages, rings), len)| messages.lacks_room(rings, len))
            {
                state.drive();
            }
            if let Some(error) = refusal(state, wait.operation, message.is_some()) {
                let is_over = state.is_closed() || state.traffic.peer_end() == PeerEnd::Everything;
                return (!is_over || state.may_report_end()).then_some(Err(error));
            }
            let (messages, rings) = state.parts_if_open()?;
            let outcome = post(messages, rings).transpose();
            // A queue pair that has failed refuses work, perhaps before this connection has seen why.
            if let Some(Err(error)) = &outcome
                && error.kind() == ErrorKind::Disconnected
            {
                messages.positions.fault.get_or_insert_with(|| error.clone());
            }
            match end_at_fault(state) {
                true => outcome.map(|outcome| outcome.map_err(|_| state.end_error(wait.operation))),
                false => outcome,
            }
        };
        self.until(wait, check).await?.map_err(|error| self.report(error))
    }

    pub fn shutdown(&self) -> Result<()> {
        const SHUT_DOWN: &str = "shut down sending";
        let mut state = self.enter(SHUT_DOWN)?;
        if state.traffic.machine.as_mut().map(Machine::shut_down).is_some() {
            state.advance();
            state.notify(Interest::WRITE);
            return Ok(());
        }
        drop(state);
        let cause = "a plain connection can only be closed in both directions";
        Err(self.report(Error::new(ErrorKind::Unsupported, SHUT_DOWN, cause)))
    }

    /// Waits for what was sent before this call, whatever other threads go on sending.
    pub async fn flush(&self) -> Result<()> {
        let (last_frame, mut settled) = self.enter(FLUSH).map(|state| {
            let (Progress { sent, settled, .. }, positions) =
                (state.traffic.progress(), &state.traffic.positions);
            (positions.framed() + (sent - positions.posted), settled)
        })?;
        let mut mark = None;
        let mut check = |state: &mut State<Messages>| {
            if !state.has_ended() && state.traffic.peer_end() != PeerEnd::Everything {
                let positions = &state.traffic.positions;
                mark = mark.or((positions.framed() >= last_frame).then_some(positions.posted));
                return match state.verify(mark?, false) {
                    Ok(delivery) => (delivery != Delivery::InFlight).then_some(None),
                    Err(error) => Some(Some(error.during(FLUSH))),
                };
            }
            // Acknowledgements may still come, until the queue pair is released.
            let is_final = !state.is_busy() && state.may_report_end();
            is_final.then(|| state.delivery_error(FLUSH).or_else(|| loss_to_close(&state.traffic)))
        };
        loop {
            match self.until(self.wait(FLUSH, Interest::FLUSH), &mut check).await {
                Err(_) if self.has_moved(&mut settled, |messages| messages.progress().settled) => {}
                outcome => return outcome?.map_or(Ok(()), |error| Err(self.report(error))),
            }
        }
    }
}

impl Owner<Messages> {
    /// Follows the drop of the half that sends.
    pub fn end_sending(&self) {
        if std::thread::panicking() { self.abandon(false) } else { drop(self.shutdown()) }
    }
}

/// Ends the connection if a post has left a fault, and tells whether one has.
fn end_at_fault(state: &mut State<Messages>) -> bool {
    let Some(fault) = state.traffic.positions.fault.take() else { return false };
    state.traffic.is_stopped = true;
    state.fail(fault);
    true
}

/// Why nothing more can be posted.
fn refusal(state: &mut State<Messages>, operation: &'static str, takes_receive: bool) -> Option<Error> {
    if state.is_closed() {
        return Some(state.end_error(operation));
    }
    let machine = state.traffic.machine.as_ref()?;
    if machine.peer_end() == PeerEnd::Everything {
        return Some(peer_closed(operation));
    }
    let cause = "sending was shut down at this end";
    (takes_receive && machine.is_shut_down()).then(|| Error::new(ErrorKind::Disconnected, operation, cause))
}

/// What a flush has to report of work that ran into the peer's close.
fn loss_to_close(messages: &Messages) -> Option<Error> {
    if messages.peer_end() != PeerEnd::Everything {
        return None;
    } else if messages.has_lost_data() {
        return Some(peer_closed(FLUSH));
    }
    let cause = "the peer closed the connection, and a write may not have arrived before that";
    (messages.positions.last_work > messages.delivered())
        .then(|| Error::new(ErrorKind::Disconnected, FLUSH, cause))
}

fn peer_closed(operation: &'static str) -> Error {
    Error::new(ErrorKind::Disconnected, operation, "the peer closed the connection")
}

/// Gives up its place in the line, however its call ends.
pub(super) struct Sender<'a> {
    pub conn: &'a Conn<Messages>,
    pub message: Outgoing<'a>,
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.message.ticket
            && let Ok(mut state) = self.conn.enter(SEND)
            && let Some(machine) = &mut state.traffic.machine
        {
            machine.leave_line(ticket);
            // Otherwise the others are woken as the queue moves, which it is sure to.
            let is_free = machine.queued() == 0;
            state.advance();
            state.notify(Interest::WRITE.only_if(is_free));
        }
    }
}

/// Receiving. `take` is one of the inbox's ways to give the oldest message.
impl Conn<Messages> {
    /// The usual case of [`Self::recv`] on a busy connection: a message that is there.
    #[inline]
    pub fn recv_now<V>(&self, take: impl FnOnce(&mut Inbox) -> Option<V>) -> Option<V> {
        let inbox = &mut self.enter_quietly()?.traffic.inbox;
        if inbox.unread_count() > 0 && !inbox.is_near_bound() { take(inbox) } else { None }
    }

    pub async fn recv<V>(
        &self,
        timeout: Option<Duration>,
        mut take: impl FnMut(&mut Inbox) -> Option<V>,
    ) -> Result<V> {
        self.check_receive_buffers()?;
        let wait = self.wait(RECEIVE, Interest::READ);
        let (wait, mut arrived) = (Wait { timeout: timeout.or(wait.timeout), ..wait }, None);
        let measure = |messages: &Messages| Some(messages.inbox.partial_len());
        loop {
            let check = |state: &mut State<Messages>| {
                arrived = arrived.or(measure(&state.traffic));
                receive(state, &mut take)
            };
            match self.until(wait, check).await {
                Err(_) if timeout.is_none() && self.has_moved(&mut arrived, measure) => {}
                outcome => return outcome?.map_err(|error| self.report(error)),
            }
        }
    }

    /// Whether a wait that has timed out has seen progress since `mark`, and so goes on.
    #[cold]
    pub(super) fn has_moved<M: Copy + PartialEq>(
        &self,
        mark: &mut M,
        measure: impl FnOnce(&Messages) -> M,
    ) -> bool {
        let Ok(now) = self.enter(RECEIVE).map(|state| measure(&state.traffic)) else { return false };
        std::mem::replace(mark, now) != now
    }

    pub fn try_recv(&self) -> Result<Option<Message>> {
        if let Some(message) = self.recv_now(Inbox::take) {
            return Ok(Some(message));
        }
        self.check_receive_buffers()?;
        let outcome = self.try_now(RECEIVE, Call::Read, |state| receive(state, &mut Inbox::take))?;
        outcome.transpose().map_err(|error| self.report(error))
    }

    /// `None` after the last message of a connection that ended in good order.
    pub async fn next_message(&self) -> Result<Option<Message>> {
        match self.recv(None, Inbox::take).await {
            Err(error) if is_orderly_end(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    #[inline]
    fn check_receive_buffers(&self) -> Result<()> {
        match self.config.receive_count() {
            0 => Err(self.misuse("the connection has no receive buffers; post your own with `start_recv`")),
            _ => Ok(()),
        }
    }

    pub(super) fn misuse(&self, cause: &'static str) -> Error {
        self.report(Error::new(ErrorKind::InvalidState, RECEIVE, cause))
    }
}

fn take_message<V>(state: &mut State<Messages>, take: impl FnOnce(&mut Inbox) -> Option<V>) -> Option<V> {
    let message = take(&mut state.traffic.inbox);
    if state.traffic.inbox.is_near_bound() {
        state.traffic.inbox.count_unread();
        state.advance();
    }
    message
}

#[inline]
fn receive<V>(
    state: &mut State<Messages>,
    take: &mut impl FnMut(&mut Inbox) -> Option<V>,
) -> Option<Result<V>> {
    if let Some(message) = take_message(state, &mut *take) {
        return Some(Ok(message));
    }
    let cause = "the peer closed its side of the connection";
    match state.traffic.peer_end() {
        PeerEnd::Everything => state.may_report_end().then(|| Err(peer_closed(RECEIVE))),
        PeerEnd::Sending => Some(Err(Error::new(ErrorKind::Disconnected, RECEIVE, cause))),
        PeerEnd::Nothing if !state.has_ended() => None,
        PeerEnd::Nothing if state.drive() => receive(state, take),
        PeerEnd::Nothing => Some(Err(state.end_error(RECEIVE))),
    }
}
