//! The calls of a `Connection` for the peer's memory, and for work that the caller starts.

use std::sync::Arc;

use super::calls::{RECEIVE, Sender};
use super::operations::{Load, Outcome, address_of};
use super::pending::{Pending, flushed};
use super::sending::takes_receive;
use super::state::Messages;
use crate::cm::Transport;
use crate::net::conn::{Conn, State, Wait};
use crate::net::locked_memory::Charge;
use crate::net::proto::messages::{LARGE_BUFFER, Outgoing};
use crate::net::proto::unsent::Unsent;
use crate::net::reactor::{Call, Interest};
use crate::verbs::ring::{Rings, Verb};
use crate::verbs::{Access, Buffer, Opcode, Region, RemoteRegion, Work, WorkError};
use crate::{Error, ErrorKind, Result};

const WRITE: &str = "write the peer's memory";
const READ: &str = "read the peer's memory";
const START: &str = "start the operation";
/// The least that a copying read or write moves at a time, whatever the budget says.
const SMALLEST_BLOCK: usize = 4096;
const LARGEST_SINK: usize = 1 << 20;
/// The most posts of a write under one hold of the lock.
const LONGEST_CHAIN: usize = 4;

impl Conn<Messages> {
    /// Copies `data` through the send ring.
    pub async fn write(&self, data: &[u8], target: RemoteRegion) -> Result<()> {
        if data.len() as u64 > target.len() {
            let cause = format!("{} bytes exceed the {} of the remote region", data.len(), target.len());
            return Err(self.report(Error::new(ErrorKind::TooLarge, WRITE, cause)));
        }
        let (mut rest, mut mark, mut end) = (data, None, None);
        while end.is_none() {
            let step = |messages: &mut Messages, rings: &mut Rings| {
                let (left, may_go) = (rest.len(), messages.has_posted(&mut mark));
                let mut wire = messages.on(rings).1;
                for _ in (0..LONGEST_CHAIN).take_while(|_| may_go) {
                    let Some(len) =
                        wire.room_for(rest.len().min(LARGE_BUFFER), rest.len().min(SMALLEST_BLOCK))?
                    else {
                        break;
                    };
                    let address = target.address().wrapping_add((data.len() - rest.len()) as u64);
                    let (verb, bytes) =
                        (Verb::Write { address, key: target.key(), immediate: None }, &rest[..len]);
                    rest = &rest[len..];
                    wire.positions.make_way(len.max(1) as u64);
                    let position =
                        wire.stage(verb, len, len.max(1), true, |into| into.copy_from_slice(bytes))?;
                    if rest.is_empty() {
                        end = Some(position);
                        break;
                    }
                }
                wire.submit()?;
                messages.stats.bytes_written += (left - rest.len()) as u64;
                Ok((end.is_some() || rest.len() < left).then_some(()))
            };
            self.post(self.wait(WRITE, Interest::WRITE), None, step).await?;
        }

        let has_completed = |state: &mut State<Messages>| {
            let Messages { positions, is_stopped, .. } = &mut state.traffic;
            if Some(positions.completed) >= end {
                positions.last_work = positions.last_work.max(end?);
                return Some(Ok(()));
            }
            is_stopped.then(|| match state.end_error(WRITE) {
                error if error.kind() == ErrorKind::PermissionDenied => Err(error),
                error => Err(flushed(error)),
            })
        };
        self.until(self.wait(WRITE, Interest::FLUSH), has_completed)
            .await?
            .map_err(|error| self.report(error))
    }

    /// Copies out of a sink, whose one half is filled while the other is emptied.
    pub async fn read(self: &Arc<Self>, into: &mut [u8], source: RemoteRegion) -> Result<()> {
        self.check_read_depth()?;
        let (source, len) = (source.slice(..into.len()).map_err(|error| error.during(READ))?, into.len());
        let charged = self.take_sink(len).map_err(|error| self.report(error))?;
        let (sink, _) = &charged;
        let block = if len <= sink.len() { sink.len() } else { sink.len() / 2 };
        let start = async |at: usize| {
            let work = Work::read(sink.slice(at % sink.len()..)?, source.slice(at..len.min(at + block))?);
            Ok::<_, Error>(self.submit(self.wait(READ, Interest::WRITE), work).await?)
        };
        let (mut at, mut next) = (0, Some(start(0).await?));
        while let Some(mut current) = next.take() {
            if at + block < len {
                next = Some(start(at + block).await?);
            }
            current.finish(READ).await??;
            sink.load(at % sink.len(), &mut into[at..len.min(at + block)]);
            at += block;
        }
        let mut state = self.enter(READ)?;
        if !state.has_ended() {
            state.traffic.read_sink = Some(charged);
        }
        Ok(())
    }

    /// A region, because on iWARP the peer can write where a read lands.
    fn take_sink(&self, len: usize) -> Result<(Region, Charge)> {
        let mut state = self.enter(READ)?;
        let Messages { read_sink, budget, .. } = &mut state.traffic;
        let (kept, wanted) = (read_sink.take(), len.min(LARGEST_SINK).next_power_of_two());
        let kept_len = kept.as_ref().map_or(0, |(sink, _)| sink.len());
        let affordable = if kept_len >= wanted { 0 } else { budget.allowance() + kept_len };
        let len = affordable.checked_ilog2().map_or(0, |bits| wanted.min(1 << bits)).max(SMALLEST_BLOCK);
        budget.note_use();
        if let Some(kept) = kept.filter(|_| kept_len >= len) {
            return Ok(kept);
        }
        let charge = budget.charge(len);
        drop(state);
        let register = |len| Region::internal(&self.pd, len, Access::READ_SINK);
        Ok((register(len).or_else(|_| register(SMALLEST_BLOCK))?, charge))
    }

    pub async fn start(self: &Arc<Self>, work: Work<'_>, may_block: bool) -> Result<Pending, WorkError> {
        if work.is_read_or_atomic()
            && let Err(error) = self.check_read_depth()
        {
            return Err(work.refuse(error));
        }
        let call = Call::Start { len: work.len(), takes_receive: takes_receive(&work) };
        let wait = Wait { attempt: (!may_block).then_some(call), ..self.wait(START, Interest::WRITE) };
        self.submit(wait, work).await
    }

    pub(super) async fn submit(self: &Arc<Self>, wait: Wait, work: Work<'_>) -> Result<Pending, WorkError> {
        let (is_message, depth) = (takes_receive(&work), self.config.send_depth() as usize);
        let (mut work, mut refused, mut mark) = (Some(work), None::<WorkError>, None);
        let mut sender = Sender { conn: self, message: Outgoing::new(Unsent::of(&[])) };
        let start = |messages: &mut Messages, rings: &mut Rings| {
            // An empty read ends the connection if it finds a Soft-iWARP peer sending.
            if let Some(work) =
                work.take_if(|work| work.opcode() == Opcode::Read && work.len() == 0 && messages.is_iwarp())
            {
                let key = messages.operations.insert(0..0, Load::NONE, None);
                messages.operations.complete(key, Outcome::Completed(work.skip()));
                return Ok(Some(key));
            }
            let may_start = match work.as_ref().filter(|_| messages.operations.used_places() < depth) {
                Some(work) if is_message => messages.prepare_message(
                    rings,
                    work,
                    &mut sender.message.ticket,
                    wait.attempt.is_none(),
                )?,
                work => messages.has_posted(&mut mark) && work.is_some(),
            };
            let started = work.take_if(|_| may_start).map(|work| messages.start(rings, work));
            started.transpose().map_err(|failure| refused.insert(failure).error().clone())
        };
        match self.post(wait, is_message.then_some(0), start).await {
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
                (Messages { operations, .. }, Some(rings)) => {
                    let address = address_of(&buffer);
                    rings.qp().post_receive(operations.next_key() as u64, buffer)?;
                    return Ok(Pending::new(self, operations.insert(0..0, Load::NONE, Some(address))));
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
