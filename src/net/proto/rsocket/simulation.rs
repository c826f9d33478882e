//! A device made of vectors, which panics where a real one would be misused.

use std::collections::VecDeque;

use super::wire::ByteOrder;
use super::{Io, Machine, Plan, Region, Remote, Verb};
use crate::Result;
use crate::net::proto::unsent::Unsent;

/// A post on its way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Packet(pub Verb, pub Vec<u8>);

impl Packet {
    /// The message that it carries, if any, given its sender's byte order.
    pub fn word(&self, order: ByteOrder) -> Option<u32> {
        match self.0 {
            Verb::Write { immediate, .. } => immediate,
            Verb::Send => Some(u32::from_be_bytes(order.arrange(self.1[..].try_into().unwrap()))),
        }
    }
}

#[derive(Debug)]
pub(super) enum Completion {
    Received(Option<u32>, Vec<u8>),
    /// With its tag, and the places and bytes that taking it frees.
    Sent(u64, (u32, usize)),
}

#[derive(Debug)]
pub(super) struct Device {
    plan: Plan,
    /// No memory, the two regions, then memory to map. A key is an index.
    pub memory: [Vec<u8>; 4],
    pub wire: VecDeque<(Packet, Option<Completion>)>,
    pub receives: u32,
    completions: VecDeque<Completion>,
    /// The places and bytes of all unfinished posts, and of those since the last that was signalled.
    occupied: (u32, usize),
    silent: (u32, usize),
    is_staged: bool,
    pub post_calls: usize,
    pub receive_calls: usize,
}

impl Device {
    const BASE: u64 = 0x1122_3344_0000_0000;
    pub const MAPPABLE: Remote = Remote { address: Self::BASE, key: 3 };

    pub fn new(plan: Plan) -> Self {
        let region = |region| vec![0; plan.region_len(region)];
        Self {
            plan,
            memory: [Vec::new(), region(Region::Receive), region(Region::Targets), vec![0; 8192]],
            wire: VecDeque::new(),
            receives: 0,
            completions: VecDeque::new(),
            occupied: (0, 0),
            silent: (0, 0),
            is_staged: false,
            post_calls: 0,
            receive_calls: 0,
        }
    }

    /// Takes the oldest post off the wire, and completes it.
    pub fn transmit(&mut self) -> Option<Packet> {
        assert!(!self.is_staged, "a post was never submitted");
        let (packet, completion) = self.wire.pop_front()?;
        self.completions.extend(completion);
        Some(packet)
    }

    pub fn accept(&mut self, Packet(verb, bytes): &Packet) {
        let &Verb::Write { to, immediate } = verb else { return self.deliver(None, bytes) };
        let offset = (to.address - Self::BASE) as usize;
        self.memory[to.key as usize][offset..][..bytes.len()].copy_from_slice(bytes);
        if immediate.is_some() {
            self.deliver(immediate, &[]);
        }
    }

    /// Completes a receive. Having none posted is fatal, as on iWARP.
    pub fn deliver(&mut self, immediate: Option<u32>, payload: &[u8]) {
        assert!(payload.len() <= self.plan.receive_len());
        self.receives = self.receives.checked_sub(1).expect("a receive is posted");
        self.completions.push_back(Completion::Received(immediate, payload.into()));
    }

    /// Hands the machine one completion, and says whether there was any.
    pub fn poll(&mut self, machine: &mut Machine) -> bool {
        match self.completions.pop_front() {
            Some(Completion::Received(immediate, bytes)) => _ = machine.on_received(self, immediate, &bytes),
            Some(Completion::Sent(tag, (places, bytes))) => {
                self.occupied = (self.occupied.0 - places, self.occupied.1 - bytes);
                machine.on_sent(tag);
            }
            None => return false,
        }
        true
    }
}

impl Io for Device {
    fn remote(&self, region: Region) -> Remote {
        Remote { address: Self::BASE, key: region as u32 }
    }

    fn load(&self, region: Region, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.memory[region as usize][offset..][..into.len()]);
    }

    fn store(&mut self, region: Region, offset: usize, from: &[u8]) {
        self.memory[region as usize][offset..][..from.len()].copy_from_slice(from);
    }

    fn send_queue(&self) -> (u32, usize) {
        let free = self.plan.settings.send_buffer as usize / 64 * 64 - self.occupied.1;
        (self.occupied.0, free.max(self.plan.inline() as usize))
    }

    /// It signals as seldom as it may.
    fn post(&mut self, verb: Verb, bytes: &mut Unsent<'_>, len: usize, tag: u64) -> Result<()> {
        let (in_flight, room) = self.send_queue();
        assert!(in_flight < self.plan.send_depth() && len <= room, "the send queue overflows");
        if let Verb::Write { to, .. } = verb {
            assert!(to.address.checked_add(len as u64).is_some());
        }
        let staged = if len > self.plan.inline() as usize { len.next_multiple_of(64) } else { 0 };
        for total in [&mut self.occupied, &mut self.silent] {
            *total = (total.0 + 1, total.1 + staged);
        }
        let is_signalled = tag != 0
            || self.silent.0 >= (self.plan.send_depth() / 2).min(16)
            || self.silent.1 >= self.plan.settings.send_buffer as usize / 4;
        let mut packet = Packet(verb, vec![0; len]);
        bytes.fill(&mut packet.1);
        self.wire.push_back((
            packet,
            is_signalled.then(|| Completion::Sent(tag, std::mem::take(&mut self.silent))),
        ));
        self.is_staged = true;
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        self.post_calls += usize::from(std::mem::take(&mut self.is_staged));
        Ok(())
    }

    fn post_receives(&mut self, count: u32) -> Result<()> {
        self.receive_calls += 1;
        self.receives += count;
        assert!(self.receives <= self.plan.receive_depth(), "the receive queue overflows");
        Ok(())
    }
}
