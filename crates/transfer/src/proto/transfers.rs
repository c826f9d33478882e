//! A session's transfers, from the request to the verdicts.
//!
//! Each end gives one verdict, and a transfer has succeeded if both are `Done`. A sink gives its own only when it has
//! no read in flight, so that also tells the source that its blocks are free. An end that stops a transfer waits for
//! that quiet for a short time, and then fences the links that could break it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use ucma::{Error, ErrorKind, Result};

use super::layout::Layout;
use super::sides::{KeyOf, Sink, Source};
use super::wire::{Body, Direction, MAX_TAG_LEN, Message, Verdict, Violation};

/// The most transfers that an end may have asked for at a time. Further ones wait at that end.
pub const MAX_OPEN: usize = 1024;

/// How long a stopped sink waits for its reads, and a stopped source for the sink to do so and to say it.
const SINK_GRACE: Duration = Duration::from_millis(300);
const SOURCE_GRACE: Duration = Duration::from_millis(750);

/// A request of the peer's.
#[derive(Debug)]
pub struct Announcement {
    pub id: u64,
    pub direction: Direction,
    pub len: u64,
    pub tag: Box<[u8]>,
}

/// How a transfer has ended, and how many bytes had moved by then.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub result: Result<()>,
    pub moved: u64,
}

#[derive(Debug)]
enum Side {
    Source(Source),
    Sink(Sink),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// Ours, behind [`MAX_OPEN`] others.
    Waiting,
    /// Ours, and the request has yet to leave.
    Unannounced,
    /// The peer's, with no blocks at this end.
    Unanswered,
    Running,
}

#[derive(Debug)]
struct Transfer {
    side: Side,
    stage: Stage,
    tag: Box<[u8]>,
    len: u64,
    moved: u64,
    /// Whether a caller waits for the outcome.
    has_blocks: bool,
    failure: Option<Error>,
    verdict: Option<Verdict>,
    has_sent_verdict: bool,
    peer_verdict: Option<Verdict>,
    /// The caller's timeout or, after a failure, the end of the grace.
    deadline: Option<Instant>,
    /// Whether the grace has ended, and the links were fenced.
    is_fenced: bool,
    /// Whether it is in the queue of that name.
    is_talking: bool,
    is_reading: bool,
}

impl Transfer {
    fn new(direction: Direction, layout: Layout, stage: Stage, len: u64, tag: &[u8]) -> Self {
        Self {
            side: match direction {
                Direction::Send if stage == Stage::Unanswered => Side::Source(Source::default()),
                Direction::Send => Side::Source(Source::new(layout, false)),
                Direction::Receive => Side::Sink(Sink::new(layout)),
            },
            stage,
            tag: tag.into(),
            len,
            moved: 0,
            has_blocks: stage != Stage::Unanswered,
            failure: None,
            verdict: None,
            has_sent_verdict: false,
            peer_verdict: None,
            deadline: None,
            is_fenced: false,
            is_talking: false,
            is_reading: false,
        }
    }

    fn direction(&self) -> Direction {
        if let Side::Source(_) = self.side { Direction::Send } else { Direction::Receive }
    }

    fn error(&self, kind: ErrorKind, cause: impl Into<std::borrow::Cow<'static, str>>) -> Error {
        Error::new(kind, self.direction().operation(), cause)
    }

    fn explain(&self, verdict: Verdict, is_ours: bool) -> Error {
        let (kind, ours, peers) = match verdict {
            Verdict::Cancelled => (ErrorKind::Cancelled, "it was cancelled", "the peer cancelled it"),
            Verdict::TimedOut => (ErrorKind::TimedOut, "it timed out", "it timed out at the peer"),
            Verdict::Refused => (ErrorKind::Rejected, "it was refused", "the peer refused it"),
            Verdict::Mismatched => (ErrorKind::InvalidInput, "", "the peer's blocks do not fit it"),
            Verdict::Closed => {
                (ErrorKind::Disconnected, "the session was closed", "the peer closed the session")
            }
            Verdict::Done | Verdict::Failed => (ErrorKind::Other, "", "the peer could not read the blocks"),
        };
        self.error(kind, if is_ours { ours } else { peers })
    }

    fn has_reads(&self) -> bool {
        matches!(&self.side, Side::Sink(sink) if sink.slices_in_flight > 0)
    }

    /// Whether its outcome is known, and no device will touch its blocks again.
    fn is_over(&self) -> bool {
        let awaits_peer = match &self.side {
            Side::Source(source) => source.is_exposed(),
            // Having said that all has landed, it would rather hear the answer than disagree with the source.
            Side::Sink(_) => self.verdict == Some(Verdict::Done),
        };
        let is_decided =
            self.peer_verdict.is_some() || self.failure.is_some() && (self.is_fenced || !awaits_peer);
        is_decided && !self.has_reads()
    }

    fn owes_verdict(&self) -> bool {
        self.verdict.is_some() && !self.has_sent_verdict && !self.has_reads()
    }

    fn has_news(&self, domains: &[u32]) -> bool {
        match &self.side {
            _ if self.stage == Stage::Unannounced => true,
            _ if self.verdict.is_some() => self.owes_verdict(),
            _ if self.stage != Stage::Running => false,
            Side::Source(source) => source.has_news(domains),
            Side::Sink(sink) => sink.owes_progress,
        }
    }

    /// Adds its next message. `None` if there is no room.
    fn say(&mut self, id: u64, body: &mut Body, domains: &[u32], key_of: KeyOf<'_>) -> Option<()> {
        body.room_for::<u8>()?;
        if self.stage == Stage::Unannounced {
            let is_offer = self.direction() == Direction::Send;
            body.push(Message::Request { id, is_offer, len: self.len, tag: &self.tag });
            self.stage = Stage::Running;
        } else if let Some(verdict) = self.verdict {
            body.push(Message::End { id, verdict });
            self.has_sent_verdict = true;
        } else {
            match &mut self.side {
                Side::Source(source) => source.describe(id, body, domains, key_of)?,
                Side::Sink(sink) => {
                    body.push(Message::Progress { id, moved: self.moved });
                    sink.owes_progress = false;
                }
            }
        }
        Some(())
    }

    fn outcome(&self) -> Outcome {
        let is_whole = (self.verdict, self.peer_verdict) == (Some(Verdict::Done), Some(Verdict::Done));
        match &self.failure {
            Some(failure) if !is_whole => Outcome { result: Err(failure.clone()), moved: self.moved },
            _ => Outcome { result: Ok(()), moved: self.len },
        }
    }
}

pub fn session_closed(operation: &'static str) -> Error {
    Error::new(ErrorKind::Disconnected, operation, "the session was closed")
}

#[derive(Debug, Default)]
pub struct Transfers {
    all: BTreeMap<u64, Transfer>,
    /// The ids of one end are even, and those of the other odd.
    next_id: u64,
    next_peer_id: u64,
    open: usize,
    peer_open: usize,
    waiting: VecDeque<u64>,
    /// The peer's requests that the caller has not seen.
    unseen: BTreeSet<u64>,
    /// Those with something to say. They take turns, so that a long description holds up no other.
    talking: VecDeque<u64>,
    /// Those with something to read: the ones that have not begun, and the others. The queues take turns, and so do
    /// their members, so a small transfer never waits for more than a slice.
    reading: [VecDeque<u64>; 2],
    turn: usize,
    /// Those that lacked the keys for every link that had room.
    keyless: Vec<u64>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// Every local domain that a link has had.
    domains: Vec<u32>,
    /// Sources that have given their blocks back, and whose sinks may not know.
    withdrawn: usize,
    pub finished: VecDeque<(u64, Outcome)>,
}

impl Transfers {
    pub fn new(is_client: bool) -> Self {
        Self { next_id: is_client.into(), next_peer_id: (!is_client).into(), ..Self::default() }
    }

    pub fn start(&mut self, direction: Direction, tag: &[u8], layout: Layout) -> u64 {
        let (id, len) = (self.next_id, layout.len());
        self.next_id += 2;
        self.all.insert(id, Transfer::new(direction, layout, Stage::Waiting, len, tag));
        self.waiting.push_back(id);
        self.admit();
        id
    }

    fn admit(&mut self) {
        while self.open < MAX_OPEN
            && let Some(id) = self.waiting.pop_front()
        {
            if let Some(transfer) = self.all.get_mut(&id) {
                (transfer.stage, self.open) = (Stage::Unannounced, self.open + 1);
                self.settle(id);
            }
        }
    }

    pub fn has_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    pub fn next_request(&mut self) -> Option<Announcement> {
        let id = self.unseen.pop_first()?;
        let transfer = self.all.get_mut(&id)?;
        let tag = std::mem::take(&mut transfer.tag);
        Some(Announcement { id, direction: transfer.direction(), len: transfer.len, tag })
    }

    /// Gives a request of the peer's its blocks.
    pub fn answer(&mut self, id: u64, direction: Direction, layout: Layout, now: Instant) -> Result<()> {
        let operation = direction.operation();
        let Some(transfer) = self.all.get_mut(&id).filter(|it| it.verdict.is_none()) else {
            return Err(Error::new(ErrorKind::Cancelled, operation, "the peer has withdrawn its request"));
        };
        let (len, asked) = (layout.len(), transfer.len);
        let objection = match transfer.direction() {
            Direction::Send if direction != Direction::Send => {
                Some("the peer asks for bytes, and offers none".into())
            }
            Direction::Receive if direction == Direction::Send => {
                Some("the peer offers bytes, and asks for none".into())
            }
            _ => (len != asked).then(|| format!("they have {len} bytes, and the peer's have {asked}")),
        };
        if let Some(objection) = objection {
            self.stop(id, Verdict::Mismatched, now);
            return Err(Error::new(ErrorKind::InvalidInput, operation, objection));
        }
        match &mut transfer.side {
            Side::Source(source) => *source = Source::new(layout, true),
            Side::Sink(sink) => (sink.local, sink.owes_progress) = (layout, !sink.has_source),
        }
        (transfer.stage, transfer.has_blocks) = (Stage::Running, true);
        self.settle(id);
        Ok(())
    }

    pub fn moved(&self, id: u64) -> Option<u64> {
        self.all.get(&id).map(|transfer| transfer.moved)
    }

    pub fn time_out_at(&mut self, id: u64, deadline: Option<Instant>) {
        if self.all.get(&id).is_some_and(|transfer| transfer.has_blocks && transfer.failure.is_none()) {
            self.set_deadline(id, deadline);
        }
    }

    fn set_deadline(&mut self, id: u64, deadline: Option<Instant>) {
        if let Some(old) = self.all.get_mut(&id).and_then(|it| std::mem::replace(&mut it.deadline, deadline))
        {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    pub fn stop(&mut self, id: u64, verdict: Verdict, now: Instant) {
        if let Some(failure) = self.all.get(&id).map(|transfer| transfer.explain(verdict, true)) {
            self.fail(id, verdict, failure, now);
        }
    }

    pub fn stop_all(&mut self, verdict: Verdict, now: Instant) {
        self.all.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.stop(id, verdict, now));
    }

    fn fail(&mut self, id: u64, verdict: Verdict, failure: Error, now: Instant) {
        let Some(transfer) = self.all.get_mut(&id) else { return };
        if transfer.failure.is_none() && transfer.peer_verdict != Some(Verdict::Done) {
            transfer.failure = Some(failure);
            if !transfer.has_sent_verdict {
                transfer.verdict = Some(verdict);
            }
            let grace = if transfer.direction() == Direction::Send { SOURCE_GRACE } else { SINK_GRACE };
            self.unseen.remove(&id);
            self.set_deadline(id, Some(now + grace));
        }
        self.settle(id);
    }

    /// The next transfer whose grace has ended. Fence its links, and then call [`fenced`](Self::fenced).
    pub fn next_overdue(&mut self, now: Instant) -> Option<(u64, Direction)> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            match self.all.get(&id) {
                Some(transfer) if transfer.failure.is_some() => return Some((id, transfer.direction())),
                _ => self.stop(id, Verdict::TimedOut, now),
            }
        }
        None
    }

    pub fn fenced(&mut self, id: u64) {
        let Some(transfer) = self.all.get_mut(&id) else { return };
        transfer.is_fenced = true;
        self.withdrawn += usize::from(transfer.direction() == Direction::Send);
        self.settle(id);
    }

    /// Whether a new link must not be read from yet, because the peer could still ask for blocks that have moved on.
    pub fn has_withdrawn(&self) -> bool {
        self.withdrawn > 0
    }

    /// Ends them all. Every link must have been fenced.
    pub fn abandon(&mut self, cause: &Error) {
        let mut finished = std::mem::take(&mut self.finished);
        for (id, mut transfer) in std::mem::take(self).all.into_iter().filter(|(_, it)| it.has_blocks) {
            transfer.failure.get_or_insert_with(|| cause.clone());
            finished.push_back((id, transfer.outcome()));
        }
        self.finished = finished;
    }

    /// Draws the consequences of any change to a transfer.
    fn settle(&mut self, id: u64) {
        let Some(transfer) = self.all.get_mut(&id) else { return };
        if let (Side::Sink(sink), Stage::Running, None) = (&transfer.side, transfer.stage, transfer.verdict) {
            if sink.has_source && transfer.moved == transfer.len {
                transfer.verdict = Some(Verdict::Done);
            } else if sink.has_unread() && !std::mem::replace(&mut transfer.is_reading, true) {
                self.reading[usize::from(transfer.moved > 0 || transfer.has_reads())].push_back(id);
            }
        }
        if transfer.has_news(&self.domains) && !std::mem::replace(&mut transfer.is_talking, true) {
            self.talking.push_back(id);
        }
        if !transfer.is_over() {
            return;
        }
        if std::mem::take(&mut transfer.has_blocks) {
            self.finished.push_back((id, transfer.outcome()));
        }
        let (stage, is_closed) =
            (transfer.stage, transfer.has_sent_verdict && transfer.peer_verdict.is_some());
        self.set_deadline(id, None);
        if stage == Stage::Waiting || is_closed {
            self.all.remove(&id);
        }
        if is_closed && id % 2 == self.next_id % 2 {
            self.open -= 1;
            self.admit();
        } else if is_closed {
            self.peer_open -= 1;
        }
    }

    /// A link has come up in this local domain. Sinks need keys for it.
    pub fn add_domain(&mut self, domain: u32) {
        if !self.domains.contains(&domain) {
            self.domains.push(domain);
            self.all.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.settle(id));
        }
    }

    pub fn has_news(&self) -> bool {
        !self.talking.is_empty()
    }

    /// Fills `body` with what the transfers have to say.
    pub fn say(&mut self, body: &mut Body, key_of: KeyOf<'_>) {
        // Each turn has room for a request, so that they leave in the order of their ids.
        while body.room_for::<u8>() >= Some(MAX_TAG_LEN)
            && let Some(id) = self.talking.pop_front()
        {
            let Some(transfer) = self.all.get_mut(&id) else { continue };
            while transfer.has_news(&self.domains) && transfer.say(id, body, &self.domains, key_of).is_some()
            {
            }
            transfer.is_talking = false;
            self.settle(id);
        }
    }

    pub fn hear_request(&mut self, id: u64, is_offer: bool, len: u64, tag: &[u8]) -> Result<(), Violation> {
        if id < self.next_peer_id || id % 2 != self.next_peer_id % 2 || id >= u64::MAX - 1 {
            return Err("reused the id of a transfer");
        } else if self.peer_open == MAX_OPEN {
            return Err("has too many transfers open");
        }
        (self.next_peer_id, self.peer_open) = (id + 2, self.peer_open + 1);
        let direction = if is_offer { Direction::Receive } else { Direction::Send };
        self.all.insert(id, Transfer::new(direction, Layout::default(), Stage::Unanswered, len, tag));
        self.unseen.insert(id);
        Ok(())
    }

    /// Takes any other message about the transfer `id`.
    pub fn hear(&mut self, id: u64, message: Message<'_>, now: Instant) -> Result<(), Violation> {
        let is_open =
            |transfer: &&mut Transfer| transfer.stage >= Stage::Unanswered && transfer.peer_verdict.is_none();
        let transfer = self.all.get_mut(&id).filter(is_open).ok_or("spoke of a transfer that is not open")?;
        let is_accepted = transfer.stage == Stage::Running;
        match (message, &mut transfer.side) {
            (Message::Keys { domain, keys, .. }, Side::Sink(sink)) => {
                sink.take_keys(domain, keys, is_accepted)?;
                self.retry_keyless();
            }
            (Message::Extents { extents, .. }, Side::Sink(sink)) => {
                sink.take_extents(extents, transfer.len, is_accepted)?
            }
            (Message::Progress { moved, .. }, Side::Source(source)) => {
                (source.is_wanted, transfer.moved) = (true, moved.clamp(transfer.moved, transfer.len));
            }
            (Message::End { verdict, .. }, side) => {
                let could_be_done = match side {
                    Side::Source(source) => source.is_described(),
                    Side::Sink(_) => transfer.has_sent_verdict && transfer.verdict == Some(Verdict::Done),
                };
                if verdict == Verdict::Done && !could_be_done {
                    return Err("called a transfer done before it could be");
                }
                transfer.peer_verdict = Some(verdict);
                self.withdrawn -= usize::from(transfer.is_fenced && transfer.direction() == Direction::Send);
                if verdict == Verdict::Done {
                    transfer.verdict.get_or_insert(verdict);
                } else {
                    let failure = transfer.explain(verdict, false);
                    self.fail(id, verdict, failure, now);
                }
            }
            _ => return Err("took the wrong side of a transfer"),
        }
        self.settle(id);
        Ok(())
    }

    /// Offers sinks to `cut` in turn, until it makes a slice of one.
    pub fn next_slice<T>(&mut self, mut cut: impl FnMut(u64, &mut Sink) -> Option<T>) -> Option<T> {
        loop {
            self.turn ^= 1;
            let id =
                self.reading[self.turn].pop_front().or_else(|| self.reading[self.turn ^ 1].pop_front())?;
            let Some(Transfer { side: Side::Sink(sink), verdict: None, is_reading, .. }) =
                self.all.get_mut(&id)
            else {
                continue;
            };
            let Some(slice) = cut(id, sink) else {
                self.keyless.push(id);
                continue;
            };
            *is_reading = false;
            self.settle(id);
            return Some(slice);
        }
    }

    /// Call it when a link gains room.
    pub fn retry_keyless(&mut self) {
        self.reading[1].extend(self.keyless.drain(..));
    }

    pub fn slice_landed(&mut self, id: u64, len: u64, now: Instant) {
        if let Some(Transfer { side: Side::Sink(sink), moved, .. }) = self.all.get_mut(&id) {
            sink.slice_landed(now);
            *moved += len;
            self.settle(id);
        }
        self.retry_keyless();
    }

    /// A transfer that breaks every link it is tried on, as one with a bad key does, fails after `patience`.
    pub fn slice_lost(
        &mut self,
        id: u64,
        range: Range<u64>,
        cause: &Error,
        patience: Duration,
        now: Instant,
    ) {
        let Some(transfer) = self.all.get_mut(&id) else { return };
        if let Side::Sink(sink) = &mut transfer.side
            && sink.slice_lost(range, now) >= patience
        {
            let failure =
                transfer.error(ErrorKind::ConnectionReset, format!("every read of them fails: {cause}"));
            self.fail(id, Verdict::Failed, failure, now);
        }
        self.settle(id);
    }
}
