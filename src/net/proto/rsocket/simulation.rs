//! A device made of vectors, which panics where a real one would be misused.

use std::collections::VecDeque;
use std::ops::Range;

use super::wire::ByteOrder;
use super::{Completion, Io, Plan, Receive, Region, Remote, Source, Verb, Work};
use crate::Result;

/// A work request on its way. Staged bytes are fetched on delivery, which exposes early reuse.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Packet {
    Write {
        inline: Vec<u8>,
        staged: Range<usize>,
        to: Remote,
        immediate: Option<u32>,
    },
    Send([u8; 4]),
    /// Becomes a `Send` when it is transmitted.
    StagedSend(Range<usize>),
}

impl Packet {
    /// The message that it carries, if any, given its sender's byte order.
    pub fn word(&self, order: ByteOrder) -> Option<u32> {
        match *self {
            Self::Write { immediate, .. } => immediate,
            Self::Send(bytes) => Some(u32::from_be_bytes(order.arrange(bytes))),
            Self::StagedSend(_) => unreachable!("it has not been transmitted"),
        }
    }
}

#[derive(Debug)]
pub(super) struct Device {
    plan: Plan,
    /// The three regions, then memory to map. A region's key is its index.
    pub memory: [Vec<u8>; 4],
    pub wire: VecDeque<(Packet, u64, bool)>,
    pub receives: VecDeque<Receive>,
    /// Each completion, with the number of send-queue entries that polling it frees.
    completions: VecDeque<(Completion, u32)>,
    occupied: u32,
    silent: u32,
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
            memory: [region(Region::Send), region(Region::Receive), region(Region::Targets), vec![0; 8192]],
            wire: VecDeque::new(),
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            occupied: 0,
            silent: 0,
            post_calls: 0,
            receive_calls: 0,
        }
    }

    /// Takes the oldest work request off the wire, and completes it.
    pub fn transmit(&mut self) -> Option<Packet> {
        let (mut packet, token, signaled) = self.wire.pop_front()?;
        let fetch = |range: &Range<usize>| &self.memory[Region::Send as usize][range.clone()];
        match &mut packet {
            Packet::Write { inline, staged, .. } => inline.extend_from_slice(fetch(staged)),
            Packet::StagedSend(slot) => packet = Packet::Send(fetch(slot).try_into().unwrap()),
            Packet::Send(_) => {}
        }
        self.silent += 1;
        if signaled {
            let completion = Completion { token, immediate: None, len: 0 };
            self.completions.push_back((completion, std::mem::take(&mut self.silent)));
        }
        Some(packet)
    }

    pub fn accept(&mut self, packet: &Packet) {
        let (immediate, payload) = match packet {
            Packet::Write { inline, to, immediate, .. } => {
                assert_ne!(to.key, Region::Send as u32);
                let offset = (to.address - Self::BASE) as usize;
                self.memory[to.key as usize][offset..][..inline.len()].copy_from_slice(inline);
                if immediate.is_none() {
                    return;
                }
                (*immediate, &[][..])
            }
            Packet::Send(bytes) => (None, &bytes[..]),
            Packet::StagedSend(_) => unreachable!("it has not been transmitted"),
        };
        self.deliver(immediate, payload);
    }

    /// Completes a receive. Having none posted is fatal, as on iWARP.
    pub fn deliver(&mut self, immediate: Option<u32>, payload: &[u8]) {
        let Receive { token, buffer } = self.receives.pop_front().expect("a receive is posted");
        self.memory[Region::Receive as usize][buffer.unwrap_or(0..0)][..payload.len()]
            .copy_from_slice(payload);
        self.completions.push_back((Completion { token, immediate, len: payload.len() as u32 }, 0));
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let (completion, freed) = self.completions.pop_front()?;
        self.occupied -= freed;
        Some(completion)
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

    fn post(&mut self, chain: &[Work<'_>]) -> Result<()> {
        self.post_calls += 1;
        self.occupied += chain.len() as u32;
        assert!(self.occupied <= self.plan.send_depth(), "the send queue overflows");
        for work in chain {
            let packet = match work.operation.clone() {
                Verb::Send(Source::Inline(bytes)) => {
                    assert!(bytes.len() <= self.plan.inline() as usize);
                    Packet::Send(bytes.try_into().unwrap())
                }
                Verb::Send(Source::Staged(slot)) => Packet::StagedSend(slot),
                Verb::Send(Source::Empty) => panic!("a send carries a message"),
                Verb::Write { source, to, immediate } => {
                    let (inline, staged) = match source {
                        Source::Empty => (Vec::new(), 0..0),
                        Source::Inline(bytes) => (bytes.to_vec(), 0..0),
                        Source::Staged(range) => (Vec::new(), range),
                    };
                    assert!(inline.len() <= self.plan.inline() as usize);
                    assert!(staged.end <= self.plan.region_len(Region::Send));
                    assert!(to.address.checked_add((inline.len() + staged.len()) as u64).is_some());
                    Packet::Write { inline, staged, to, immediate }
                }
            };
            self.wire.push_back((packet, work.token, work.signaled));
        }
        Ok(())
    }

    fn post_receives(&mut self, receives: impl ExactSizeIterator<Item = Receive>) -> Result<()> {
        self.receive_calls += 1;
        self.receives.extend(receives);
        assert!(self.receives.len() <= self.plan.receive_depth() as usize, "the receive queue overflows");
        Ok(())
    }
}
