//! Two machines on a wire in memory, steered by arbitrary bytes.

use std::collections::VecDeque;

use super::machine::{FEWEST_RECEIVES, LARGE_BUFFER, Machine, PeerEnd, SMALLEST_BUFFER, UNCREDITED};
use super::offer::{Padding, Role, Terms};
use super::{Arrival, Link, MOST_QUEUED, Outgoing, Purpose, Records, Ticket};
use crate::net::proto::unsent::Unsent;
use crate::{ErrorKind, Result};

const MAX_MESSAGE: u32 = 1 << 20;
const CALLERS: usize = 3;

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
        let buffer_size =
            [SMALLEST_BUFFER, 1000, 4100, LARGE_BUFFER + 4][usize::from(self.byte() % 4)] as u32;
        let window = (FEWEST_RECEIVES - UNCREDITED) as u16 + u16::from(self.byte() % 16);
        Terms {
            max_message: MAX_MESSAGE,
            buffer_size,
            window,
            version: 2 - self.byte() / 224,
            probe_target: None,
        }
    }

    fn size(&mut self) -> usize {
        usize::from(self.byte()) << (self.byte() % 12)
    }
}

/// A send queue of few places, on which long frames are cut.
#[derive(Default)]
struct Wire {
    /// The sends that have yet to be processed, each with the position after it. `None` is a write with immediate data.
    sends: VecDeque<(Option<Vec<u8>>, u64)>,
    position: u64,
    /// Of the last send that was processed.
    arrived: u64,
    places: usize,
    longest: usize,
}

impl Wire {
    fn push(&mut self, send: Option<Vec<u8>>, weight: usize) -> u64 {
        self.position += weight as u64;
        self.sends.push_back((send, self.position));
        self.position
    }
}

impl Link for Wire {
    fn room(&mut self, wanted: usize) -> Option<usize> {
        (self.sends.len() < self.places).then_some(wanted.min(self.longest))
    }

    fn send(
        &mut self,
        payload: &mut Unsent<'_>,
        len: usize,
        trailer: &[u8],
        purpose: Purpose,
    ) -> Result<u64> {
        assert_eq!(self.room(len + trailer.len()), Some(len + trailer.len()), "a frame had no room");
        let mut bytes = vec![0; len];
        payload.fill(&mut bytes);
        Ok(self
            .push(Some([&bytes, trailer].concat()), if purpose == Purpose::Control { 0 } else { len.max(1) }))
    }
}

/// A caller's message, how much of that is left, and its place in the line.
type Sending = (Vec<u8>, usize, Option<Ticket>);

/// An end, with a driver that keeps the machine's rules.
struct Host {
    machine: Machine,
    buffer_size: usize,
    /// The sizes of its posted receives.
    receives: VecDeque<usize>,
    /// Receives that it has not replaced, as a slow reader does.
    withheld: u32,
    wire: Wire,
    outgoing: [Option<Sending>; CALLERS],
    /// The caller that acts next.
    caller: usize,
    /// The messages that it has finished sending, and the peer has yet to get.
    sent: VecDeque<Vec<u8>>,
    /// The position that the wire must come to.
    promised: u64,
    partial: Vec<u8>,
    records: Records,
}

impl Host {
    fn new(ours: Terms, theirs: Terms, input: &mut Input<'_>) -> Result<Self> {
        let (buffer_size, depth) = (ours.buffer_size as usize, u32::from(ours.window) + UNCREDITED);
        let (places, longest) = (1 + usize::from(input.byte() % 20), 64 << (input.byte() % 12));
        Ok(Self {
            machine: Machine::new(ours, theirs)?,
            buffer_size,
            receives: std::iter::repeat_n(buffer_size, depth as usize).collect(),
            withheld: 0,
            wire: Wire { places, longest, ..Wire::default() },
            outgoing: Default::default(),
            caller: 0,
            sent: VecDeque::new(),
            promised: 0,
            partial: Vec::new(),
            records: Records::default(),
        })
    }

    /// Posts the receives that are owed, and up to `more`.
    fn free(&mut self, more: u32) {
        let count = self.withheld.min(self.machine.owed_receives().saturating_add(more));
        let large = self.machine.large_wanted(count, self.receives.iter().sum());
        self.receives
            .extend((0..count).map(|index| if index < large { LARGE_BUFFER } else { self.buffer_size }));
        self.machine.posted(count, large);
        self.withheld -= count;
    }

    fn transmit(&mut self) {
        if self.machine.has_backlog() {
            self.machine.transmit(&mut self.wire).expect("the wire takes all");
        }
    }

    fn start(&mut self, message: Vec<u8>) {
        if self.outgoing[self.caller].is_none() && !self.machine.is_shut_down() {
            let len = message.len();
            self.outgoing[self.caller] = Some((message, len, None));
        }
    }

    fn send(&mut self, may_wait: bool) {
        let Some((message, left, ticket)) = self.outgoing[self.caller].take() else { return };
        let (rest, len) = (Unsent::of(&message[message.len() - left..]), message.len());
        let mut outgoing = Outgoing { rest, len, ticket };
        let is_done = self.machine.send(&mut self.wire, &mut outgoing, may_wait).expect("the wire takes all");
        let (left, ticket) = (outgoing.rest.len(), outgoing.ticket);
        assert!(self.machine.queued() <= MOST_QUEUED);
        if !is_done && (may_wait || left == len) {
            self.outgoing[self.caller] = Some((message, left, ticket));
            return;
        } else if !is_done {
            self.machine.take_over(message[len - left..].into(), ticket.expect("it has begun"));
        } else if let Some(ticket) = ticket {
            self.machine.leave_line(ticket);
        }
        self.sent.push_back(message);
        self.promised = self.wire.position + self.machine.unsent() as u64;
    }

    fn cancel(&mut self) {
        if let Some((.., Some(ticket))) = self.outgoing[self.caller].take() {
            self.machine.leave_line(ticket);
        }
    }

    fn for_each_caller(&mut self, act: impl Fn(&mut Self)) {
        for caller in 0..CALLERS {
            self.caller = caller;
            act(self);
        }
    }

    fn send_raw(&mut self, message: Option<Vec<u8>>, is_void: bool) {
        let Self { machine, wire, .. } = self;
        let may_go = !machine.is_shut_down() && machine.credits() > 0 && machine.is_next(None);
        let mut announce =
            |len| machine.announce_raw(wire, len + usize::from(is_void)).expect("the wire takes all");
        if may_go && message.as_ref().is_none_or(|message| announce(message.len())) {
            self.sent.extend((!is_void).then(|| message.clone().unwrap_or_default()));
            machine.spend_credit(wire.push(message, 1));
        }
    }

    /// Gives the messages that this completes.
    fn receive(&mut self, send: Option<&[u8]>) -> Result<Vec<Vec<u8>>> {
        self.receives.pop_front();
        let whole = send.and_then(|bytes| self.machine.receive_whole(bytes));
        let arrival =
            whole.map_or_else(|| self.machine.receive(send), |message| Ok(Arrival::Message(message)))?;
        self.withheld += 1;
        self.free(0);
        Ok(match arrival {
            Arrival::Message(bytes) => vec![bytes.into()],
            Arrival::Packed(packed) => {
                let (count, len) = self.records.extend(packed)?;
                let messages: Vec<_> =
                    (0..count).filter_map(|_| self.records.pop()?.map(Vec::from)).collect();
                assert!(messages.len() == count && messages.iter().map(Vec::len).sum::<usize>() == len);
                messages
            }
            Arrival::Part { bytes, is_first, remaining } => {
                if is_first {
                    self.partial.clear();
                }
                self.partial.extend_from_slice(bytes);
                assert!(self.partial.len() + remaining <= MAX_MESSAGE as usize);
                (remaining == 0).then(|| std::mem::take(&mut self.partial)).into_iter().collect()
            }
            Arrival::Nothing => Vec::new(),
        })
    }

    /// Every send must find a receive that it fits, from the moment that it is made.
    fn check_wire(&self, peer: &Self) {
        assert!(self.wire.sends.len() <= peer.receives.len(), "a send found no receive");
        for ((send, _), &size) in self.wire.sends.iter().zip(&peer.receives) {
            assert!(send.as_ref().is_none_or(|bytes| bytes.len() <= size), "a send overran its receive");
        }
        assert!(self.machine.delivered() <= self.wire.arrived, "it counts what has not arrived");
    }

    fn deliver(&mut self, peer: &mut Self) -> bool {
        self.check_wire(peer);
        let Some((send, position)) = self.wire.sends.pop_front() else { return false };
        self.wire.arrived = position;
        for message in peer.receive(send.as_deref()).expect("an honest peer broke a rule") {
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
        [0, 1].map(|index| Host::new(terms[index], terms[1 - index], input).expect("the terms are valid"));
    while !input.0.is_empty() {
        let choice = input.byte();
        if choice >= 128 {
            hosts.swap(0, 1);
        }
        let [host, peer] = &mut hosts;
        match choice % 128 {
            0..8 => host.start(pattern(choice, input.size())),
            8..12 => (0..input.byte()).for_each(|index| {
                host.start(pattern(index, usize::from(index % 50) << (choice % 4 * 2)));
                host.send(true);
            }),
            12 => host.cancel(),
            13..17 => host.send_raw(
                Some(pattern(choice, usize::from(input.byte()) % SMALLEST_BUFFER)),
                choice % 128 == 13,
            ),
            17 => host.send_raw(None, false),
            18 if input.byte() < 16 => {
                host.for_each_caller(Host::cancel);
                host.machine.shut_down();
            }
            19..25 => host.caller = usize::from(choice) % CALLERS,
            25..45 => host.send(!choice.is_multiple_of(8)),
            45 => host.machine.trim(),
            46..50 => host.machine.has_spare_room = !choice.is_multiple_of(4),
            50..70 => host.free(u32::from(choice % 8) + 1),
            70..90 => host.transmit(),
            _ => (0..=choice % 8).for_each(|_| _ = host.deliver(peer)),
        }
        host.check_wire(peer);
    }

    settle(&mut hosts);
    for host in &hosts {
        assert!(
            host.outgoing.iter().all(Option::is_none) && host.sent.is_empty() && !host.machine.has_backlog(),
            "a sender stalled"
        );
        assert!(host.wire.arrived >= host.promised, "a flush would wait for ever");
        assert!(host.machine.is_shut_down() || host.machine.credits() >= 2, "credits were lost");
        assert!(host.records.is_empty(), "a message was left unfinished");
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
        host.transmit();
        // One may pass on its place to another who has just looked.
        (0..CALLERS).for_each(|_| host.for_each_caller(|host| host.send(true)));
        idle_turns = if host.deliver(peer) { 0 } else { idle_turns + 1 };
        hosts.swap(0, 1);
    }
}

fn hostile(input: &mut Input<'_>) {
    for (sender, padding) in [(Role::Client, Padding::Zeros), (Role::Server, Padding::None)] {
        Terms::extract(&mut input.0.to_vec(), sender, padding);
    }
    let theirs = Terms { window: input.byte().into(), buffer_size: input.size() as u32, ..input.terms() };
    let Ok(mut host) = Host::new(input.terms(), theirs, input) else { return };
    while !input.0.is_empty() {
        let mut bytes = vec![0; input.size().min(host.buffer_size - 12)];
        // Mostly plausible, so that it gets past the first check.
        bytes.iter_mut().take(8).for_each(|byte| *byte = input.byte() / 64);
        let kind = input.byte() % 10;
        bytes.extend([0, 0, input.byte(), input.byte(), 0, input.byte() % 32, input.byte(), input.byte()]);
        bytes.extend([0, input.byte() / 128, input.byte(), kind]);
        bytes.drain(..usize::from(input.byte() / 250));
        if let Err(error) = host.receive((kind != 0).then_some(&bytes)) {
            return assert_eq!(error.kind(), ErrorKind::Protocol);
        }
        host.free(input.byte().into());
        host.start(pattern(0, input.byte().into()));
        host.send(true);
        host.transmit();
        host.wire.sends.clear();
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
