//! One end of a stream: what completions do to it, and how it ends.

mod mapping;
mod reading;
mod writing;

use std::net::Shutdown;

use super::inbound::Inbound;
use super::io::Io;
use super::iomap::{Exports, Imports};
use super::outbound::Outbound;
use super::plan::Plan;
use super::send_queue::SendQueue;
use super::violation;
use super::wire::{Hello, Word};
use crate::{Error, ErrorKind, Result};

/// A read or a write stops after about this many bytes, since its driver holds a lock that others need.
pub(crate) const MOST_COPIED: usize = 256 << 10;

/// How much of the stream one end has given up. It only ever grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ended {
    Nothing,
    Writing,
    Everything,
}

/// What `poll` would say of the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// Short writes that wait behind earlier posts, to share one. The peer has room and a credit for them.
    backlog: Vec<u8>,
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
            backlog: Vec::new(),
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

    pub fn start(&mut self, io: &mut impl Io) {
        self.is_held = false;
        self.advance(io);
    }

    /// Takes the completion of a post.
    pub fn on_sent(&mut self, tag: u64) {
        self.queue.complete(tag);
    }

    /// Takes what a receive has brought, and tells whether that was data. If the peer broke a rule, the stream fails.
    #[inline]
    pub fn on_received(&mut self, io: &impl Io, immediate: Option<u32>, bytes: &[u8]) -> bool {
        // This goes on after other failures, as a failed send can overtake bytes that did arrive.
        let is_heard = self.peer_ended != Ended::Everything && !self.peer_broke_a_rule();
        is_heard && self.receive(io, immediate, bytes).map_err(|error| self.failure = Some(error)) == Ok(true)
    }

    #[inline]
    fn receive(&mut self, io: &impl Io, immediate: Option<u32>, bytes: &[u8]) -> Result<bool> {
        match self.inbound.message(immediate, bytes)? {
            Word::Data(_) if self.peer_ended != Ended::Nothing => {
                return Err(violation(format_args!("sent data after ending the stream")));
            }
            Word::Data(len) => {
                self.inbound.charge_credit()?;
                return self.inbound.arrive(len).map(|()| true);
            }
            Word::Credit(limit) => {
                self.outbound.grant(limit)?;
                self.outbound.collect_offer(io, self.plan.order)?;
            }
            Word::Mapped(index) => {
                self.inbound.charge_credit()?;
                self.imports.update(io, &self.plan, index)?;
            }
            Word::KeepAlive => {}
            Word::Shutdown => self.peer_ended = Ended::Writing,
            // A post that failed before this was seen only ran into the peer's orderly close.
            Word::Disconnect => (self.peer_ended, self.failure) = (Ended::Everything, None),
        }
        Ok(false)
    }

    /// Posts whatever is due and has room.
    #[inline]
    pub fn advance(&mut self, io: &mut impl Io) {
        let is_due = self.inbound.is_due() || !self.exports.all_announced() || self.has_backlog();
        if is_due && let Err(error) = self.post_due(io) {
            self.fail(error);
        }
    }

    /// Whether bytes that were written, or the end, have yet to be posted.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        (!self.backlog.is_empty() || self.told < self.ended) && !self.is_closed()
    }

    #[inline(never)]
    fn post_due(&mut self, io: &mut impl Io) -> Result<()> {
        if self.is_held || self.is_closed() {
            return Ok(());
        }
        self.inbound.repost(io)?;
        let must_go = self.ended != Ended::Nothing || !self.exports.all_announced();
        if must_go || !self.queue.is_congested(io) {
            self.post_backlog(io)?;
        }
        if self.ended != Ended::Everything && self.peer_ended == Ended::Nothing {
            self.inbound.replenish(io, &mut self.queue)?;
            if self.backlog.is_empty() {
                self.announce_mappings(io)?;
            }
        }
        if self.told < self.ended && self.backlog.is_empty() && self.queue.has_room_for_control(io) {
            let message = if self.ended == Ended::Writing { Word::Shutdown } else { Word::Disconnect };
            self.queue.tell(io, message)?;
            self.told = self.ended;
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
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    #[inline]
    fn peer_broke_a_rule(&self) -> bool {
        self.error().is_some_and(|error| error.kind() == ErrorKind::Protocol)
    }

    #[inline]
    pub fn readiness(&self, io: &impl Io) -> Readiness {
        let failed = self.failure.is_some();
        let read_closed = failed || !self.reading || self.peer_ended != Ended::Nothing;
        let write_closed = self.write_closed();
        Readiness {
            readable: read_closed || self.available() > 0,
            writable: write_closed || self.room(io) > self.backlog.len(),
            mapped_writable: write_closed || self.room_for_mapped(io) > 0,
            read_closed,
            write_closed,
            // As after TCP's FIN, the loss of a peer that had finished writing shows only when a write meets it.
            failed: failed && (self.peer_ended == Ended::Nothing || self.peer_broke_a_rule()),
        }
    }

    /// Ends one direction or both. The peer reads every byte written before, and then the end.
    ///
    /// Ending reads is local, as with TCP: they return what has arrived, and no longer wait.
    pub fn shutdown(&mut self, io: &mut impl Io, how: Shutdown) {
        self.reading &= how == Shutdown::Write;
        // Once both ends have finished, the peer may be gone, and one more message would fail.
        let has_finished = self.ended != Ended::Nothing && self.peer_ended != Ended::Nothing;
        if !has_finished && (how != Shutdown::Read || self.ended != Ended::Nothing) {
            let expects_more = self.reading && self.peer_ended == Ended::Nothing;
            self.ended = self.ended.max(if expects_more { Ended::Writing } else { Ended::Everything });
        }
        self.advance(io);
    }

    /// Whether a shutdown of writing, and all before it, has completed or never will.
    pub fn is_flushed(&self) -> bool {
        self.failure.is_some() || self.peer_ended == Ended::Everything || self.end_completed()
    }

    /// How many bytes it has yet to post, and one more for an end that has yet to complete.
    pub fn unsettled(&self) -> usize {
        let is_ending = self.told < self.ended || self.queue.awaits_end();
        if self.is_closed() { 0 } else { self.backlog.len() + usize::from(is_ending) }
    }

    /// Whether the peer has said that it will not read any more.
    pub fn has_peer_left(&self) -> bool {
        self.peer_ended == Ended::Everything
    }

    #[inline]
    fn end_completed(&self) -> bool {
        self.told != Ended::Nothing && self.told == self.ended && !self.queue.awaits_end()
    }

    /// Whether nothing more will cross the connection, so that the driver should disconnect.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.failure.is_some()
            || self.peer_ended == Ended::Everything
            || self.end_completed() && (self.told == Ended::Everything || self.peer_ended == Ended::Writing)
    }
}
