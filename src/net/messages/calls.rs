//! The calls of a `Connection`, once for both front ends.

use std::sync::Arc;
use std::time::Duration;

use super::message::Message;
use super::pending::Pending;
use super::sending::{Step, Transfer, takes_receive};
use super::spares::Aging;
use super::state::{Messages, Outgoing};
use crate::cm::Transport;
use crate::net::config::Protocol;
use crate::net::conn::{Conn, State, Traffic, Wait, is_orderly_end};
use crate::net::proto::lifecycle::Delivery;
use crate::net::proto::messages::PeerEnd;
use crate::net::reactor::Interest;
use crate::verbs::{Access, Buffer, Completion, QueuePair, Region, RemoteRegion, Work, WorkError};
use crate::{Error, ErrorKind, Result};

const SEND: &str = "send";
const RECEIVE: &str = "receive";
const WRITE: &str = "write the peer's memory";
const READ: &str = "read the peer's memory";
const START: &str = "start the operation";
const FLUSH: &str = "flush";

/// The most that one copying read or write moves at a time, and the least that it settles for.
const LARGEST_BLOCK: usize = 1 << 30;
const SMALLEST_BLOCK: usize = 4096;

/// The largest sink that is kept for the next read.
const LARGEST_KEPT_SINK: usize = 1 << 20;

/// Messages.
impl Conn<Messages> {
    /// The usual case of [`Self::send`], which needs no future: a short message that can go at once.
    #[inline]
    pub fn send_short(&self, data: &[u8]) -> Option<Result<()>> {
        let mut state = self.enter(SEND).ok()?;
        state.touch();
        if !state.traffic.queue.has_room() {
            state.drain();
        }
        let (messages, qp) = state.parts_if_open()?;
        if !messages.send_short(qp, data) {
            return None;
        }
        let Some(fault) = messages.take_fault() else { return Some(Ok(())) };
        state.fail(fault);
        let error = state.end_error(SEND);
        drop(state);
        Some(Err(self.report(error)))
    }

    /// The usual case of [`Self::recv`] on a busy connection: a message that is there.
    #[inline]
    pub fn recv_arrived(&self) -> Option<Message> {
        let mut state = self.enter(RECEIVE).ok()?;
        if state.traffic.inbox.unread_count() == 0 {
            return None;
        }
        state.touch();
        let message = state.traffic.take_message();
        state.advance();
        message
    }

    /// Unless it `may_block`, it leaves the connection a copy of what has no room yet, if any has gone.
    pub async fn send(&self, data: &[u8], may_block: bool) -> Result<()> {
        let wait = Wait { may_block, ..self.wait(SEND, Interest::WRITE) };
        let mut sending = Sending { conn: self, transfer: Transfer::default() };
        loop {
            let transfer = &mut sending.transfer;
            let step =
                self.post(wait, true, data.len(), |messages, qp| messages.send(qp, data, transfer)).await;
            match step {
                Ok(Step::Done) => {
                    // Whoever waited behind it is woken by the completion of its last part.
                    transfer.offset = 0;
                    return Ok(());
                }
                Ok(Step::Continue) => {}
                Ok(Step::NeedsCopy(size)) => self.copy(data, size, transfer)?,
                Err(error) if error.kind() == ErrorKind::QueueFull && transfer.offset > 0 => {
                    self.leave(data, transfer.offset)?;
                    transfer.offset = 0;
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Leaves the connection a copy of the message from `start` on, unless it has closed meanwhile.
    fn leave(&self, data: &[u8], start: usize) -> Result<()> {
        let left = Outgoing::Left { bytes: data[start..].to_vec(), start, sent: 0 };
        let mut state = self.enter(SEND)?;
        if let Err(error) = may_post(&mut state, SEND, true) {
            drop(state);
            return Err(self.report(error));
        }
        state.traffic.outgoing = left;
        state.traffic.left_count += 1;
        state.advance();
        Ok(())
    }

    /// Registers and copies with the lock released, since the reactor takes it too.
    fn copy(&self, data: &[u8], size: usize, transfer: &mut Transfer) -> Result<()> {
        let state = self.enter(SEND)?;
        let spares = Arc::clone(&state.traffic.spares);
        let may_do_without =
            state.traffic.protocol() == Protocol::Ucma || state.traffic.queue.unfinished_copies > 0;
        drop(state);
        match spares.take(size).map_or_else(|| spares.register(size), Ok) {
            Ok(mut buffer) => transfer.copy = Some(buffer.extend_from_slice(data).map(|()| buffer)?),
            Err(error) if error.kind() == ErrorKind::ResourceExhausted && may_do_without => {
                transfer.is_starved = true
            }
            Err(error) => return Err(self.report(error)),
        }
        Ok(())
    }

    /// Tries `post` whenever there may be room, until it gives a value. It copies `len` bytes.
    #[inline]
    pub(super) async fn post<V>(
        &self,
        wait: Wait,
        takes_receive: bool,
        len: usize,
        mut post: impl FnMut(&mut Messages, &QueuePair) -> Result<Option<V>>,
    ) -> Result<V> {
        let check = |state: &mut State<Messages>| {
            // Finished sends have buffers to give back.
            if len > self.config.max_inline as usize && state.traffic.queue.unfinished_copies > 0 {
                state.drain();
            }
            if let Err(error) = may_post(state, wait.operation, takes_receive) {
                return Some(Err(error));
            }
            let (messages, qp) = state.parts();
            let outcome = post(messages, qp?).transpose();
            // A queue pair that has failed refuses work, perhaps before this connection has seen why.
            if let Some(Err(error)) = &outcome
                && error.kind() == ErrorKind::Disconnected
            {
                state.traffic.queue.fault.get_or_insert_with(|| error.clone());
            }
            if let Some(fault) = state.traffic.take_fault() {
                state.fail(fault);
                return outcome.map(|outcome| outcome.map_err(|_| state.end_error(wait.operation)));
            }
            outcome
        };
        self.until(wait, check).await?.map_err(|error| self.report(error))
    }

    #[inline]
    pub async fn recv(&self, timeout: Option<Duration>) -> Result<Message> {
        self.check_receive_buffers()?;
        let wait = self.wait(RECEIVE, Interest::READ);
        let (wait, mut arrived) = (Wait { timeout: timeout.or(wait.timeout), ..wait }, 0);
        loop {
            match self.until(wait, receive).await {
                Err(_)
                    if timeout.is_none()
                        && self.has_moved(&mut arrived, |messages| messages.inbox.partial_len()) => {}
                outcome => return outcome?.map_err(|error| self.report(error)),
            }
        }
    }

    /// Whether a wait that has timed out has seen progress since `mark`, and so goes on.
    #[cold]
    fn has_moved<M: Copy + PartialEq>(&self, mark: &mut M, measure: impl FnOnce(&Messages) -> M) -> bool {
        let Ok(now) = self.enter(RECEIVE).map(|state| measure(&state.traffic)) else { return false };
        std::mem::replace(mark, now) != now
    }

    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.check_receive_buffers()?;
        self.try_now(RECEIVE, Interest::READ, receive)?.transpose().map_err(|error| self.report(error))
    }

    /// `None` after the last message of a connection that ended in good order.
    pub async fn next_message(&self) -> Result<Option<Message>> {
        match self.recv(None).await {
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

    pub fn shutdown(&self) -> Result<()> {
        const SHUT_DOWN: &str = "shut down sending";
        let mut state = self.enter(SHUT_DOWN)?;
        if state.traffic.shut_down() {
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
        let (mut unposted, mut marks) = (None, None);
        let mut check = |state: &mut State<Messages>| {
            state.drain();
            if state.has_ended() || state.traffic.peer_end() == PeerEnd::Everything {
                // Acknowledgements may still come, until the queue pair is released.
                if !state.traffic.queue.has_completed(state.traffic.queue.next()) {
                    return None;
                }
                return Some(state.delivery_error(FLUSH).or_else(|| loss_to_close(state)));
            }
            let messages = &state.traffic;
            if messages.has_unposted() && *unposted.get_or_insert(messages.left_count) == messages.left_count
            {
                return None;
            }
            unposted = Some(u64::MAX);
            let (posted, sent) = *marks.get_or_insert((messages.queue.next(), messages.queue.sent));
            (messages.queue.has_completed(posted) && state.verify(sent, false) != Delivery::InFlight)
                .then_some(None)
        };
        let completed = |messages: &Messages| messages.queue.completed();
        let mut mark = completed(&self.enter(FLUSH)?.traffic);
        loop {
            match self.until(self.wait(FLUSH, Interest::FLUSH), &mut check).await {
                Err(_) if self.has_moved(&mut mark, completed) => {}
                outcome => return outcome?.map_or(Ok(()), |error| Err(self.report(error))),
            }
        }
    }

    fn misuse(&self, cause: &'static str) -> Error {
        self.report(Error::new(ErrorKind::InvalidState, RECEIVE, cause))
    }
}

#[inline]
fn receive(state: &mut State<Messages>) -> Option<Result<Message>> {
    let message = state.traffic.take_message();
    state.advance();
    match message {
        Some(message) => Some(Ok(message)),
        None if state.traffic.peer_end() == PeerEnd::Everything => Some(Err(peer_closed(RECEIVE))),
        None if state.traffic.peer_end() == PeerEnd::Sending => Some(Err(Error::new(
            ErrorKind::Disconnected,
            RECEIVE,
            "the peer closed its side of the connection",
        ))),
        None if !state.has_ended() => None,
        None if state.drain() => receive(state),
        None => Some(Err(state.end_error(RECEIVE))),
    }
}

#[inline]
fn may_post(state: &mut State<Messages>, operation: &'static str, takes_receive: bool) -> Result<()> {
    if state.is_closed() {
        return Err(state.end_error(operation));
    }
    let refusal = state.traffic.refusal(takes_receive);
    refusal.map_or(Ok(()), |cause| Err(Error::new(ErrorKind::Disconnected, operation, cause)))
}

/// What a flush has to report of work that ran into the peer's close.
fn loss_to_close(state: &State<Messages>) -> Option<Error> {
    if state.traffic.has_lost_data() {
        return Some(peer_closed(FLUSH));
    }
    let cause = "the peer closed the connection, and a write may not have arrived before that";
    state
        .traffic
        .has_doubtful_write(state.confirmed())
        .then(|| Error::new(ErrorKind::Disconnected, FLUSH, cause))
}

fn peer_closed(operation: &'static str) -> Error {
    Error::new(ErrorKind::Disconnected, operation, "the peer closed the connection")
}

/// A message that is given up part way lets the next one go. The peer then discards what it has of it.
struct Sending<'a> {
    conn: &'a Conn<Messages>,
    transfer: Transfer,
}

impl Drop for Sending<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.transfer.offset > 0
            && let Ok(mut state) = self.conn.enter(SEND)
        {
            state.traffic.outgoing = Outgoing::None;
            state.notify(Interest::WRITE);
        }
    }
}

/// The peer's memory, and operations.
impl Conn<Messages> {
    pub async fn write(self: &Arc<Self>, data: &[u8], target: RemoteRegion) -> Result<()> {
        if data.len() as u64 > target.len() {
            let cause = format!("{} bytes exceed the {} of the remote region", data.len(), target.len());
            return Err(self.report(Error::new(ErrorKind::TooLarge, WRITE, cause)));
        }
        let (spares, max_inline) = {
            let mut state = self.enter(WRITE)?;
            (Arc::clone(&state.traffic.spares), state.parts().1.map_or(0, QueuePair::max_inline))
        };
        if data.len() <= max_inline {
            return self.run(WRITE, Work::write(data, target)).await.map(drop);
        }

        let mut buffer =
            self.block(data.len(), |len| spares.take(len).map_or_else(|| spares.register(len), Ok))?;
        let block = buffer.capacity();
        for (index, bytes) in data.chunks(block).enumerate() {
            buffer.clear();
            buffer.extend_from_slice(bytes)?;
            let completion = self.run(WRITE, Work::write(buffer, target.slice(index * block..)?)).await?;
            buffer = completion.into_buffer().ok_or_else(|| Error::os(WRITE, libc::EIO))?;
        }
        spares.give(buffer);
        Ok(())
    }

    pub async fn read(self: &Arc<Self>, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.check_read_depth()?;
        let source = source.slice(..into.len()).map_err(|error| error.during(READ))?;
        // A region, because on iWARP the peer can write where a read lands.
        let kept = self.enter(READ)?.traffic.read_sink.take();
        let kept = kept.map(|sink| sink.memory).filter(|sink| sink.len() >= into.len());
        let register = |len: usize| Region::new(&self.pd, len.max(SMALLEST_BLOCK), Access::READ_SINK);
        let sink = kept.map_or_else(|| self.block(into.len(), register), Ok)?;
        for start in (0..into.len().max(1)).step_by(sink.len()) {
            let end = into.len().min(start + sink.len());
            self.run(READ, Work::read(sink.slice(..)?, source.slice(start..end)?)).await?;
            sink.read_at(0, &mut into[start..end])?;
        }
        let mut state = self.enter(READ)?;
        if sink.len() <= LARGEST_KEPT_SINK && !state.has_ended() {
            let replaced = state.traffic.read_sink.replace(Aging::new(sink));
            drop(state);
            drop(replaced);
        }
        Ok(())
    }

    /// Locked memory for `len` bytes, or for a part of them if there is not enough.
    fn block<M>(&self, len: usize, register: impl Fn(usize) -> Result<M>) -> Result<M> {
        let mut len = len.min(LARGEST_BLOCK);
        loop {
            match register(len) {
                // Small enough to leave room for others.
                Err(error) if error.kind() == ErrorKind::ResourceExhausted && len > SMALLEST_BLOCK => {
                    len = (len / 2).clamp(SMALLEST_BLOCK, LARGEST_KEPT_SINK);
                }
                outcome => return outcome.map_err(|error| self.report(error)),
            }
        }
    }

    async fn run(self: &Arc<Self>, operation: &'static str, work: Work<'_>) -> Result<Completion> {
        let mut pending = self.submit(self.wait(operation, Interest::WRITE), work).await?;
        Ok(pending.finish(operation).await??)
    }

    pub async fn start(self: &Arc<Self>, work: Work<'_>, may_block: bool) -> Result<Pending, WorkError> {
        if work.is_read_or_atomic()
            && let Err(error) = self.check_read_depth()
        {
            return Err(work.refuse(error));
        }
        self.submit(Wait { may_block, ..self.wait(START, Interest::WRITE) }, work).await
    }

    async fn submit(self: &Arc<Self>, wait: Wait, work: Work<'_>) -> Result<Pending, WorkError> {
        let (takes_receive, mut work, mut refused) = (takes_receive(&work), Some(work), None::<WorkError>);
        let start = |messages: &mut Messages, qp: &QueuePair| {
            let may_start = work.as_ref().map_or(Ok(false), |work| messages.may_start(work))?;
            let started = work.take_if(|_| may_start).map(|work| messages.start(qp, work));
            started.transpose().map_err(|failure| refused.insert(failure).error().clone())
        };
        match self.post(wait, takes_receive, 0, start).await {
            Ok(key) => Ok(Pending::new(self, key)),
            Err(error) => Err(match (refused, work) {
                (Some(failure), _) => failure.with_error(error),
                (None, Some(work)) => work.refuse(error),
                (None, None) => WorkError::from_parts(error, None),
            }),
        }
    }

    pub fn start_recv(self: &Arc<Self>, buffer: Buffer) -> Result<Pending, WorkError> {
        if self.config.receive_count() > 0 {
            let cause = "the connection posts its own receives; turn that off with `receive_buffers(0, 0)`";
            return Err(WorkError::from_parts(self.misuse(cause), Some(buffer)));
        }
        let error = match self.enter(RECEIVE) {
            Ok(mut state) => match state.parts() {
                (messages, Some(qp)) => {
                    let key = messages.start_receive(qp, buffer)?;
                    return Ok(Pending::new(self, key));
                }
                (_, None) => state.end_error(RECEIVE),
            },
            Err(error) => error,
        };
        Err(WorkError::from_parts(self.report(error), Some(buffer)))
    }

    /// An InfiniBand device would wait for ever. An iWARP one fails the read itself.
    pub(super) fn check_read_depth(&self) -> Result<()> {
        if self.info.may_read(&self.config) || self.pd.device().transport() == Transport::Iwarp {
            return Ok(());
        }
        let cause = "the handshake gave this end a read depth of 0; raise `read_depths` at both ends";
        Err(self.report(Error::new(ErrorKind::InvalidState, READ, cause)))
    }
}
