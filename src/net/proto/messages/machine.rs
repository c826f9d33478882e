//! One end's credits, and its place in the messages that it sends and receives.

use std::collections::VecDeque;
use std::ops::Range;

use super::frame::{LONGEST_TRAILER, TRAILER, violation};
use super::line::{Line, Ticket};
use super::offer::Terms;
use super::records::{LONGEST_RECORD, Records};
use crate::Result;

/// Receives for the frames that need no credit. One is the close. The other is a grant: each has more than half
/// of the window, so the peer must have taken one before another can be due.
pub const UNCREDITED: u32 = 2;
/// With a smaller window, a sender that needs two credits could wait for a grant that is not due.
const SMALLEST_WINDOW: u16 = 3;
pub const FEWEST_RECEIVES: u32 = SMALLEST_WINDOW as u32 + UNCREDITED;
pub const SMALLEST_BUFFER: usize = 64;
const _: () = assert!(SMALLEST_BUFFER > LONGEST_TRAILER);
/// The size of the buffers that a receiver posts while a long message or a flood is arriving. No frame is longer.
pub const LARGE_BUFFER: usize = 64 << 10;

/// How much the peer has given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerEnd {
    Nothing,
    Sending,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expect {
    Frame,
    Raw {
        len: usize,
    },
    /// The rest of a message, unless its sender gives it up by starting something else.
    More {
        received: usize,
        remaining: usize,
    },
    /// The rest of the peer's queue.
    Packed,
}

/// A frame that this end owes, or has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Nothing,
    ShutdownDue,
    ShutdownSent,
    CloseDue,
    CloseSent,
}

/// The last `bytes` of a message whose caller could not wait, with its place at the head of the line.
#[derive(Debug)]
pub(super) struct Remainder {
    pub bytes: Vec<u8>,
    pub sent: usize,
    pub ticket: Ticket,
}

#[derive(Debug)]
pub struct Machine {
    pub(super) ours: Terms,
    pub(super) theirs: Terms,
    /// The longest message that fits one of the peer's usual buffers, and the longest that may be queued.
    pub(super) longest_whole: usize,
    pub(super) longest_queued: usize,
    pub(super) can_pack: bool,

    pub(super) credits: u16,
    /// How many of the peer's receives we have used, wrapping. It is the number of the next.
    pub(super) sends: u32,
    /// The number of each send whose credit has yet to come back, and the link's position after it.
    pub(super) unacknowledged: VecDeque<(u32, u64)>,
    /// The position up to which the peer has said that it has everything.
    pub(super) delivered: u64,
    /// The numbers of the peer's large receives.
    pub(super) their_large: Range<u32>,
    /// Whether empty frames are to use those up, since no message has come for them.
    pub(super) frees_large: bool,
    pub(super) queue: Records,
    pub(super) may_queue: bool,
    pub(super) line: Line,
    pub(super) remainder: Option<Remainder>,
    /// Whether the peer has the start of a message, and expects more.
    pub(super) is_mid_send: bool,
    pub(super) ending: Ending,

    /// The credits that the peer holds, or has spent on sends that are on their way.
    pub(super) granted: u16,
    /// Credits that it has yet to be told of.
    pub(super) freed: u16,
    /// Whether the driver is sure to take [`MOST_QUEUED`](super::MOST_QUEUED) bytes beyond what is posted. Each frame tells the peer.
    pub has_spare_room: bool,
    /// How many receives we have posted, and how many have completed, wrapping.
    pub(super) receives: u32,
    pub(super) received: u32,
    /// The receives of frames that took no credit, until they are replaced.
    pub(super) uncredited: u32,
    pub(super) our_large: Range<u32>,
    pub(super) is_large_untold: bool,
    /// Whether the peer's queue has been long since the last grant, and so is likely to be again.
    pub(super) is_flooded: bool,
    pub(super) expect: Expect,
    pub(super) peer_end: PeerEnd,
}

impl Machine {
    /// Our window and [`UNCREDITED`] receives are posted.
    pub fn new(ours: Terms, theirs: Terms) -> Result<Self> {
        let Terms { window, buffer_size, max_message, .. } = theirs;
        if window < SMALLEST_WINDOW || (buffer_size as usize) < SMALLEST_BUFFER {
            return Err(violation(format_args!("offers only {window} buffers of {buffer_size} bytes")));
        }
        Ok(Self {
            ours,
            theirs,
            longest_whole: (LARGE_BUFFER.min(buffer_size as usize) - TRAILER).min(max_message as usize),
            longest_queued: LONGEST_RECORD.min(max_message as usize),
            can_pack: ours.version.min(theirs.version) >= 2,
            credits: window,
            sends: 0,
            unacknowledged: VecDeque::new(),
            delivered: 0,
            their_large: 0..0,
            frees_large: false,
            queue: Records::default(),
            may_queue: false,
            line: Line::default(),
            remainder: None,
            is_mid_send: false,
            ending: Ending::Nothing,
            granted: ours.window,
            freed: 0,
            has_spare_room: false,
            receives: u32::from(ours.window) + UNCREDITED,
            received: 0,
            uncredited: 0,
            our_large: 0..0,
            is_large_untold: false,
            is_flooded: false,
            expect: Expect::Frame,
            peer_end: PeerEnd::Nothing,
        })
    }

    pub fn theirs(&self) -> &Terms {
        &self.theirs
    }

    #[inline]
    pub fn peer_end(&self) -> PeerEnd {
        self.peer_end
    }

    #[inline]
    pub fn credits(&self) -> u16 {
        self.credits
    }

    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// How many sends after `position` the peer has not acknowledged.
    pub fn sends_after(&self, position: u64) -> usize {
        self.unacknowledged.iter().filter(|&&(_, end)| end > position).count()
    }

    /// Whether either end holds memory that only a burst has needed, and [`Self::trim`] would free.
    pub fn has_surplus(&self) -> bool {
        self.queue.has_surplus() || (self.their_large != (0..0) && !self.frees_large)
    }

    pub fn trim(&mut self) {
        self.frees_large = self.their_large != (0..0);
        self.queue.trim();
    }
}
