//! The calls that write.

use std::io::IoSlice;

use super::{Ended, MOST_COPIED, Machine};
use crate::net::proto::rsocket::io::Io;
use crate::net::proto::rsocket::send_queue::Unsent;
use crate::net::proto::rsocket::wire::Word;
use crate::{Error, ErrorKind, Result};

impl Machine {
    /// Posts as many of the bytes as there is room for, and says how many.
    #[inline]
    pub fn write(&mut self, io: &mut impl Io, bytes: &[u8]) -> Result<Option<usize>> {
        self.write_data(io, Unsent::of(bytes))
    }

    /// Like [`Self::write`]. Small slices share a post.
    pub fn write_vectored(&mut self, io: &mut impl Io, slices: &[IoSlice<'_>]) -> Result<Option<usize>> {
        self.write_data(io, Unsent::new(slices))
    }

    #[inline(always)]
    fn write_data(&mut self, io: &mut impl Io, unsent: Unsent<'_>) -> Result<Option<usize>> {
        self.send(unsent, |this, unsent, _| {
            if !this.can_write() {
                return Ok(None);
            }
            let (source, len) = this.queue.stage(io, unsent, this.outbound.room());
            let to = this.outbound.claim(io, len);
            this.outbound.spend_credit();
            this.queue.write_and_tell(io, source, to, Word::Data(len as u32))?;
            Ok(Some(len))
        })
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
            let (true, Some((to, room))) = (this.can_write_mapped(), this.imports.find(offset + done as u64))
            else {
                return Ok(None);
            };
            let (source, len) = this.queue.stage(io, unsent, room);
            this.queue.write(io, source, to)?;
            Ok(Some(len))
        })
    }

    /// Calls `post_chunk`, with the count of bytes posted so far, until it would block or has enough.
    #[inline(always)]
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
    pub(super) fn can_write(&self) -> bool {
        self.outbound.has_credit() && self.outbound.room() > 0 && self.can_write_mapped()
    }

    #[inline]
    pub(super) fn can_write_mapped(&self) -> bool {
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
}
