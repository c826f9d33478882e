//! One rail, and the connection that it has at present, which is called its link.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use ucma::Error;

use super::plan::Pair;
use super::window::Window;
use super::wire::{Header, Violation};

/// The receives that each end of a link keeps posted.
pub const CREDITS: u8 = 32;

/// Longer chains would save next to nothing.
pub const READS_IN_A_SLICE: usize = 32;

/// A read takes at least this much of the window. A device has only a few in flight, however short they are, and
/// frames wait behind the others.
const LIGHTEST_READ: u64 = 1024;

/// A link that has sent nothing for this long sends an empty frame.
const HEARTBEAT: Duration = Duration::from_millis(200);

/// The least time from one dial of a rail to the next. It doubles, up to the second, for a rail that was only a guess.
const REDIAL: Duration = Duration::from_millis(250);
const SLOWEST_REDIAL: Duration = Duration::from_secs(60);

/// What a rail is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RailState {
    /// Its first connect is under way.
    Connecting,
    /// It is in use.
    Up,
    /// It has failed, or has never connected. It is tried again for as long as the session lasts.
    Down,
}

/// The state and the counters of one rail.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailStats {
    /// This end's address.
    pub local: IpAddr,
    /// The peer's address.
    pub peer: IpAddr,
    /// Whether the client paired the two although they share no subnet. Not every network routes between those.
    pub is_routed: bool,
    /// What it is doing.
    pub state: RailState,
    /// The bytes of blocks that have arrived over it.
    pub bytes_received: u64,
    /// The bytes of blocks that the peer has fetched over it, as the peer last said.
    pub bytes_sent: u64,
    /// How often it has gone down.
    pub failures: u64,
    /// Why it last went down, or has not come up.
    pub last_error: Option<Error>,
}

/// How much reading a link's queue takes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub slices: usize,
    pub reads: usize,
    pub slice_len: u32,
}

/// What a handshake has settled. A domain of 0 has no memory, so that the link only carries frames.
#[derive(Clone, Copy, Debug)]
pub struct LinkFacts {
    pub domain: u32,
    pub peer_domain: u32,
    pub room: Room,
}

/// Reads of one transfer that are posted together.
#[derive(Debug)]
pub struct Slice {
    pub transfer: u64,
    pub range: Range<u64>,
    reads: usize,
    weight: u64,
    posted_at: Instant,
    /// The link's weight in flight when it was posted, its own included.
    in_flight: u64,
}

#[derive(Debug)]
pub struct Link {
    pub facts: LinkFacts,
    /// Whether a frame has arrived. On iWARP the server must not speak before that.
    pub is_up: bool,
    pub heard_at: Instant,
    /// Since when its oldest slice has been the oldest.
    pub awaited_since: Instant,
    sent_at: Instant,
    credits: u8,
    owed_credits: u8,
    pub owes_frame: bool,
    /// Whether the peer lets this end read, and the other way round. Neither is ever taken back.
    may_read: bool,
    pub has_invited: bool,
    pub slices: VecDeque<Slice>,
    reads: usize,
    in_flight: u64,
    window: Window,
    bytes_read: u64,
    told_bytes_read: u64,
    peer_bytes_read: u64,
}

impl Link {
    pub fn new(facts: LinkFacts, speaks_first: bool, now: Instant) -> Self {
        Self {
            facts,
            is_up: false,
            heard_at: now,
            awaited_since: now,
            sent_at: now,
            credits: CREDITS,
            owed_credits: 0,
            owes_frame: speaks_first,
            may_read: false,
            has_invited: false,
            slices: VecDeque::new(),
            reads: 0,
            in_flight: 0,
            window: Window::new(),
            bytes_read: 0,
            told_bytes_read: 0,
            peer_bytes_read: 0,
        }
    }

    pub fn carries_blocks(&self) -> bool {
        self.facts.domain != 0 && self.facts.peer_domain != 0
    }

    /// Tells how many more bytes the peer has read.
    pub fn take_header(&mut self, header: &Header, now: Instant) -> Result<u64, Violation> {
        self.credits = self.credits.saturating_add(header.credits);
        self.owed_credits += 1;
        if self.credits > CREDITS || self.owed_credits > CREDITS {
            return Err("used or granted credits that it does not have");
        }
        self.owes_frame |= !self.is_up || self.owed_credits >= CREDITS / 2;
        self.may_read |= header.may_read != 0 && self.carries_blocks();
        (self.is_up, self.heard_at) = (true, now);
        let news = header.bytes_read.get().saturating_sub(self.peer_bytes_read);
        self.peer_bytes_read += news;
        Ok(news)
    }

    /// The last credit is kept for a frame that gives credits back, so the two ends are never both stuck.
    pub fn can_send(&self, has_body: bool) -> bool {
        if has_body {
            self.is_up && self.credits > 1
        } else {
            self.credits > u8::from(self.owed_credits == 0)
        }
    }

    /// Spends a credit.
    pub fn make_header(&mut self, number: u64, ack: u64, invites: bool, now: Instant) -> Header {
        self.has_invited |= invites;
        (self.credits, self.owes_frame) = (self.credits - 1, false);
        (self.sent_at, self.told_bytes_read) = (now, self.bytes_read);
        Header {
            credits: std::mem::take(&mut self.owed_credits),
            may_read: self.has_invited.into(),
            number: number.into(),
            ack: ack.into(),
            bytes_read: self.bytes_read.into(),
        }
    }

    /// Soft-iWARP can overlook a client's first frame until another follows, so that is repeated sooner.
    pub fn tick(&mut self, speaks_first: bool, now: Instant) {
        let has_news = now - self.sent_at >= HEARTBEAT || self.bytes_read != self.told_bytes_read;
        self.owes_frame |= if self.is_up { has_news } else { speaks_first };
    }

    pub fn can_read(&self) -> bool {
        let Room { slices, reads, .. } = self.facts.room;
        let has_room = self.slices.len() < slices && self.reads + READS_IN_A_SLICE <= reads;
        self.may_read && has_room && self.in_flight < self.window.len()
    }

    /// How full its window is, in millionths.
    pub fn load(&self) -> u64 {
        self.in_flight * 1_000_000 / self.window.len()
    }

    /// The most bytes and reads in a slice. With several in flight, the link stays busy while the first is replaced.
    pub fn slice_limits(&self) -> (u32, usize) {
        let share = self.window.len() / 4;
        (self.facts.room.slice_len.min(share as u32), READS_IN_A_SLICE.min((share / LIGHTEST_READ) as usize))
    }

    pub fn add_slice(&mut self, transfer: u64, range: Range<u64>, reads: usize, now: Instant) {
        if self.slices.is_empty() {
            self.awaited_since = now;
        }
        let weight = (range.end - range.start).max(reads as u64 * LIGHTEST_READ);
        (self.reads, self.in_flight) = (self.reads + reads, self.in_flight + weight);
        self.slices.push_back(Slice {
            transfer,
            range,
            reads,
            weight,
            posted_at: now,
            in_flight: self.in_flight,
        });
    }

    /// The oldest slice has landed. Gives its transfer and its length.
    pub fn land_slice(&mut self, now: Instant) -> Option<(u64, u64)> {
        let slice = self.slices.pop_front()?;
        let len = slice.range.end - slice.range.start;
        (self.reads, self.in_flight) = (self.reads - slice.reads, self.in_flight - slice.weight);
        (self.bytes_read, self.heard_at, self.awaited_since) = (self.bytes_read + len, now, now);
        self.window.observe(slice.in_flight, now - slice.posted_at);
        Some((slice.transfer, len))
    }
}

/// What has failed last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    Link,
    Dial,
    /// The peer's host has answered a dial, and the session was not there.
    Refusal,
}

#[derive(Debug)]
pub struct Rail {
    pub stats: RailStats,
    pub link: Option<Link>,
    pub setback: Option<Setback>,
    /// False for a first connection that one end may not use for blocks. It only serves to find the others.
    pub is_wanted: bool,
    /// Whether it needs a router, and has never worked.
    pub is_guess: bool,
    /// The number of the client's dial that made its last link.
    pub attempt: u64,
    /// At a client, when to dial. `None` during a dial.
    dial_at: Option<Instant>,
    dialled_at: Instant,
    pause: Duration,
}

impl Rail {
    pub fn new(Pair { local, peer }: Pair, is_guess: bool, now: Instant) -> Self {
        let (state, last_error) = (RailState::Connecting, None);
        Self {
            stats: RailStats {
                local,
                peer,
                is_routed: is_guess,
                state,
                bytes_received: 0,
                bytes_sent: 0,
                failures: 0,
                last_error,
            },
            link: None,
            setback: None,
            is_wanted: true,
            is_guess,
            attempt: 0,
            dial_at: Some(now),
            dialled_at: now,
            pause: REDIAL,
        }
    }

    pub fn pair(&self) -> Pair {
        Pair { local: self.stats.local, peer: self.stats.peer }
    }

    /// Tells whether a dial is due, and counts it as begun.
    pub fn begin_dial(&mut self, now: Instant) -> bool {
        let is_due = self.is_wanted && self.link.is_none() && self.dial_at.is_some_and(|at| at <= now);
        if is_due {
            (self.dial_at, self.dialled_at) = (None, now);
        }
        is_due
    }

    /// Whether nothing speaks against its next dial.
    pub fn is_promising(&self) -> bool {
        !self.is_guess && self.setback.is_none_or(|setback| setback == Setback::Link)
    }

    pub fn fail(&mut self, cause: Error, setback: Setback) {
        self.setback = Some(setback);
        // Why it went down says more than why it has not come back.
        if self.stats.state == RailState::Up || self.stats.failures == 0 {
            self.stats.last_error = Some(cause);
        }
        self.stats.failures += u64::from(self.stats.state == RailState::Up);
        self.stats.state = RailState::Down;
        self.pause = if self.is_guess { SLOWEST_REDIAL.min(self.pause * 2) } else { REDIAL };
        self.dial_at = Some(self.dialled_at + self.pause);
    }
}
