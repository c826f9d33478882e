//! Transfers, and the peer's requests for them.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ucma::{Error, ErrorKind, Result};

use crate::engine::{Cargo, Peer, SessionRef};
use crate::error::ErrorWith;
use crate::memory::Block;
use crate::proto::{Announcement, Direction, Layout, MAX_MEMORIES, MAX_TAG_LEN, Outcome, Verdict};
use crate::registry::Pinned;
use crate::signal::{Signal, block_for, block_on};

/// Blocks on their way. [Wait](Self::wait) for it, or `.await` it, to get them back with the outcome.
///
/// Once they are back, no byte of them changes, and nothing that you then store in them is delivered as part of this
/// transfer. That holds whatever the outcome. After a failure, a receiver's blocks hold any mix of old and new bytes.
///
/// Dropping it cancels it. Its blocks are dropped once it has stopped, and can then be taken from their memory again.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer<B: Send + 'static = Block> {
    blocks: Vec<B>,
    len: usize,
    session: SessionRef,
    /// Means nothing once there is an outcome, which there is from the start if it was refused.
    id: u64,
    outcome: Arc<Signal<Outcome>>,
}

impl<B: Borrow<Block> + Send + 'static> Transfer<B> {
    /// Asks the peer. For a sink, `B` must be `Block`, which nobody else can reach.
    pub(crate) fn start(session: &SessionRef, direction: Direction, tag: &[u8], blocks: Vec<B>) -> Self {
        Self::new(session, direction, blocks, |peer, layout, _| {
            if tag.len() > MAX_TAG_LEN {
                let cause = format!("the tag has {} bytes, and the most is {MAX_TAG_LEN}", tag.len());
                return Err(Error::new(ErrorKind::TooLarge, direction.operation(), cause));
            }
            Ok(peer.session.transfers.start(direction, tag, layout))
        })
    }

    fn new(
        session: &SessionRef,
        direction: Direction,
        blocks: Vec<B>,
        enter: impl FnOnce(&mut Peer, Layout, Instant) -> Result<u64>,
    ) -> Self {
        let (outcome, mut len) = (Signal::new(None), 0);
        let started = lay_out(session, direction.operation(), &blocks).and_then(|(layout, memories)| {
            len = layout.len() as usize;
            session.with(|peer, now| {
                peer.session.check_open(direction.operation())?;
                let id = enter(peer, layout, now)?;
                peer.cargo.insert(id, Cargo { memories, outcome: Arc::clone(&outcome), abandoned: None });
                Ok(id)
            })?
        });
        let (id, outcome) = match started {
            Ok(id) => (id, outcome),
            Err(error) => (0, Signal::new(Some(Outcome { result: Err(error), moved: 0 }))),
        };
        Self { blocks, len, session: session.clone(), id, outcome }
    }
}

/// Where the blocks are, and the memories that the layout's indexes stand for.
fn lay_out(
    session: &SessionRef,
    operation: &'static str,
    blocks: &[impl Borrow<Block>],
) -> Result<(Layout, Vec<Arc<Pinned>>)> {
    let (mut layout, mut memories, mut indexes) = (Layout::default(), Vec::new(), BTreeMap::new());
    for (position, block) in blocks.iter().map(Borrow::borrow).enumerate() {
        let Block { pinned, .. } = block;
        if pinned.registry.as_ptr() != Arc::as_ptr(&session.shared.registry) {
            let cause = format!("block {position} is of another endpoint's memory");
            return Err(Error::new(ErrorKind::InvalidInput, operation, cause));
        } else if block.range().is_empty() {
            continue;
        }
        let index = *indexes.entry(Arc::as_ptr(pinned)).or_insert_with(|| {
            memories.push(Arc::clone(pinned));
            memories.len() - 1
        });
        let (address, len) = (pinned.address + block.range().start as u64, block.range().len() as u64);
        if index >= MAX_MEMORIES || layout.push(index as u16, address, len).is_none() {
            let cause = format!("they are too scattered for one transfer; end it before block {position}");
            return Err(Error::new(ErrorKind::TooLarge, operation, cause));
        }
    }
    Ok((layout, memories))
}

#[expect(clippy::len_without_is_empty, reason = "it is no collection")]
impl<B: Send + 'static> Transfer<B> {
    /// Stops it with [`TimedOut`](ErrorKind::TimedOut) unless it has finished `timeout` from now. By default it waits
    /// for as long as the peer lives.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.while_running(|peer, now| peer.session.transfers.time_out_at(self.id, now.checked_add(timeout)));
        self
    }

    /// Stops it with [`Cancelled`](ErrorKind::Cancelled), unless it finishes first. This does not wait. The outcome
    /// follows within a second, even if the peer is dead or frozen.
    pub fn cancel(&self) {
        self.while_running(|peer, now| peer.session.transfers.stop(self.id, Verdict::Cancelled, now));
    }

    /// Waits for the outcome. The blocks come back in their order, in the error too.
    ///
    /// At a receiver, success means that every byte is right. At a sender it means that all had landed. Should the
    /// receiver cancel or lose the session at that very moment, it reports a failure all the same.
    pub fn wait(self) -> Result<Vec<B>, ErrorWith<Vec<B>>> {
        block_on(self)
    }

    /// Waits no longer than `timeout`, and tells whether it has finished. If not, it goes on.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        block_for(poll_fn(|cx| self.poll_outcome(cx)), timeout).is_some()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// The bytes of all its blocks.
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many bytes have landed, in no particular order. A sender hears of that ten times a second.
    pub fn progress(&self) -> usize {
        let moved = self.while_running(|peer, _| peer.session.transfers.moved(self.id)).flatten();
        moved.or_else(|| self.outcome.get().map(|outcome| outcome.moved)).unwrap_or(0) as usize
    }

    fn while_running<T>(&self, work: impl FnOnce(&mut Peer, Instant) -> T) -> Option<T> {
        (!self.is_finished()).then(|| self.session.with(work).ok()).flatten()
    }

    fn poll_outcome(&self, cx: &Context<'_>) -> Poll<Result<()>> {
        match self.outcome.poll(cx) {
            Poll::Ready(outcome) => Poll::Ready(outcome.result),
            // In a forked child no outcome will come, and no device writes the blocks.
            Poll::Pending => {
                self.session.shared.check_process().err().map_or(Poll::Pending, |e| Poll::Ready(Err(e)))
            }
        }
    }
}

/// It needs no particular runtime. To keep the blocks when a `select!` takes another branch, await `&mut transfer`.
impl<B: Send + 'static> Future for Transfer<B> {
    type Output = Result<Vec<B>, ErrorWith<Vec<B>>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (result, value) = (ready!(self.poll_outcome(cx)), mem::take(&mut self.blocks));
        Poll::Ready(match result {
            Ok(()) => Ok(value),
            Err(error) => Err(ErrorWith { error, value }),
        })
    }
}

impl<B: Send + 'static> Unpin for Transfer<B> {}

impl<B: Send + 'static> Drop for Transfer<B> {
    fn drop(&mut self) {
        let mut blocks = mem::take(&mut self.blocks);
        self.while_running(|peer, now| {
            if let Some(cargo) = peer.cargo.get_mut(&self.id) {
                cargo.abandoned = Some(Box::new(mem::take(&mut blocks)));
                peer.session.transfers.stop(self.id, Verdict::Cancelled, now);
            }
        });
    }
}

impl<B: Send + 'static> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("len", &self.len).field("progress", &self.progress()).finish()
    }
}

/// The peer's wish to send or to fetch some bytes. Answer it with as many of your own. Dropping it refuses it.
#[must_use = "dropping a request refuses it"]
pub struct Request {
    session: SessionRef,
    announcement: Announcement,
    is_answered: bool,
}

#[expect(clippy::len_without_is_empty, reason = "it is no collection")]
impl Request {
    pub(crate) fn new(session: SessionRef, announcement: Announcement) -> Self {
        Self { session, announcement, is_answered: false }
    }

    /// What the peer has said of it.
    pub fn tag(&self) -> &[u8] {
        &self.announcement.tag
    }

    /// Its size in bytes. That is whatever the peer says, so check it before you allocate.
    pub fn len(&self) -> usize {
        self.announcement.len.try_into().unwrap_or(usize::MAX)
    }

    /// Whether to answer it with [`receive`](Self::receive) or with [`send`](Self::send).
    pub fn direction(&self) -> Direction {
        self.announcement.direction
    }

    /// Takes what the peer sends into `blocks`, which it fills in order. They need not be cut as the peer's are.
    ///
    /// If they do not have [`len`](Self::len) bytes in all, the transfer fails at both ends.
    pub fn receive(self, blocks: Vec<Block>) -> Transfer {
        self.answer(Direction::Receive, blocks)
    }

    /// Gives the peer the bytes that it fetches, as [`receive`](Self::receive) takes those that it sends.
    pub fn send<B: Borrow<Block> + Send + 'static>(self, blocks: Vec<B>) -> Transfer<B> {
        self.answer(Direction::Send, blocks)
    }

    /// Makes the peer's transfer fail with [`Rejected`](ErrorKind::Rejected).
    pub fn refuse(self) {}

    fn answer<B: Borrow<Block> + Send + 'static>(
        mut self,
        direction: Direction,
        blocks: Vec<B>,
    ) -> Transfer<B> {
        let id = self.announcement.id;
        Transfer::new(&self.session, direction, blocks, |peer, layout, now| {
            self.is_answered = true;
            peer.session.transfers.answer(id, direction, layout, now).map(|()| id)
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_answered {
            let _ = self
                .session
                .with(|peer, now| peer.session.transfers.stop(self.announcement.id, Verdict::Refused, now));
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({:?}, {} bytes, \"{}\")", self.direction(), self.len(), self.tag().escape_ascii())
    }
}
