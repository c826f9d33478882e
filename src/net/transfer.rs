//! The calls of a `Connection`, once for both front ends.

use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use super::link::{Link, State, Wait};
use super::message::Message;
use super::messages::Messages;
use super::operations::{Outcome, address_of};
use super::probe::may_read;
use crate::cm::Transport;
use crate::verbs::{Access, Buffer, Completion, Local, QueuePair, Region, RemoteRegion, Work, WorkError};
use crate::{Error, ErrorKind, Result};

const SEND: &str = "send";
const RECEIVE: &str = "receive";
const WRITE: &str = "write the peer's memory";
const READ: &str = "read the peer's memory";
const START: &str = "start the operation";
const FINISH: &str = "finish the operation";

/// Copying this much takes about as long as a system call.
const LONGEST_LOCKED_COPY: usize = 16 * 1024;

impl Link<Messages> {
    pub async fn send(&self, data: &[u8]) -> Result<()> {
        self.post_copy(self.waiting(SEND, None), data, Messages::send_copy).await
    }

    pub async fn recv(&self, timeout: Option<Duration>) -> Result<Message> {
        if self.config.receive_count == 0 {
            return Err(self.misuse("the connection has no receive buffers; post your own with `start_recv`"));
        }
        let check = |state: &mut State<Messages>| {
            let message = state.traffic.take_message();
            let replenished = state.live(RECEIVE).map(|(messages, qp)| messages.replenish(qp));
            match (message, replenished) {
                (Some(message), _) => Some(Ok(message)),
                (None, Err(end)) => Some(Err(self.explain_end(end, &state.traffic))),
                (None, Ok(Err(error))) if !state.traffic.has_receives_posted() => Some(Err(error)),
                (None, Ok(_)) => None,
            }
        };
        self.until(self.waiting(RECEIVE, timeout), check).await?.map_err(|error| self.addressed(error))
    }

    pub async fn write(self: &Arc<Self>, data: &[u8], target: RemoteRegion) -> Result<()> {
        let wait = self.waiting(WRITE, None);
        let slot =
            self.post_copy(wait, data, |messages, qp, copy| messages.write_copy(qp, copy, target)).await?;
        let completion = self.pending(slot).finish(wait).await??;
        self.enter(WRITE)?.traffic.recycle(completion.into_buffer());
        Ok(())
    }

    pub async fn read(self: &Arc<Self>, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.check_read_depth()?;
        let wait = self.waiting(READ, None);
        let source = source.slice(..into.len()).map_err(|error| error.during(READ))?;
        // A region, because on iWARP the peer can write where a read lands.
        let kept = self.enter(READ)?.traffic.read_sink.take().filter(|sink| sink.len() >= into.len());
        let sink = kept.map_or_else(|| Region::new(&self.pd, into.len().max(4096), Access::READ_SINK), Ok)?;
        let start = |messages: &mut Messages, qp: &QueuePair| match messages.has_room(qp) {
            true => Ok(Some(messages.start(qp, Work::read(sink.slice(..)?, source))?)),
            false => Ok(None),
        };
        let slot = self.post(wait, start).await?;
        self.pending(slot).finish(wait).await??;
        sink.read_at(0, into)?;
        if let Ok((messages, _)) = self.enter(READ)?.live(READ) {
            messages.read_sink = Some(sink);
        }
        Ok(())
    }

    pub async fn start(self: &Arc<Self>, work: Work<'_>) -> Result<Pending, WorkError> {
        if work.is_read_or_atomic()
            && let Err(error) = self.check_read_depth()
        {
            return Err(WorkError::from_parts(error, work.into_buffer()));
        }
        let (mut work, mut refused) = (Some(work), None);
        let start = |messages: &mut Messages, qp: &QueuePair| {
            let started = work.take_if(|_| messages.has_room(qp)).map(|work| messages.start(qp, work));
            started.transpose().map_err(|failure| {
                let (error, buffer) = failure.into_parts();
                refused = buffer;
                error
            })
        };
        match self.post(self.waiting(START, None), start).await {
            Ok(slot) => Ok(self.pending(slot)),
            Err(error) => Err(WorkError::from_parts(error, refused.or_else(|| work?.into_buffer()))),
        }
    }

    pub fn start_recv(self: &Arc<Self>, buffer: Buffer) -> Result<Pending, WorkError> {
        let mut state = match self.enter(RECEIVE) {
            Ok(_) if self.config.receive_count > 0 => {
                let cause =
                    "the connection posts its own receives; turn that off with `receive_buffers(0, 0)`";
                return Err(WorkError::from_parts(self.misuse(cause), Some(buffer)));
            }
            Ok(state) => state,
            Err(error) => return Err(WorkError::from_parts(error, Some(buffer))),
        };
        let slot = match state.live(RECEIVE) {
            Ok((messages, qp)) => {
                messages.operations.open(Some(address_of(&buffer)), |token| qp.post_receive(token, buffer))?
            }
            Err(error) => return Err(WorkError::from_parts(self.addressed(error), Some(buffer))),
        };
        Ok(self.pending(slot))
    }

    /// Waits for the handshake, and tries `post` after each completion until it gives a value.
    async fn post<V>(
        &self,
        wait: Wait,
        mut post: impl FnMut(&mut Messages, &QueuePair) -> Result<Option<V>>,
    ) -> Result<V> {
        let check = |state: &mut State<Messages>| match state.sending(wait.operation) {
            Ok(live) => {
                let outcome = live.and_then(|(messages, qp)| post(messages, qp).transpose());
                if let Some(stall) = state.traffic.stall.take() {
                    // A failed completion may know a better cause.
                    state.drain();
                    state.end(stall);
                }
                outcome
            }
            Err(error) => Some(Err(error)),
        };
        self.until(wait, check).await?.map_err(|error| self.addressed(error))
    }

    /// Gives `post` a copy of `data`, once there is room for it.
    ///
    /// The event thread takes the lock too, and serves every connection. So memory is registered, and a long
    /// copy made, with the lock released.
    async fn post_copy<V>(
        &self,
        wait: Wait,
        data: &[u8],
        mut post: impl FnMut(&mut Messages, &QueuePair, Local<'_>) -> Result<V>,
    ) -> Result<V> {
        let fill = |mut buffer: Buffer| buffer.extend_from_slice(data).map(|()| buffer);
        let (mut prepared, mut awaited_send) = (None::<Buffer>, None);
        loop {
            let attempt = |messages: &mut Messages, qp: &QueuePair| {
                let next_send = messages.next_send_to_finish();
                if !messages.has_room(qp) || (next_send.is_some() && next_send == awaited_send) {
                    return Ok(None);
                }
                let copy = match prepared.take() {
                    Some(buffer) => buffer.into(),
                    None if data.len() <= qp.max_inline() => data.into(),
                    None => match messages.spares.take(data.len()) {
                        Some(spare) if data.len() <= LONGEST_LOCKED_COPY => fill(spare)?.into(),
                        spare => return Ok(Some(Continue((spare, Arc::clone(&messages.spares), next_send)))),
                    },
                };
                post(messages, qp, copy).map(|value| Some(Break(value)))
            };
            let (spare, spares, next_send) = match self.post(wait, attempt).await? {
                Break(value) => return Ok(value),
                Continue(means) => means,
            };
            match spare.map_or_else(|| spares.register(&self.pd, data.len()), Ok).and_then(fill) {
                Ok(buffer) => prepared = Some(buffer),
                // An earlier copy will free its memory.
                Err(error) if error.kind() == ErrorKind::ResourceExhausted && next_send.is_some() => {
                    awaited_send = next_send;
                }
                Err(error) => return Err(self.addressed(error)),
            }
        }
    }

    fn pending(self: &Arc<Self>, slot: usize) -> Pending {
        Pending { link: Arc::clone(self), slot: Some(slot) }
    }

    /// An InfiniBand device would wait for ever. An iWARP one fails the read itself.
    fn check_read_depth(&self) -> Result<()> {
        if may_read(&self.config, &self.facts) || self.pd.device().transport() == Transport::Iwarp {
            return Ok(());
        }
        let cause = "the handshake gave this end a read depth of 0; raise `read_depths` at both ends";
        Err(self.addressed(Error::new(ErrorKind::InvalidState, READ, cause)))
    }

    fn misuse(&self, cause: &'static str) -> Error {
        self.addressed(Error::new(ErrorKind::InvalidState, RECEIVE, cause))
    }

    /// iWARP reports a message that found no receive as an ordinary disconnect.
    fn explain_end(&self, end: Error, messages: &Messages) -> Error {
        if end.kind() != ErrorKind::Disconnected
            || !messages.ran_dry
            || self.pd.device().transport() != Transport::Iwarp
        {
            return end;
        }
        let count = self.config.receive_count;
        let cause = format!(
            "the connection was closed, or the peer sent more than {count} messages ahead, which iWARP forbids"
        );
        end.because(ErrorKind::Disconnected, cause)
    }

    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name).field("local", &self.facts.local).field("peer", &self.facts.peer).finish()
    }
}

/// Posted work. Dropping it lets the work run on, and discards its outcome.
pub struct Pending {
    link: Arc<Link<Messages>>,
    /// `None` once the outcome is taken.
    slot: Option<usize>,
}

impl Pending {
    pub async fn wait(&mut self) -> Result<Completion, WorkError> {
        let wait = self.link.waiting(FINISH, None);
        self.finish(wait).await.unwrap_or_else(|error| Err(WorkError::from_parts(error, None)))
    }

    /// The outer error is of the wait, and leaves the work posted.
    async fn finish(&mut self, wait: Wait) -> Result<Result<Completion, WorkError>> {
        let Self { link, slot } = self;
        let index =
            slot.ok_or_else(|| Error::new(ErrorKind::InvalidState, FINISH, "its outcome was already taken"))?;
        let check = |state: &mut State<Messages>| {
            let outcome = state.traffic.operations.take(index)?;
            *slot = None;
            let (error, buffer) = match outcome {
                Outcome::Completed(completion) => match completion.result() {
                    Ok(()) => return Some(Ok(completion)),
                    Err(_) if completion.is_flushed() => {
                        (state.end_error(wait.operation), completion.into_buffer())
                    }
                    Err(error) => (error, completion.into_buffer()),
                },
                Outcome::Aborted(buffer) => (state.end_error(wait.operation), buffer),
            };
            Some(Err(WorkError::from_parts(link.addressed(error), buffer)))
        };
        link.settle(wait, check).await
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(slot) = self.slot
            && let Ok(mut state) = self.link.enter(FINISH)
        {
            state.traffic.operations.abandon(slot);
        }
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.slot.is_some() { "Pending" } else { "Finished" })
    }
}
