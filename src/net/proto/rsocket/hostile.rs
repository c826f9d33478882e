//! A machine whose peer says and writes whatever a byte string dictates.

use std::io::IoSlice;
use std::net::Shutdown;

use super::simulation::Device;
use super::wire::{Buffer, ByteOrder, Mapping, TARGETS, TableSize, Word, mapping_offset};
use super::{Hello, Io, Machine, MapSlot, Plan, Region, Remote, Settings, Transport};
use crate::net::proto::unsent::Unsent;
use crate::{Error, ErrorKind};

/// Plays `data` as a peer, a device and a user at once. It panics if an invariant breaks.
pub fn fuzz(data: &[u8]) {
    play(data);
}

/// Returns how many steps the stream stayed open for, and how it failed.
pub(super) fn play(data: &[u8]) -> (usize, Option<ErrorKind>) {
    let mut script = Script(data);
    let Some(mut victim) = Victim::new(&mut script) else {
        return (0, Some(ErrorKind::Protocol));
    };
    let mut open_steps = 0;
    while !script.0.is_empty() {
        let was_closed = victim.machine.is_closed();
        let posts = victim.device.post_calls;
        victim.step(&mut script);
        while victim.device.poll(&mut victim.machine) {}
        victim.machine.advance(&mut victim.device);
        assert!(victim.machine.available() <= victim.plan.settings.receive_buffer as usize);
        if victim.machine.is_closed() {
            let readiness = victim.machine.readiness(&victim.device);
            assert!(readiness.readable && readiness.writable, "a closed stream blocks");
        }
        assert!(!was_closed || victim.device.post_calls == posts, "a closed stream posts");
        open_steps += usize::from(!was_closed);
    }
    (open_steps, victim.machine.error().map(Error::kind))
}

/// The input, followed by zeros.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn bytes<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.0.split_off_first().copied().unwrap_or(0))
    }

    fn byte(&mut self) -> u8 {
        self.bytes::<1>()[0]
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Small numbers are as likely as large ones.
    fn size(&mut self) -> usize {
        usize::from(u16::from_le_bytes(self.bytes())) >> (3 + self.byte() % 13)
    }

    fn buffer(&mut self) -> Buffer {
        let address = if self.byte() < 250 { 0x1000 } else { u64::MAX - self.size() as u64 };
        let len = if self.byte() < 250 { self.size() as u32 + 1 } else { u32::MAX };
        Buffer { start: Remote { address, key: 7 }, len }
    }
}

struct Victim {
    plan: Plan,
    peer: Hello,
    device: Device,
    machine: Machine,
    slots: Vec<MapSlot>,
    /// Messages of ours that cost a credit, so that the peer can make grants that pass.
    charged: u16,
}

impl Victim {
    fn new(script: &mut Script<'_>) -> Option<Self> {
        let settings = Settings {
            send_buffer: script.size() as u32,
            receive_buffer: script.size() as u32,
            send_queue: script.pick(&[16, 17, 64]),
            receive_queue: script.pick(&[16, 17, 64]),
            inline: script.pick(&[0, 16, 64]),
            mappings: script.pick(&[4, 4, 4, 0]),
        };
        let transport = script.pick(&[Transport::Immediate, Transport::Send]);
        let mut plan = Plan::new(settings, transport, 1024).expect("the device is large enough");
        plan.set_inline(settings.inline);
        let mut device = Device::new(plan);
        plan.prepare(&mut device).expect("the device takes every post");

        let plausible = Hello {
            order: script.pick(&[ByteOrder::Little, ByteOrder::Big]),
            is_ucma: script.pick(&[true, false]),
            credits: script.pick(&[1, 2, 16, 384, u16::MAX]),
            mappings: TableSize::at_most(script.size() as u32),
            targets: Buffer { len: script.pick(&[2, 3, 65535]), ..script.buffer() },
            first_buffer: script.buffer(),
        };
        let private_data = if script.byte() < 240 { plausible.encode() } else { script.bytes() };
        let peer =
            Hello::parse(&private_data).inspect_err(|e| assert_eq!(e.kind(), ErrorKind::Protocol)).ok()?;
        Some(Self { plan, peer, device, machine: Machine::new(plan, peer), slots: Vec::new(), charged: 0 })
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let Self { machine, device, .. } = self;
        match script.byte() {
            0..40 => self.say(Word::Data(script.size() as u32 / 16 + 1).encode()),
            40..70 => self.say(Word::Credit(self.charged.wrapping_add(self.peer.credits)).encode()),
            70..90 => {
                let offset = usize::from(script.byte()) % TARGETS * Buffer::SIZE;
                device.store(Region::Targets, offset, &script.buffer().encode(self.plan.order));
            }
            90..100 if self.plan.settings.mappings > 0 => {
                let index = script.byte() % 4;
                let mapping = Mapping { offset: script.size() as u64, buffer: script.buffer() };
                let offset = mapping_offset(TARGETS, index.into());
                device.store(Region::Targets, offset, &mapping.encode(self.plan.order));
                self.say(Word::Mapped(index.into()).encode());
            }
            90..140 => self.read(script.size()),
            140..180 => self.write(script.size(), script.size()),
            180..190 => {
                let bytes = vec![1; script.size()];
                if let Ok(Some(len)) = machine.write_mapped(device, &bytes, script.size() as u64) {
                    assert!(len <= bytes.len());
                }
            }
            190..195 => self.slots.extend(machine.map(device, script.size() as u64, Device::MAPPABLE, 64)),
            195..200 => self.slots.pop().into_iter().for_each(|slot| machine.unmap(slot)),
            200..248 => (0..script.byte() % 16).for_each(|_| self.transmit()),
            248 => {
                let region = script.pick(&[Region::Targets, Region::Receive]);
                let offset = script.size() % (self.plan.region_len(region) - 7);
                device.store(region, offset, &script.bytes::<8>());
            }
            249 => self.say(u32::from_le_bytes(script.bytes())),
            250..253 => self.say(u32::from(script.byte()) << 29 | script.size() as u32),
            253 if device.receives > 0 => {
                let fits = if self.plan.transport == Transport::Send { script.byte() % 5 } else { 0 };
                device.deliver(None, &script.bytes::<4>()[..fits.into()]);
            }
            254 => machine.shutdown(device, script.pick(&[Shutdown::Read, Shutdown::Write, Shutdown::Both])),
            _ => machine.fail(Error::os("receive", libc::ECONNRESET)),
        }
    }

    fn say(&mut self, word: u32) {
        if self.device.receives == 0 {
            assert!(self.machine.is_closed(), "an open stream ran out of receives");
        } else if self.plan.transport == Transport::Immediate {
            self.device.deliver(Some(word), &[]);
        } else {
            self.device.deliver(None, &self.peer.order.arrange(word.to_be_bytes()));
        }
    }

    fn transmit(&mut self) {
        if let Some(word) = self.device.transmit().and_then(|packet| packet.word(self.plan.order)) {
            let message = Word::decode(word).expect("we send only known messages");
            if matches!(message, Word::Data(_) | Word::Mapped(_)) {
                self.charged = self.charged.wrapping_add(1);
            }
        }
    }

    fn read(&mut self, len: usize) {
        let (available, readable) = (self.machine.available(), self.machine.readiness(&self.device).readable);
        let (mut peeked, mut read) = (vec![0; len + 1], vec![0; len + 1]);
        let peek = self.machine.peek(&self.device, &mut peeked).ok();
        let outcome = self.machine.read(&mut self.device, &mut read).ok();
        assert_eq!((peek, &peeked), (outcome, &read));
        assert_eq!(readable, outcome != Some(None));
        assert_eq!(outcome.flatten().unwrap_or(0), available.min(len + 1));
    }

    fn write(&mut self, first: usize, second: usize) {
        let writable = self.machine.readiness(&self.device).writable;
        let bytes = vec![2; first + second + 1];
        let (front, back) = bytes.split_at(first);
        let outcome =
            self.machine.write(&mut self.device, Unsent::new(&[front, back].map(IoSlice::new))).ok();
        assert!(!writable || outcome != Some(None), "a writable stream blocks");
        assert!(outcome.flatten().is_none_or(|len| (1..=bytes.len()).contains(&len)));
    }
}
