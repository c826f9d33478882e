//! The calls that write.

use super::{Ended, MOST_COPIED, Machine};
use crate::net::proto::rsocket::io::{Io, Verb};
use crate::net::proto::rsocket::wire::Word;
use crate::net::proto::unsent::Unsent;
use crate::{Error, ErrorKind, Result};

/// A longer write is worth a post of its own.
const LONGEST_PACKED: usize = 2048;

impl Machine {
    /// The usual cases of [`Self::write`]: all the bytes join the backlog, or go as one post. Tells whether they did.
    #[inline]
    pub fn write_at_once(&mut self, io: &mut impl Io, bytes: &[u8]) -> bool {
        let (len, mut unsent) = (bytes.len(), Unsent::of(bytes));
        if len == 0 || self.write_closed() || !self.may_post_data() {
            return false;
        } else if self.backlog.is_empty() {
            return len < self.outbound.room()
                && self.queue.takes_at_once(io, len)
                && self.post_data(io, &mut unsent, len).map_err(|error| self.fail(error)).is_ok();
        }
        let has_room = len <= LONGEST_PACKED && self.backlog.len() + len < self.room(io);
        has_room.then(|| self.backlog.extend_from_slice(bytes)).is_some()
    }

    /// Takes as many of the bytes as there is room for, and says how many.
    pub fn write(&mut self, io: &mut impl Io, unsent: Unsent<'_>) -> Result<Option<usize>> {
        self.send(unsent, |this, unsent, _| {
            let (len, mut room) = (unsent.len(), this.room(io));
            let is_behind = !this.backlog.is_empty() || this.queue.is_congested(io);
            if is_behind && len <= LONGEST_PACKED && this.backlog.len() + len < room {
                unsent.append_to(&mut this.backlog);
                return Ok(Some(len));
            } else if !this.backlog.is_empty() {
                // It is filled up first, so that a write that was said not to block takes something.
                let start = this.backlog.len();
                let len = room.saturating_sub(start).min(len).min(LONGEST_PACKED);
                this.backlog.resize(start + len, 0);
                unsent.fill(&mut this.backlog[start..]);
                this.post_backlog(io)?;
                if len > 0 || !this.backlog.is_empty() {
                    return Ok(Some(len).filter(|&len| len > 0));
                }
                room = this.room(io);
            }
            let len = len.min(room);
            (len > 0).then(|| this.post_data(io, unsent, len).map(|()| len)).transpose()
        })
    }

    #[inline(always)]
    fn post_data(&mut self, io: &mut impl Io, bytes: &mut Unsent<'_>, len: usize) -> Result<()> {
        let to = self.outbound.claim(io, len);
        self.outbound.spend_credit();
        self.queue.write_and_tell(io, bytes, len, to, Word::Data(len as u32))
    }

    /// There was room for it when it was written, but a control message may have taken some since.
    pub(super) fn post_backlog(&mut self, io: &mut impl Io) -> Result<()> {
        let len = self.backlog.len().min(self.queue.room_for_data(io));
        if len == 0 || !self.outbound.has_credit() {
            return Ok(());
        }
        let mut backlog = std::mem::take(&mut self.backlog);
        let outcome = self.post_data(io, &mut Unsent::of(&backlog), len);
        backlog.drain(..len);
        self.backlog = backlog;
        outcome
    }

    /// Whether a write should look for completions first, lest it wait behind posts that are done.
    #[inline]
    pub fn is_congested(&self, io: &impl Io) -> bool {
        self.backlog.is_empty() && self.queue.is_congested(io)
    }

    /// Like [`Self::write`], into what the peer has mapped at `offset`. The peer is not told.
    ///
    /// It stops short where the mappings end, and fails with `InvalidInput` if none holds `offset`.
    pub fn write_mapped(&mut self, io: &mut impl Io, bytes: &[u8], offset: u64) -> Result<Option<usize>> {
        self.check_writable()?;
        if !bytes.is_empty() && self.imports.find(offset).is_none() {
            let cause = format!("the peer has mapped nothing at offset {offset:#x}");
            return Err(Error::new(ErrorKind::InvalidInput, "write", cause).with_errno(libc::EINVAL));
        }
        self.send(Unsent::of(bytes), |this, unsent, done| {
            this.post_backlog(io)?;
            let (room @ 1.., Some((to, mapped))) =
                (this.room_for_mapped(io), this.imports.find(offset + done as u64))
            else {
                return Ok(None);
            };
            let len = unsent.len().min(room).min(mapped);
            io.post(Verb::Write { to, immediate: None }, unsent, len, 0)?;
            io.submit().map(|()| Some(len))
        })
    }

    /// Calls `post_chunk`, with the count of bytes posted so far, until it would block or has enough.
    fn send<'a>(
        &mut self,
        mut unsent: Unsent<'a>,
        mut post_chunk: impl FnMut(&mut Self, &mut Unsent<'a>, usize) -> Result<Option<usize>>,
    ) -> Result<Option<usize>> {
        self.check_writable()?;
        let mut done = 0;
        while unsent.len() > 0 && done < MOST_COPIED {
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

    #[inline]
    pub(super) fn write_closed(&self) -> bool {
        self.ended != Ended::Nothing || self.is_closed()
    }

    #[inline]
    pub(super) fn check_writable(&self) -> Result<()> {
        if self.write_closed() { Err(self.why_closed()) } else { Ok(()) }
    }

    #[cold]
    fn why_closed(&self) -> Error {
        let closed = |cause, errno| Error::new(ErrorKind::Disconnected, "write", cause).with_errno(errno);
        match &self.failure {
            Some(error) => error.clone(),
            None if self.ended != Ended::Nothing => closed("the stream was shut down", libc::EPIPE),
            None => closed("the peer closed the stream", libc::ECONNRESET),
        }
    }

    /// A mapping reaches the peer before anything written after it, unless the peer has stopped writing.
    #[inline]
    fn owes_announcements(&self) -> bool {
        !self.exports.all_announced() && self.peer_ended == Ended::Nothing
    }

    #[inline]
    fn may_post_data(&self) -> bool {
        self.outbound.has_credit() && !self.is_held && !self.owes_announcements()
    }

    /// The most that one post of data may carry now.
    #[inline]
    pub(super) fn room(&self, io: &impl Io) -> usize {
        if self.may_post_data() { self.outbound.room().min(self.queue.room_for_data(io)) } else { 0 }
    }

    pub(super) fn room_for_mapped(&self, io: &impl Io) -> usize {
        let may_post = self.backlog.is_empty() && !self.is_held && !self.owes_announcements();
        if may_post { self.queue.room_for_data(io) } else { 0 }
    }
}
