//! Two machines on a wire in memory, steered by arbitrary bytes.

use std::collections::VecDeque;

use super::machine::{Arrival, FEWEST_RECEIVES, Machine, PeerEnd, SMALLEST_BUFFER, UNCREDITED, WIDE};
use super::offer::{Padding, Role, Terms};
use crate::Result;

const MAX_MESSAGE: u32 = 1 << 20;

/// Runs what `input` describes. Its first byte chooses between two honest ends, and one that hears garbage.
///
/// It panics if an honest end overruns its peer, loses or changes a message, or stalls.
pub fn fuzz(input: &[u8]) {
    let mut input = Input(input);
    if input.byte().is_multiple_of(2) { honest(&mut input) } else { hostile(&mut input) }
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn terms(&mut self) -> Terms {
        let buffer_size = [SMALLEST_BUFFER, 1000, 4100, WIDE + 4][usize::from(self.byte() % 4)] as u32;
        let window = (FEWEST_RECEIVES - UNCREDITED) as u16 + u16::from(self.byte() % 16);
        Terms { max_message: MAX_MESSAGE, buffer_size, window, probe_target: None }
    }

    fn size(&mut self) -> usize {
        usize::from(self.byte()) << (self.byte() % 12)
    }
}

/// An end, with a driver that keeps the machine's rules.
struct Host {
    machine: Machine,
    buffer_size: usize,
    /// The sizes of its posted receives.
    receives: VecDeque<usize>,
    /// Receives whose credit it holds back, as a slow reader does.
    withheld: u32,
    /// Its sends that have yet to be processed. `None` is a write with immediate data.
    wire: VecDeque<Option<Vec<u8>>>,
    /// The message that it is sending, and how much of that has gone.
    outgoing: Option<(Vec<u8>, usize)>,
    /// The messages that it has finished sending, and the peer has yet to get.
    sent: VecDeque<Vec<u8>>,
    partial: Vec<u8>,
}

impl Host {
    fn new(ours: Terms, theirs: Terms) -> Result<Self> {
        let (buffer_size, depth) = (ours.buffer_size as usize, u32::from(ours.window) + UNCREDITED);
        Ok(Self {
            machine: Machine::new(ours, theirs, depth)?,
            buffer_size,
            receives: std::iter::repeat_n(buffer_size, depth as usize).collect(),
            withheld: 0,
            wire: VecDeque::new(),
            outgoing: None,
            sent: VecDeque::new(),
            partial: Vec::new(),
        })
    }

    fn post(&mut self, frees_credit: bool) {
        let is_wide = self.machine.wants_wide(self.receives.iter().sum());
        self.receives.push_back(if is_wide { WIDE } else { self.buffer_size });
        self.machine.posted(frees_credit, is_wide);
    }

    fn free(&mut self, most: u32) {
        for _ in 0..most.min(self.withheld) {
            self.withheld -= 1;
            self.post(true);
        }
    }

    fn send_control(&mut self) {
        if self.machine.owes_grant() {
            self.wire.push_back(Some(self.machine.grant().to_vec()));
        }
        if self.outgoing.is_none() {
            self.wire.extend(self.machine.next_end().map(|trailer| Some(trailer.to_vec())));
        }
    }

    fn send_part(&mut self) {
        let Some((message, offset)) = self.outgoing.take_if(|_| self.machine.credits() > 0) else { return };
        let len = Machine::part_len(message.len(), offset, self.machine.next_buffer_size());
        let trailer = self.machine.send_part(message.len(), offset, len);
        self.wire.push_back(Some([&message[offset..offset + len], &trailer].concat()));
        if offset + len == message.len() {
            self.sent.push_back(message);
        } else {
            self.outgoing = Some((message, offset + len));
        }
    }

    fn send_raw(&mut self, message: Option<Vec<u8>>, is_void: bool) {
        if self.outgoing.is_some() || self.machine.is_shut_down() || self.machine.credits() < 2 {
            return;
        }
        if let Some(message) = &message {
            self.wire
                .push_back(Some(self.machine.announce_raw(message.len() + usize::from(is_void)).to_vec()));
        }
        self.machine.send_raw();
        self.sent.extend((!is_void).then(|| message.clone().unwrap_or_default()));
        self.wire.push_back(message);
    }

    /// Gives the message that this completes.
    fn receive(&mut self, send: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        self.receives.pop_front();
        let (arrival, bytes) = (self.machine.receive(send)?, send.unwrap_or_default());
        if arrival == (Arrival::Control { took_credit: false }) {
            self.post(false);
        } else {
            self.withheld += 1;
        }
        Ok(match arrival {
            Arrival::Message { len } => Some(bytes[..len].to_vec()),
            Arrival::Part { len, is_first, remaining } => {
                if is_first {
                    self.partial.clear();
                }
                self.partial.extend_from_slice(&bytes[..len]);
                assert!(self.partial.len() + remaining <= MAX_MESSAGE as usize);
                (remaining == 0).then(|| std::mem::take(&mut self.partial))
            }
            Arrival::Control { .. } => None,
        })
    }

    /// Every send must find a receive that it fits, from the moment that it is made.
    fn check_wire(&self, peer: &Self) {
        assert!(self.wire.len() <= peer.receives.len(), "a send found no receive");
        for (send, &size) in self.wire.iter().zip(&peer.receives) {
            assert!(send.as_ref().is_none_or(|bytes| bytes.len() <= size), "a send overran its receive");
        }
    }

    fn deliver(&mut self, peer: &mut Self) -> bool {
        self.check_wire(peer);
        let Some(send) = self.wire.pop_front() else { return false };
        if let Some(message) = peer.receive(send.as_deref()).expect("an honest peer broke a rule") {
            assert!(self.sent.pop_front() == Some(message), "a message was lost or changed");
        }
        assert!(
            peer.machine.peer_end() == PeerEnd::Nothing || self.sent.is_empty(),
            "the end overtook a message"
        );
        true
    }
}

fn pattern(seed: u8, len: usize) -> Vec<u8> {
    (0..=250).cycle().skip(seed.into()).take(len).collect()
}

fn honest(input: &mut Input<'_>) {
    let terms = [input.terms(), input.terms()];
    let mut hosts =
        [0, 1].map(|index| Host::new(terms[index], terms[1 - index]).expect("the terms are valid"));
    while !input.0.is_empty() {
        let choice = input.byte();
        if choice >= 128 {
            hosts.swap(0, 1);
        }
        let [host, peer] = &mut hosts;
        match choice % 128 {
            0..12 if host.outgoing.is_none() && !host.machine.is_shut_down() => {
                host.outgoing = Some((pattern(choice, input.size()), 0));
            }
            12 => host.outgoing = None,
            13..17 => host.send_raw(
                Some(pattern(choice, usize::from(input.byte()) % SMALLEST_BUFFER)),
                choice % 128 == 13,
            ),
            17 => host.send_raw(None, false),
            18 if input.byte() < 16 => host.machine.shut_down(),
            19..50 => (0..=choice % 8).for_each(|_| host.send_part()),
            50..70 => host.free(u32::from(choice % 8) + 1),
            70..90 => host.send_control(),
            _ => (0..=choice % 8).for_each(|_| _ = host.deliver(peer)),
        }
        host.check_wire(peer);
    }

    settle(&mut hosts);
    for host in &hosts {
        assert!(
            host.outgoing.is_none() && host.sent.is_empty() && !host.machine.owes_end(),
            "a sender stalled"
        );
        assert!(host.machine.is_shut_down() || host.machine.credits() >= 2, "credits were lost");
    }
    hosts.iter_mut().for_each(|host| host.machine.close());
    settle(&mut hosts);
    assert!(hosts.iter().any(|host| host.machine.peer_end() == PeerEnd::Everything));
}

/// Lets both ends read and send until nothing moves.
fn settle(hosts: &mut [Host; 2]) {
    let mut idle_turns = 0;
    while idle_turns < 2 {
        let [host, peer] = hosts;
        host.free(u32::MAX);
        host.send_part();
        host.send_control();
        idle_turns = if host.deliver(peer) { 0 } else { idle_turns + 1 };
        hosts.swap(0, 1);
    }
}

fn hostile(input: &mut Input<'_>) {
    for (sender, padding) in [(Role::Client, Padding::Zeros), (Role::Server, Padding::None)] {
        Terms::extract(&mut input.0.to_vec(), sender, padding);
    }
    let theirs = Terms { window: input.byte().into(), buffer_size: input.size() as u32, ..input.terms() };
    let Ok(mut host) = Host::new(input.terms(), theirs) else { return };
    while !input.0.is_empty() {
        let mut bytes = vec![0; input.size().min(host.buffer_size - 12)];
        // Mostly plausible, so that it gets past the first check.
        let kind = input.byte() % 9;
        bytes.extend([0, 0, input.byte(), input.byte(), 0, input.byte() % 32, input.byte(), input.byte()]);
        bytes.extend([0, input.byte() / 128, 0, kind]);
        bytes.drain(..usize::from(input.byte() / 250));
        if host.receive((kind != 0).then_some(&bytes)).is_err() {
            return;
        }
        host.free(input.byte().into());
        host.outgoing.get_or_insert_with(|| (pattern(0, 300), 0));
        host.send_part();
        host.send_control();
        host.wire.clear();
        host.sent.clear();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn seeded_ends_keep_the_rules_and_survive_garbage() {
        let mut rng = testkit::rng();
        for _ in 0..1500 {
            let mut input = vec![0; rng.usize(..1500)];
            rng.fill(&mut input);
            super::fuzz(&input);
        }
    }
}
