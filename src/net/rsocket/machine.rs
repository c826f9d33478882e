//! One end of a stream: the calls that a driver makes, and how a stream ends.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

use super::inbound::Inbound;
use super::iomap::{Exports, Imports, MapSlot};
use super::link::{Completion, Link, RECEIVE_TOKEN, Remote};
use super::outbound::Outbound;
use super::plan::Plan;
use super::send_queue::{SendQueue, Unsent};
use super::violation;
use super::wire::{Buffer, Hello, Mapping, Message, mapping_offset};
use crate::{Error, ErrorKind, Result};

/// How much of the stream one end has given up. It only ever grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ended {
    Nothing,
    Writing,
    Everything,
}

/// What `poll` would say of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readiness {
    /// A read would not block, be it with bytes, the end of the stream or an error: `POLLIN`.
    pub readable: bool,
    /// A write would not block: `POLLOUT`.
    pub writable: bool,
    /// A write to a mapping would not block.
    pub mapped_writable: bool,
    /// Reads will not wait for more bytes: `POLLRDHUP`.
    pub read_closed: bool,
    /// Writes fail. Together with `read_closed`, this is `POLLHUP`.
    pub write_closed: bool,
    /// The connection broke: `POLLERR`.
    pub failed: bool,
}

/// One end of an established stream. The module's documentation says how to drive it.
#[derive(Debug)]
pub(crate) struct Machine {
    plan: Plan,
    peer: Hello,
    queue: SendQueue,
    inbound: Inbound,
    outbound: Outbound,
    exports: Exports,
    imports: Imports,
    /// The handshake is not over, so nothing may be posted.
    is_held: bool,
    reading: bool,
    /// What the user has ended, how much of that is posted, and what the peer has ended.
    ended: Ended,
    told: Ended,
    peer_ended: Ended,
    failure: Option<Error>,
}

impl Machine {
    pub fn new(plan: Plan, peer: Hello) -> Self {
        Self {
            plan,
            peer,
            queue: SendQueue::new(plan, peer.targets.start),
            inbound: Inbound::new(plan, peer),
            outbound: Outbound::new(&peer),
            exports: Exports::default(),
            imports: Imports::new(&plan),
            is_held: false,
            reading: true,
            ended: Ended::Nothing,
            told: Ended::Nothing,
            peer_ended: Ended::Nothing,
            failure: None,
        }
    }

    /// A machine that posts nothing until [`Self::start`].
    pub fn held(plan: Plan, peer: Hello) -> Self {
        Self { is_held: true, ..Self::new(plan, peer) }
    }

    pub fn start(&mut self, link: &mut impl Link) {
        self.is_held = false;
        self.advance(link);
    }

    /// Takes a successful completion. If the peer broke a rule, the stream fails.
    pub fn complete(&mut self, link: &mut impl Link, completion: Completion) {
        if completion.token != RECEIVE_TOKEN {
            self.queue.complete(completion.token);
        } else if self.peer_ended != Ended::Everything && !self.peer_broke_a_rule() {
            // This goes on after other failures, as a failed send can overtake bytes that did arrive.
            if let Err(error) = self.receive(link, completion) {
                self.failure = Some(error);
            }
        }
        self.advance(link);
    }

    fn receive(&mut self, link: &impl Link, completion: Completion) -> Result<()> {
        match self.inbound.message(link, completion)? {
            Message::Data(_) if self.peer_ended != Ended::Nothing => {
                return Err(violation(format_args!("sent data after ending the stream")));
            }
            Message::Data(len) => {
                self.inbound.charge_credit()?;
                self.inbound.arrive(len)?;
            }
            Message::Credit(limit) => {
                self.outbound.grant(limit)?;
                self.outbound.collect_offer(link, self.plan.order)?;
            }
            Message::Mapped(index) => {
                self.inbound.charge_credit()?;
                self.imports.update(link, &self.plan, index)?;
            }
            Message::KeepAlive => {}
            Message::Shutdown => self.peer_ended = Ended::Writing,
            // A post that failed before this was seen only ran into the peer's orderly close.
            Message::Disconnect => (self.peer_ended, self.failure) = (Ended::Everything, None),
        }
        Ok(())
    }

    /// Posts whatever is due and has room.
    fn advance(&mut self, link: &mut impl Link) {
        if let Err(error) = self.post_due(link) {
            self.fail(error);
        }
    }

    fn post_due(&mut self, link: &mut impl Link) -> Result<()> {
        if self.is_held || self.is_closed() {
            return Ok(());
        }
        self.inbound.repost(link)?;
        if self.ended != Ended::Everything && self.peer_ended == Ended::Nothing {
            self.inbound.replenish(link, &mut self.queue)?;
            self.announce_mappings(link)?;
        }
        if self.told < self.ended && self.queue.has_room_for_control() {
            let message = if self.ended == Ended::Writing { Message::Shutdown } else { Message::Disconnect };
            self.queue.tell_end(link, message)?;
            self.told = self.ended;
        }
        Ok(())
    }

    fn announce_mappings(&mut self, link: &mut impl Link) -> Result<()> {
        while self.can_post_message()
            && let Some((index, mapping)) = self.exports.next_announcement()
        {
            let entry = mapping.encode(self.peer.order);
            let slices = [IoSlice::new(&entry)];
            let (source, _) = self.queue.stage(link, &mut Unsent::new(&slices), Mapping::SIZE);
            let to = self.peer.targets.start.add(mapping_offset(self.peer.targets.len as usize, index));
            self.outbound.spend_credit();
            self.queue.write_and_tell(link, source, to, Message::Mapped(index as u32))?;
        }
        Ok(())
    }

    /// Records that the connection is gone, unless the stream had already closed.
    pub fn fail(&mut self, error: Error) {
        if !self.is_closed() {
            self.failure = Some(error);
        }
    }

    /// Why the stream broke, if it did.
    pub fn error(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    fn peer_broke_a_rule(&self) -> bool {
        self.error().is_some_and(|error| error.kind() == ErrorKind::Protocol)
    }

    /// Reads what has arrived. `Some(0)` is the end of the stream, or an empty buffer.
    ///
    /// A stream that broke before its end gives the bytes that did arrive, and then the error.
    pub fn read(&mut self, link: &mut impl Link, into: &mut [u8]) -> Result<Option<usize>> {
        self.read_vectored(link, &mut [IoSliceMut::new(into)])
    }

    /// Like [`Self::read`], filling one buffer after another.
    pub fn read_vectored(
        &mut self,
        link: &mut impl Link,
        into: &mut [IoSliceMut<'_>],
    ) -> Result<Option<usize>> {
        if self.available() == 0 {
            return self.nothing_to_read(into.iter().all(|slice| slice.is_empty()));
        }
        let len = into.iter_mut().map(|slice| self.inbound.read(link, slice)).sum();
        self.advance(link);
        Ok(Some(len))
    }

    /// Like [`Self::read`], leaving the bytes where they are.
    pub fn peek(&self, link: &impl Link, into: &mut [u8]) -> Result<Option<usize>> {
        if self.available() == 0 {
            return self.nothing_to_read(into.is_empty());
        }
        Ok(Some(self.inbound.peek(link, into)))
    }

    fn nothing_to_read(&self, wants_nothing: bool) -> Result<Option<usize>> {
        let at_end = !self.reading || self.peer_ended != Ended::Nothing;
        match &self.failure {
            Some(error) if !at_end || self.peer_broke_a_rule() => Err(error.clone()),
            _ => Ok((at_end || wants_nothing).then_some(0)),
        }
    }

    /// How many bytes wait to be read.
    pub fn available(&self) -> usize {
        self.inbound.available()
    }

    /// Posts as many of the bytes as there is room for, and says how many.
    pub fn write(&mut self, link: &mut impl Link, bytes: &[u8]) -> Result<Option<usize>> {
        self.write_vectored(link, &[IoSlice::new(bytes)])
    }

    /// Like [`Self::write`]. Small slices share a post.
    pub fn write_vectored(&mut self, link: &mut impl Link, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        self.send(slices, |this, unsent, _| {
            if !this.can_write() {
                return Ok(None);
            }
            let (source, len) = this.queue.stage(link, unsent, this.outbound.room());
            let to = this.outbound.claim(link, len);
            this.outbound.spend_credit();
            this.queue.write_and_tell(link, source, to, Message::Data(len as u32))?;
            Ok(Some(len))
        })
    }

    /// Like [`Self::write`], into what the peer has mapped at `offset`. The peer is not told.
    ///
    /// It stops short where the mappings end, and fails with `InvalidInput` if none holds `offset`.
    pub fn write_mapped(&mut self, link: &mut impl Link, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.check_writable()?;
        if !bytes.is_empty() && self.imports.find(offset).is_none() {
            let cause = format!("the peer has mapped nothing at offset {offset:#x}");
            return Err(Error::new(ErrorKind::InvalidInput, "write", cause).with_errno(libc::EINVAL));
        }
        self.send(&[IoSlice::new(bytes)], |this, unsent, done| {
            let (true, Some((to, room))) = (this.can_write_mapped(), this.imports.find(offset + done as u64))
            else {
                return Ok(None);
            };
            let (source, len) = this.queue.stage(link, unsent, room);
            this.queue.write(link, source, to)?;
            Ok(Some(len))
        })
    }

    /// Calls `post_chunk`, with the count of bytes posted so far, until it would block or all are.
    fn send<'a>(
        &mut self,
        slices: &'a [IoSlice<'a>],
        mut post_chunk: impl FnMut(&mut Self, &mut Unsent<'a>, usize) -> Result<Option<usize>>,
    ) -> Result<Option<usize>> {
        self.check_writable()?;
        let mut unsent = Unsent::new(slices);
        let mut done = 0;
        while unsent.len() > 0 {
            match post_chunk(self, &mut unsent, done) {
                Ok(Some(len)) => done += len,
                Ok(None) => return Ok((done > 0).then_some(done)),
                Err(error) => {
                    self.fail(error.clone());
                    return if done > 0 { Ok(Some(done)) } else { Err(error) };
                }
            }
        }
        Ok(Some(done))
    }

    fn write_closed(&self) -> bool {
        self.ended != Ended::Nothing || self.is_closed()
    }

    fn check_writable(&self) -> Result<()> {
        if !self.write_closed() {
            return Ok(());
        }
        let closed = |cause, errno| Error::new(ErrorKind::Disconnected, "write", cause).with_errno(errno);
        Err(match &self.failure {
            Some(error) => error.clone(),
            None if self.ended != Ended::Nothing => closed("the stream was shut down", libc::EPIPE),
            None => closed("the peer closed the stream", libc::ECONNRESET),
        })
    }

    /// A mapping reaches the peer before anything written after it, unless the peer has stopped writing.
    fn owes_announcements(&self) -> bool {
        !self.exports.all_announced() && self.peer_ended == Ended::Nothing
    }

    fn can_post_message(&self) -> bool {
        self.outbound.has_credit() && self.queue.has_room_for_data()
    }

    fn can_write(&self) -> bool {
        self.outbound.has_credit() && self.outbound.room() > 0 && self.can_write_mapped()
    }

    fn can_write_mapped(&self) -> bool {
        !self.is_held && self.queue.has_room_for_data() && !self.owes_announcements()
    }

    /// How many bytes a write is sure to take now. It may take more.
    #[cfg(any(test, fuzzing))]
    pub fn writable_bytes(&self) -> usize {
        if self.write_closed() || !self.can_write() {
            return 0;
        }
        self.outbound.room().min(self.queue.sure_chunk())
    }

    pub fn readiness(&self) -> Readiness {
        let failed = self.failure.is_some();
        let read_closed = failed || !self.reading || self.peer_ended != Ended::Nothing;
        let write_closed = self.write_closed();
        Readiness {
            readable: read_closed || self.available() > 0,
            writable: write_closed || self.can_write(),
            mapped_writable: write_closed || self.can_write_mapped(),
            read_closed,
            write_closed,
            failed,
        }
    }

    /// Lets the peer write to `len` registered bytes at `start`, which it will know as `offset`.
    pub fn map(&mut self, link: &mut impl Link, offset: u64, start: Remote, len: usize) -> Result<MapSlot> {
        let refuse = |kind, cause, errno| Error::new(kind, "map a buffer", cause).with_errno(errno);
        self.check_writable()?;
        let fits = |&len: &u32| offset.max(start.address).checked_add(len.into()).is_some();
        let len = u32::try_from(len).ok().filter(fits).ok_or_else(|| {
            refuse(ErrorKind::InvalidInput, "it has 4 GiB or more, or its offsets wrap around", libc::EINVAL)
        })?;
        let mapping = Mapping { offset, buffer: Buffer { start, len } };
        let slot = self.exports.add(mapping, self.peer.mappings.entries()).ok_or_else(|| {
            let cause = "the peer's table is full; it can raise RDMA_IOMAPSIZE";
            refuse(ErrorKind::ResourceExhausted, cause, libc::ENOMEM)
        })?;
        self.advance(link);
        Ok(slot)
    }

    /// Frees a mapping's entry. The peer is not told: only deregistering the memory keeps it out.
    pub fn unmap(&mut self, slot: MapSlot) {
        self.exports.remove(slot);
    }

    /// Ends one direction or both. The peer reads every byte written before, and then the end.
    ///
    /// Ending reads is local, as with TCP: they return what has arrived, and no longer wait.
    pub fn shutdown(&mut self, link: &mut impl Link, how: Shutdown) {
        self.reading &= how == Shutdown::Write;
        // Once both ends have finished, the peer may be gone, and one more message would fail.
        let has_finished = self.ended != Ended::Nothing && self.peer_ended != Ended::Nothing;
        if !has_finished && (how != Shutdown::Read || self.ended != Ended::Nothing) {
            let expects_more = self.reading && self.peer_ended == Ended::Nothing;
            self.ended = self.ended.max(if expects_more { Ended::Writing } else { Ended::Everything });
        }
        self.advance(link);
    }

    /// Whether a shutdown of writing, and all before it, has completed or never will.
    pub fn is_flushed(&self) -> bool {
        self.failure.is_some() || self.peer_ended == Ended::Everything || self.end_completed()
    }

    /// Whether the peer has said that it will not read any more.
    pub fn has_peer_left(&self) -> bool {
        self.peer_ended == Ended::Everything
    }

    fn end_completed(&self) -> bool {
        self.told != Ended::Nothing && self.told == self.ended && !self.queue.awaits_end()
    }

    /// Whether nothing more will cross the connection, so that the driver should disconnect.
    pub fn is_closed(&self) -> bool {
        self.failure.is_some()
            || self.peer_ended == Ended::Everything
            || self.end_completed() && (self.told == Ended::Everything || self.peer_ended == Ended::Writing)
    }
}
