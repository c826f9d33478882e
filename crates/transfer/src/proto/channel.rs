//! One ordered stream of message bodies over all links, which loses nothing when a link does.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::wire::Violation;

/// The most bodies that may be unacknowledged, and so the most that wait for an earlier one.
const WINDOW: usize = 32;

/// A link is only given up after a long silence. Until then, what it has not delivered also takes another.
const RESEND_AFTER: Duration = Duration::from_millis(150);

#[derive(Debug)]
pub struct Unacked {
    pub number: u64,
    pub body: Vec<u8>,
    /// A bit for each rail whose present link has carried it.
    rails: u64,
    sent_at: Instant,
}

impl Unacked {
    pub fn has_taken(&self, rail: usize) -> bool {
        self.rails & 1 << rail != 0
    }

    pub fn note_sent(&mut self, rail: usize, now: Instant) {
        (self.rails, self.sent_at) = (self.rails | 1 << rail, now);
    }
}

#[derive(Debug, Default)]
pub struct Channel {
    unacked: VecDeque<Unacked>,
    sent: u64,
    received: u64,
    /// The last acknowledgement that was sent.
    acknowledged: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

impl Channel {
    pub fn has_room(&self) -> bool {
        self.unacked.len() < WINDOW
    }

    pub fn push(&mut self, body: Vec<u8>, now: Instant) -> &mut Unacked {
        let index = self.unacked.len();
        self.unacked.push_back(Unacked { number: self.sent, body, rails: 0, sent_at: now });
        self.sent += 1;
        &mut self.unacked[index]
    }

    /// The bodies that should be sent again, on a link that they have not taken.
    pub fn overdue(&mut self, now: Instant) -> impl Iterator<Item = &mut Unacked> {
        self.unacked.iter_mut().filter(move |it| it.rails == 0 || now - it.sent_at >= RESEND_AFTER)
    }

    pub fn link_lost(&mut self, rail: usize) {
        self.unacked.iter_mut().for_each(|it| it.rails &= !(1 << rail));
    }

    pub fn take_ack(&mut self, ack: u64) -> Result<(), Violation> {
        if ack > self.sent {
            return Err("acknowledged what was never sent");
        }
        while self.unacked.front().is_some_and(|it| it.number < ack) {
            self.unacked.pop_front();
        }
        Ok(())
    }

    /// Keeps `body` for [`next_body`](Self::next_body), and tells whether it is new.
    pub fn take_body(&mut self, number: u64, body: &[u8]) -> Result<bool, Violation> {
        match number.checked_sub(self.received) {
            Some(ahead) if ahead >= WINDOW as u64 => Err("sent beyond its window"),
            Some(_) => Ok(self.early.insert(number, body.to_vec()).is_none()),
            None => Ok(false),
        }
    }

    pub fn next_body(&mut self) -> Option<Vec<u8>> {
        self.early.remove(&self.received).inspect(|_| self.received += 1)
    }

    /// The acknowledgement for a frame that is about to leave.
    pub fn give_ack(&mut self) -> u64 {
        self.acknowledged = self.received;
        self.received
    }

    pub fn owes_ack(&self) -> bool {
        self.received > self.acknowledged
    }

    /// Whether the peer would soon have to wait for it.
    pub fn owes_ack_urgently(&self) -> bool {
        self.received - self.acknowledged >= WINDOW as u64 / 2
    }
}
