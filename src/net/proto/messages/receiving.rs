//! What the peer's frames mean, and the receives that are posted for them.

use super::frame::{Frame, Grant, TRAILER, violation};
use super::machine::{Expect, LARGE_BUFFER, Machine, PeerEnd, UNCREDITED};
use super::records::{LONGEST_RECORD, MOST_QUEUED, Packed};
use crate::Result;

/// What a receive has brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival<'a> {
    Message(&'a [u8]),
    Packed(Packed<'a>),
    /// Part of a message, with `remaining` bytes to come.
    Part {
        bytes: &'a [u8],
        is_first: bool,
        remaining: usize,
    },
    Nothing,
}

impl Machine {
    /// The usual case of [`Self::receive`]: a whole message that grants no credits and breaks no rule.
    #[inline]
    pub fn receive_whole<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (message, trailer) = bytes.split_last_chunk::<TRAILER>()?;
        let is_usual = trailer[..] == *Frame::Whole.encode(Grant { credits: 0, may_queue: self.may_queue })
            && matches!((self.expect, self.peer_end), (Expect::Frame, PeerEnd::Nothing))
            && message.len() <= self.ours.max_message as usize;
        self.granted = self.granted.checked_sub(1).filter(|_| is_usual)?;
        self.received = self.received.wrapping_add(1);
        Some(message)
    }

    /// Takes the bytes of a receive, or `None` for a write with immediate data. An error ends the connection.
    pub fn receive<'a>(&mut self, bytes: Option<&'a [u8]>) -> Result<Arrival<'a>> {
        if self.peer_end == PeerEnd::Everything {
            return Err(violation(format_args!("went on after its close")));
        }
        self.received = self.received.wrapping_add(1);
        let bytes = match (bytes, self.expect) {
            (None, _) => return self.message(&[]),
            (Some(bytes), Expect::Raw { len }) if bytes.len() == len => return self.message(bytes),
            (Some(_), Expect::Raw { .. }) => return self.take_credit(Expect::Frame, Arrival::Nothing),
            (Some(bytes), _) => bytes,
        };
        let (frame, grant, len) = Frame::decode(bytes)?;
        let payload = &bytes[..len];
        self.may_queue = grant.may_queue && self.can_pack;
        if grant.credits > 0 {
            self.regain(grant.credits)?;
        }
        match frame {
            Frame::Whole => self.message(payload),
            Frame::Packed { queued } => self.packed(payload, queued as usize),
            Frame::First { total } => {
                self.check_size(total as usize)?;
                self.part(payload, 0, total as usize)
            }
            Frame::More => match self.expect {
                Expect::More { received, remaining } => self.part(payload, received, remaining),
                _ => Err(violation(format_args!("continued a message that it had not begun"))),
            },
            Frame::RawFollows { len } => {
                self.take_credit(Expect::Raw { len: len as usize }, Arrival::Nothing)
            }
            Frame::Shutdown => self
                .take_credit(Expect::Frame, Arrival::Nothing)
                .inspect(|_| self.peer_end = PeerEnd::Sending),
            Frame::Credit { large_start, large_end } => {
                let is_ahead = large_end.wrapping_sub(self.sends).cast_signed() > 0;
                self.their_large = if is_ahead { large_start..large_end } else { 0..0 };
                self.frees_large &= is_ahead;
                self.uncredited += 1;
                Ok(Arrival::Nothing)
            }
            Frame::Close { received } => {
                self.check_queue_has_ended()?;
                let has_arrived =
                    |&&(number, _): &&(u32, u64)| received.wrapping_sub(number).cast_signed() > 0;
                self.acknowledge(self.unacknowledged.iter().take_while(has_arrived).count());
                (self.peer_end, self.expect) = (PeerEnd::Everything, Expect::Frame);
                Ok(Arrival::Nothing)
            }
        }
    }

    /// A credit comes back only after the send that took it has arrived.
    fn regain(&mut self, credits: u16) -> Result<()> {
        let total = self.credits.checked_add(credits).filter(|&total| total <= self.theirs.window);
        self.credits =
            total.ok_or_else(|| violation(format_args!("granted more credits than its window")))?;
        self.acknowledge(credits.into());
        Ok(())
    }

    fn acknowledge(&mut self, sends: usize) {
        let last = self.unacknowledged.drain(..sends.min(self.unacknowledged.len())).next_back();
        self.delivered = last.map_or(self.delivered, |(_, position)| position);
    }

    #[inline]
    fn message<'a>(&mut self, bytes: &'a [u8]) -> Result<Arrival<'a>> {
        self.check_size(bytes.len())?;
        self.take_credit(Expect::Frame, Arrival::Message(bytes))
    }

    fn packed<'a>(&mut self, bytes: &'a [u8], queued: usize) -> Result<Arrival<'a>> {
        if !self.can_pack {
            return Err(violation(format_args!("packed messages, which its version does not have")));
        } else if queued > MOST_QUEUED {
            return Err(violation(format_args!(
                "has queued {queued} bytes, above the limit of {MOST_QUEUED}"
            )));
        }
        let (is_last, longest) = (queued == 0, LONGEST_RECORD.min(self.ours.max_message as usize));
        let next = if is_last { Expect::Frame } else { Expect::Packed };
        self.is_flooded |= bytes.len() + queued >= LARGE_BUFFER / 2;
        self.charge_credit(next).map(|()| Arrival::Packed(Packed { bytes, is_last, longest }))
    }

    fn check_queue_has_ended(&self) -> Result<()> {
        match self.expect {
            Expect::Packed => Err(violation(format_args!("broke off in the middle of its queue"))),
            _ => Ok(()),
        }
    }

    fn part<'a>(&mut self, bytes: &'a [u8], received: usize, wanted: usize) -> Result<Arrival<'a>> {
        let len = bytes.len();
        if !(1..=wanted).contains(&len) {
            return Err(violation(format_args!("sent {len} bytes of a message that lacks {wanted}")));
        }
        let remaining = wanted - len;
        let next =
            if remaining > 0 { Expect::More { received: received + len, remaining } } else { Expect::Frame };
        self.take_credit(next, Arrival::Part { bytes, is_first: received == 0, remaining })
    }

    #[inline]
    fn check_size(&self, len: usize) -> Result<()> {
        let most = self.ours.max_message;
        if len > most as usize {
            return Err(violation(format_args!("began a message of {len} bytes, above the limit of {most}")));
        }
        Ok(())
    }

    /// For any frame that takes a credit and is not packed.
    fn take_credit<'a>(&mut self, next: Expect, arrival: Arrival<'a>) -> Result<Arrival<'a>> {
        self.check_queue_has_ended()?;
        self.charge_credit(next).map(|()| arrival)
    }

    fn charge_credit(&mut self, next: Expect) -> Result<()> {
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

    /// How many receives must be posted before anything is sent, even if all others are withheld.
    #[inline]
    pub fn owed_receives(&self) -> u32 {
        self.uncredited
    }

    /// How many of the next `count` receives should be large, given the bytes that the posted ones have room for.
    ///
    /// A message must have brought some of its bytes, so an announcement costs little, and gets no more than it will
    /// fill. A flood gets one at a time, as a guess. That goes with a grant, so that the peer knows to use it up.
    #[inline]
    pub fn large_wanted(&self, count: u32, room: usize) -> u32 {
        let size = self.ours.buffer_size as usize;
        let several_buffers = (8 * size).min(LARGE_BUFFER / 2);
        let wanted = match self.expect {
            Expect::More { received, remaining } if received >= several_buffers => remaining
                .checked_sub(room + several_buffers)
                .map_or(0, |rest| (rest / LARGE_BUFFER) as u32 + 1),
            _ if self.is_flooded && self.peer_end == PeerEnd::Nothing => {
                let has_one = self.our_large.end.wrapping_sub(self.received).cast_signed() > 0;
                let is_granted = self.is_worth_a_grant(self.freed + (count - self.uncredited) as u16);
                (is_granted && !has_one && size * usize::from(self.ours.window) < 4 * LARGE_BUFFER).into()
            }
            _ => return 0,
        };
        if size < LARGE_BUFFER { wanted.min(count) } else { 0 }
    }

    /// So many receives were posted, [those owed](Self::owed_receives) among them. The first `large` were.
    #[inline]
    pub fn posted(&mut self, count: u32, large: u32) {
        let number = self.receives;
        self.receives = number.wrapping_add(count);
        self.freed += (count - std::mem::take(&mut self.uncredited)) as u16;
        self.is_flooded &= !self.is_worth_a_grant(self.freed);
        if large > 0 {
            let start = if self.our_large.end == number { self.our_large.start } else { number };
            self.our_large = start..number.wrapping_add(large);
            self.is_large_untold = true;
        } else if number.wrapping_sub(self.our_large.end) > u32::from(u16::MAX) + UNCREDITED {
            // Forgotten long before the numbers wrap.
            self.our_large = number..number;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Records, Terms};
    use super::*;
    use crate::ErrorKind;

    /// Why the last of these frames is refused.
    fn refusal(frames: &[(&[u8], Frame)]) -> String {
        let terms = Terms { max_message: 100, buffer_size: 4096, window: 8, version: 2, probe_target: None };
        let (mut machine, mut records) = (Machine::new(terms, terms).unwrap(), Records::default());
        let mut receive = |&(payload, frame): &(&[u8], Frame)| {
            let bytes = [payload, &frame.encode(Grant { credits: 0, may_queue: false })].concat();
            match machine
                .receive_whole(&bytes)
                .map_or_else(|| machine.receive(Some(&bytes)), |_| Ok(Arrival::Nothing))?
            {
                Arrival::Packed(packed) => records.extend(packed).map(drop),
                _ => Ok(()),
            }
        };
        let (last, earlier) = frames.split_last().unwrap();
        earlier.iter().try_for_each(&mut receive).unwrap();
        let error = receive(last).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
        error.cause()
    }

    #[test]
    fn a_queue_keeps_to_its_rules() {
        let packed = |queued| Frame::Packed { queued };
        let (begun, credit) =
            ((&b"\0\x03a"[..], packed(2)), (&b""[..], Frame::Credit { large_start: 0, large_end: 0 }));
        for frame in [
            Frame::Whole,
            Frame::First { total: 9 },
            Frame::RawFollows { len: 1 },
            Frame::Shutdown,
            Frame::Close { received: 0 },
        ] {
            assert!(refusal(&[begun, credit, (b"x", frame)]).contains("broke off"), "{frame:?}");
        }
        assert!(refusal(&[begun, (b"b", packed(0))]).contains("cut off"));
        assert!(refusal(&[begun, (b"bc\0\x65", packed(101))]).contains("too long"));
        assert!(refusal(&[(b"", packed(1 << 16)), (b"", packed((1 << 16) + 1))]).contains("above the limit"));
    }
}
