//! One end's credits, and its place in the messages that it sends and receives.

use std::ops::Range;

use super::frame::{Frame, LONGEST_TRAILER, TRAILER, Trailer, violation};
use super::offer::Terms;
use crate::Result;

/// Receives for the frames that need no credit. One is the close. The other is a grant: each has more than half
/// of the window, so the peer must have taken one before another can be due.
pub const UNCREDITED: u32 = 2;

/// With a smaller window, a sender that needs two credits could wait for a grant that is not due.
const SMALLEST_WINDOW: u16 = 3;
pub const FEWEST_RECEIVES: u32 = SMALLEST_WINDOW as u32 + UNCREDITED;

pub const SMALLEST_BUFFER: usize = 64;

/// The size of the buffers that a receiver posts while a long message is arriving.
pub const WIDE: usize = 64 << 10;

/// What a receive has brought. Lengths count the bytes at the start of its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Message {
        len: usize,
    },
    /// Part of a message, with `remaining` bytes to come.
    Part {
        len: usize,
        is_first: bool,
        remaining: usize,
    },
    /// Nothing for the reader. If it took no credit, its receive must be replaced before anything is sent.
    Control {
        took_credit: bool,
    },
}

/// How much the peer has given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerEnd {
    Nothing,
    Sending,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Expect {
    Frame,
    Raw {
        len: usize,
    },
    /// The rest of a message, unless its sender gives it up by starting something else.
    More {
        received: usize,
        remaining: usize,
    },
}

/// A frame that this end owes, or has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Nothing,
    ShutdownDue,
    ShutdownSent,
    CloseDue,
    CloseSent,
}

#[derive(Debug)]
pub struct Machine {
    ours: Terms,
    theirs: Terms,

    credits: u16,
    /// How many of the peer's receives we have used, wrapping. It is the number of the next.
    sends: u32,
    /// The numbers of the peer's wide receives.
    their_wide: Range<u32>,
    /// How many of those sends the peer had when it closed.
    delivered: u32,
    ending: Ending,

    /// The credits that the peer holds, or has spent on sends that are on their way.
    granted: u16,
    /// Credits that it has yet to be told of.
    freed: u16,
    /// How many receives we have posted, and how many have completed, wrapping.
    receives: u32,
    received: u32,
    our_wide: Range<u32>,
    is_wide_untold: bool,
    expect: Expect,
    peer_end: PeerEnd,
}

impl Machine {
    /// `posted` receives are waiting: at least our window and [`UNCREDITED`].
    pub fn new(ours: Terms, theirs: Terms, posted: u32) -> Result<Self> {
        let Terms { window, buffer_size, .. } = theirs;
        if window < SMALLEST_WINDOW || (buffer_size as usize) < SMALLEST_BUFFER {
            return Err(violation(format_args!("offers only {window} buffers of {buffer_size} bytes")));
        }
        Ok(Self {
            ours,
            theirs,
            credits: window,
            sends: 0,
            their_wide: 0..0,
            delivered: 0,
            ending: Ending::Nothing,
            granted: ours.window,
            freed: 0,
            receives: posted,
            received: 0,
            our_wide: 0..0,
            is_wide_untold: false,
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
}

/// Sending.
impl Machine {
    #[inline]
    pub fn credits(&self) -> u16 {
        self.credits
    }

    /// The most bytes that the next send may have, with its trailer.
    #[inline]
    pub fn next_buffer_size(&self) -> usize {
        let Range { start, end } = self.their_wide;
        let is_wide = self.sends.wrapping_sub(start) < end.wrapping_sub(start);
        (self.theirs.buffer_size as usize).max(if is_wide { WIDE } else { 0 })
    }

    /// How many bytes from `offset` on, of a message of `total`, fit a send of `size` bytes.
    #[inline]
    pub fn part_len(total: usize, offset: usize, size: usize) -> usize {
        match total - offset {
            rest if rest <= size - TRAILER => rest,
            _ if offset == 0 => size - TRAILER - size_of::<u32>(),
            _ => size - TRAILER,
        }
    }

    /// Spends a credit on a message that fits one of the peer's usual buffers, if it does and may go now.
    #[inline(always)]
    pub fn send_whole(&mut self, len: usize) -> Option<Trailer> {
        let fits =
            len + TRAILER <= self.theirs.buffer_size as usize && len <= self.theirs.max_message as usize;
        let may_go = self.credits > 0 && !self.is_shut_down() && self.peer_end != PeerEnd::Everything;
        (fits && may_go).then(|| self.send_part(len, 0, len))
    }

    /// Spends a credit on that part.
    #[inline(always)]
    pub fn send_part(&mut self, total: usize, offset: usize, len: usize) -> Trailer {
        self.credits -= 1;
        self.seal(match offset {
            0 if len == total => Frame::Whole,
            0 => Frame::First { total: total as u32 },
            _ => Frame::More,
        })
    }

    /// Spends a credit on announcing a send with no trailer, which must come next.
    pub fn announce_raw(&mut self, len: usize) -> Trailer {
        self.credits -= 1;
        self.seal(Frame::RawFollows { len: len as u32 })
    }

    /// Spends a credit on such a send, or on a write with immediate data.
    pub fn send_raw(&mut self) {
        self.credits -= 1;
        self.count_send();
    }

    /// The number of the next send.
    pub fn next_send(&self) -> u32 {
        self.sends
    }

    /// Whether the peer's close has shown that it got the send with this number, and so all work before that.
    pub fn is_delivered(&self, send: u32) -> bool {
        self.peer_end == PeerEnd::Everything
            && self.sends.wrapping_sub(self.delivered) < self.sends.wrapping_sub(send)
    }

    pub fn shut_down(&mut self) {
        if self.ending == Ending::Nothing {
            self.ending = Ending::ShutdownDue;
        }
    }

    /// A peer that has closed needs no goodbye.
    pub fn close(&mut self) {
        if self.ending != Ending::CloseSent && self.peer_end != PeerEnd::Everything {
            self.ending = Ending::CloseDue;
        }
    }

    #[inline]
    pub fn is_shut_down(&self) -> bool {
        self.ending != Ending::Nothing
    }

    pub fn has_sent_close(&self) -> bool {
        self.ending == Ending::CloseSent
    }

    /// Whether a shutdown or a close has yet to be posted.
    #[inline]
    pub fn owes_end(&self) -> bool {
        matches!(self.ending, Ending::ShutdownDue | Ending::CloseDue) && self.peer_end != PeerEnd::Everything
    }

    /// The shutdown or the close, if it can go now.
    pub fn next_end(&mut self) -> Option<Trailer> {
        let frame;
        (frame, self.ending) = match self.ending {
            _ if !self.owes_end() => return None,
            Ending::CloseDue => (Frame::Close { received: self.received }, Ending::CloseSent),
            _ => {
                self.credits = self.credits.checked_sub(1)?;
                (Frame::Shutdown, Ending::ShutdownSent)
            }
        };
        Some(self.seal(frame))
    }

    #[inline]
    pub fn owes_grant(&self) -> bool {
        self.is_worth_a_grant(0) && self.peer_end == PeerEnd::Nothing && self.ending != Ending::CloseSent
    }

    /// Whether a grant is due once `more` credits are freed.
    #[inline]
    pub fn is_worth_a_grant(&self, more: u32) -> bool {
        u32::from(self.freed) + more > u32::from(self.ours.window / 2)
    }

    /// The grant that is [owed](Self::owes_grant).
    pub fn grant(&mut self) -> Trailer {
        self.is_wide_untold = false;
        self.seal(Frame::Credit { wide_start: self.our_wide.start, wide_end: self.our_wide.end })
    }

    /// Any frame carries the freed credits, unless they are of wide receives, which only a grant can describe.
    #[inline(always)]
    fn seal(&mut self, frame: Frame) -> Trailer {
        let credits = if self.is_wide_untold { 0 } else { std::mem::take(&mut self.freed) };
        self.granted += credits;
        self.count_send();
        frame.encode(credits)
    }

    #[inline]
    fn count_send(&mut self) {
        self.sends = self.sends.wrapping_add(1);
        // Else the range would match again after the numbers have wrapped.
        if self.sends == self.their_wide.end {
            self.their_wide = 0..0;
        }
    }
}

/// Receiving.
impl Machine {
    /// Takes the bytes of a receive, or `None` for a write with immediate data. An error ends the connection.
    #[inline(always)]
    pub fn receive(&mut self, bytes: Option<&[u8]>) -> Result<Arrival> {
        if self.peer_end == PeerEnd::Everything {
            return Err(violation(format_args!("went on after its close")));
        }
        self.received = self.received.wrapping_add(1);
        let bytes = match (bytes, self.expect) {
            (None, _) => return self.message(0),
            (Some(bytes), Expect::Raw { len }) if bytes.len() == len => return self.message(len),
            (Some(_), Expect::Raw { .. }) => return self.control(Expect::Frame),
            (Some(bytes), _) => bytes,
        };
        let (frame, credits, len) = Frame::decode(bytes)?;
        let total = self.credits.checked_add(credits).filter(|&total| total <= self.theirs.window);
        self.credits =
            total.ok_or_else(|| violation(format_args!("granted more credits than its window")))?;
        match frame {
            Frame::Whole => self.message(len),
            Frame::First { total } => {
                self.check_size(total as usize)?;
                self.part(len, 0, total as usize)
            }
            Frame::More => match self.expect {
                Expect::More { received, remaining } => self.part(len, received, remaining),
                _ => Err(violation(format_args!("continued a message that it had not begun"))),
            },
            Frame::RawFollows { len } => self.control(Expect::Raw { len: len as usize }),
            Frame::Shutdown => self.control(Expect::Frame).inspect(|_| self.peer_end = PeerEnd::Sending),
            Frame::Credit { wide_start, wide_end } => {
                let is_ahead = wide_end.wrapping_sub(self.sends).cast_signed() > 0;
                self.their_wide = if is_ahead { wide_start..wide_end } else { 0..0 };
                Ok(Arrival::Control { took_credit: false })
            }
            Frame::Close { received } => {
                self.delivered = received;
                (self.peer_end, self.expect) = (PeerEnd::Everything, Expect::Frame);
                Ok(Arrival::Control { took_credit: false })
            }
        }
    }

    #[inline]
    fn message(&mut self, len: usize) -> Result<Arrival> {
        self.check_size(len)?;
        self.take_credit(Expect::Frame)?;
        Ok(Arrival::Message { len })
    }

    fn control(&mut self, next: Expect) -> Result<Arrival> {
        self.take_credit(next)?;
        Ok(Arrival::Control { took_credit: true })
    }

    fn part(&mut self, len: usize, received: usize, wanted: usize) -> Result<Arrival> {
        if !(1..=wanted).contains(&len) {
            return Err(violation(format_args!("sent {len} bytes of a message that lacks {wanted}")));
        }
        let remaining = wanted - len;
        self.take_credit(if remaining > 0 {
            Expect::More { received: received + len, remaining }
        } else {
            Expect::Frame
        })?;
        Ok(Arrival::Part { len, is_first: received == 0, remaining })
    }

    #[inline]
    fn check_size(&self, len: usize) -> Result<()> {
        let most = self.ours.max_message;
        if len > most as usize {
            return Err(violation(format_args!("began a message of {len} bytes, above the limit of {most}")));
        }
        Ok(())
    }

    #[inline]
    fn take_credit(&mut self, next: Expect) -> Result<()> {
        if self.peer_end != PeerEnd::Nothing {
            return Err(violation(format_args!("sent a message after its shutdown")));
        }
        self.granted =
            self.granted.checked_sub(1).ok_or_else(|| violation(format_args!("sent without a credit")))?;
        self.expect = next;
        Ok(())
    }

    /// Whether a message has begun and not ended.
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        matches!(self.expect, Expect::More { .. })
    }

    /// Whether the next receive should be wide, given the bytes that the posted ones have room for.
    ///
    /// It takes bytes that have really come, so an announcement costs nothing. And no more are posted than the
    /// message will fill, so none stays behind.
    #[inline]
    pub fn wants_wide(&self, room: usize) -> bool {
        let Expect::More { received, remaining } = self.expect else { return false };
        let size = self.ours.buffer_size as usize;
        let worthwhile = (8 * size).min(WIDE / 2);
        size < WIDE && received >= worthwhile && remaining >= room + worthwhile
    }

    /// A receive was posted, in place of one that took a credit or of one that did not.
    #[inline]
    pub fn posted(&mut self, frees_credit: bool, is_wide: bool) {
        let number = self.receives;
        self.receives = number.wrapping_add(1);
        self.freed += u16::from(frees_credit);
        if is_wide {
            let start = if self.our_wide.end == number { self.our_wide.start } else { number };
            self.our_wide = start..self.receives;
            self.is_wide_untold = true;
        } else if number.wrapping_sub(self.our_wide.end) > u32::from(u16::MAX) + UNCREDITED {
            // Forgotten long before the numbers wrap.
            self.our_wide = number..number;
        }
    }
}

const _: () = assert!(SMALLEST_BUFFER > LONGEST_TRAILER);
