//! Random schedules, each repeatable from its seed.

use std::io::IoSlice;
use std::net::Shutdown;

use super::super::hostile::play;
use super::*;
use crate::{Error, ErrorKind};

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 to `2^bits`, each magnitude equally likely.
    fn size(&mut self, bits: usize) -> usize {
        let magnitude = self.below(bits + 1);
        1 + self.below(1 << magnitude)
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    fn plan(&mut self, transport: Transport) -> Plan {
        let settings = Settings {
            send_buffer: self.pick(&[0, 5001, 128 << 10]),
            receive_buffer: self.pick(&[0, 5003, 128 << 10]),
            send_queue: self.pick(&[0, 19, 384]),
            receive_queue: self.pick(&[0, 21, 384]),
            inline: self.pick(&[0, 16, 64]),
            mappings: 1,
        };
        let mut plan = plan(settings, transport, self.pick(&[ByteOrder::Little, ByteOrder::Big]));
        plan.set_inline(settings.inline);
        plan
    }
}

/// An application that writes its bytes, shuts down, and reads to the end.
struct User<'a> {
    end: End,
    unsent: &'a [u8],
    sent: Vec<u8>,
    received: Vec<u8>,
    closes: Shutdown,
    write_bits: usize,
    writing: bool,
    /// How reading ended: `Ok` at the end of the stream.
    outcome: Option<Result<(), ErrorKind>>,
}

impl User<'_> {
    fn write(&mut self, random: &mut Random) -> bool {
        if !self.writing {
            return false;
        }
        let End { machine, device } = &mut self.end;
        if random.below(50) == 0 {
            machine.map(device, 0, Device::MAPPABLE, 1).into_iter().for_each(|slot| machine.unmap(slot));
        }
        let bytes = &self.unsent[..random.size(self.write_bits).min(self.unsent.len())];
        let (front, back) = bytes.split_at(random.below(bytes.len() + 1) * random.below(2));
        match machine.write(device, Unsent::new(&[front, back].map(IoSlice::new))) {
            Ok(None) => return false,
            Ok(Some(0)) | Err(_) => {
                self.writing = false;
                machine.shutdown(device, self.closes);
            }
            Ok(Some(len)) => self.sent.extend(self.unsent.split_off(..len).unwrap()),
        }
        true
    }

    fn read(&mut self, random: &mut Random) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        match self.end.read(random.size(16)) {
            Ok(None) => return false,
            Ok(Some(bytes)) if bytes.is_empty() => self.outcome = Some(Ok(())),
            Ok(Some(bytes)) => self.received.extend(bytes),
            Err(error) => self.outcome = Some(Err(error.kind())),
        }
        true
    }
}

/// Lets both users, wires and pollers run at their own speeds until none can move.
fn run<'a>(seed: u64, text: &'a [u8], closes: [Shutdown; 2], cut: bool) -> [User<'a>; 2] {
    let random = &mut Random(seed);
    let transport = random.pick(&TRANSPORTS);
    let [a, b] = connect([random.plan(transport), random.plan(transport)]);
    let mut users = [(a, closes[0]), (b, closes[1])].map(|(end, closes)| {
        let write_bits = random.pick(&[3, 8, 12, 17]);
        let len = random.below(text.len().min(400 << write_bits) / 2);
        let unsent = &text[random.below(text.len() / 2)..][..len];
        User { end, unsent, sent: vec![], received: vec![], closes, write_bits, writing: true, outcome: None }
    });
    let schedule: Vec<usize> = (0..8).flat_map(|actor| vec![actor; random.pick(&[1, 4, 30])]).collect();
    let mut until_cut = if cut { random.size(11) } else { usize::MAX };
    let mut connected = true;
    let mut stuck = [false; 8];
    while stuck != [true; 8] {
        let actor = random.pick(&schedule);
        let [user, peer] = users.get_disjoint_mut([actor % 2, 1 - actor % 2]).unwrap();
        let moved = match actor / 2 {
            0 => user.write(random),
            1 => user.read(random),
            2 => user.end.poll(random.size(5)),
            _ => connected && user.end.transmit(&mut peer.end, random.size(5)),
        };
        stuck = if moved { [false; 8] } else { std::array::from_fn(|other| other == actor || stuck[other]) };
        until_cut = until_cut.saturating_sub(1);
        // As a driver does: disconnect the moment the stream closes, losing what is still on the wire.
        if connected && (until_cut == 0 || user.end.machine.is_closed()) {
            connected = false;
            stuck = [false; 8];
            for end in [&mut user.end, &mut peer.end] {
                end.poll(usize::MAX);
                end.machine.fail(Error::os("receive", libc::ECONNRESET));
            }
        }
    }
    for (user, peer) in [(&users[0], &users[1]), (&users[1], &users[0])] {
        assert!(!user.writing && user.outcome.is_some() && !connected, "seed {seed} deadlocks");
        assert!(peer.sent.starts_with(&user.received), "seed {seed} corrupts bytes");
        assert_ne!(user.end.machine.error().map(Error::kind), Some(ErrorKind::Protocol), "seed {seed}");
    }
    users
}

fn text() -> Vec<u8> {
    Random(0).bytes(1 << 20)
}

fn got_everything(reader: &User<'_>, writer: &User<'_>) -> bool {
    reader.outcome == Some(Ok(())) && reader.received.len() == writer.sent.len()
}

#[test]
fn both_directions_deliver_exactly_what_was_sent() {
    let text = text();
    for seed in 0..400 {
        let [a, b] = run(seed, &text, [Shutdown::Write; 2], false);
        assert!(a.unsent.is_empty() && b.unsent.is_empty(), "seed {seed}");
        assert!(got_everything(&a, &b) && got_everything(&b, &a), "seed {seed}");
        assert!(a.end.machine.error().or(b.end.machine.error()).is_none(), "seed {seed}");
    }
}

#[test]
fn closing_at_any_point_loses_nothing_that_was_written() {
    let text = text();
    for seed in 1000..1400 {
        let [closer, reader] = run(seed, &text, [Shutdown::Both, Shutdown::Write], false);
        assert!(closer.unsent.is_empty() && got_everything(&reader, &closer), "seed {seed}");
    }
}

#[test]
fn a_cut_wire_never_passes_for_the_end_of_the_stream() {
    let text = text();
    let mut broken = 0;
    for seed in 2000..2400 {
        let [a, b] = run(seed, &text, [Shutdown::Write; 2], true);
        let reset = a.outcome == Some(Err(ErrorKind::ConnectionReset));
        assert!(reset || got_everything(&a, &b), "seed {seed}");
        broken += usize::from(reset);
    }
    assert!(broken > 200);
}

#[test]
fn a_hostile_peer_breaks_no_invariant() {
    super::super::fuzz(&[]);
    let games: Vec<_> = (0..2000).map(|seed| play(&Random(seed).bytes(1500))).collect();
    assert!(games.iter().filter(|(steps, _)| *steps > 100).count() > 50, "the games end too early");
    assert!(games.iter().filter(|(_, error)| *error == Some(ErrorKind::Protocol)).count() > 500);
}
