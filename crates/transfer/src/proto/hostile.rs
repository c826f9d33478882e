//! A session against a peer that sends anything, for the fuzzer and for a seeded test.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ucma::{Error, ErrorKind};
use zerocopy::{FromBytes, IntoBytes};

use super::greeting::Greeting;
use super::layout::Layout;
use super::plan::{Pair, Port};
use super::rail::{LinkFacts, Room};
use super::session::{Event, Role, Session, Timeouts};
use super::wire::{Body, Direction, ExtentEntry, FRAME_LEN, Header, Message, Verdict};

const BLOCK_ADDRESS: u64 = 1 << 20;
const FACTS: LinkFacts =
    LinkFacts { domain: 1, peer_domain: 1, room: Room { slices: 4, reads: 64, slice_len: 100 } };

/// What the I/O around a session would know.
struct Bench<'a> {
    input: &'a [u8],
    session: Session,
    now: Instant,
    /// For each rail with a link, the transfer and the length of each slice in flight.
    links: BTreeMap<usize, VecDeque<(u64, u64)>>,
    /// For each transfer with blocks, their length and, at a sink, how much has yet to land.
    blocks: BTreeMap<u64, (u64, Option<u64>)>,
    bodies: u64,
    attempts: u64,
    successes: usize,
}

/// Panics if the session does, if a read strays from its blocks or outlives them, or if one succeeds with bytes
/// missing. Gives the number of transfers that have succeeded.
pub fn fuzz(input: &[u8]) -> usize {
    let _ = Greeting::parse(input);
    let role = if input.len().is_multiple_of(2) { Role::Client } else { Role::Server };
    let timeouts = Timeouts { rail: Duration::from_secs(1), session: Duration::from_secs(5) };
    let (now, port) = (Instant::now(), Port { ip: pair(0).local, prefix_len: 8, number: 0, is_iwarp: false });
    let session = Session::new(role, pair(0), vec![port], timeouts, now);
    let (links, blocks) = (BTreeMap::new(), BTreeMap::new());
    let mut bench = Bench { input, session, now, links, blocks, bodies: 0, attempts: 0, successes: 0 };
    bench.link(0);
    while !bench.input.is_empty() && bench.session.end().is_none() {
        bench.step();
        bench.drive();
    }
    bench.session.finish(Ok(()));
    bench.drive();
    assert!(bench.blocks.is_empty() && bench.links.is_empty(), "an ended session holds nothing");
    bench.successes
}

fn pair(number: u8) -> Pair {
    Pair { local: [10, 0, 0, 1].into(), peer: [10, 0, 1, number].into() }
}

impl Bench<'_> {
    fn byte(&mut self) -> u8 {
        self.input.split_off_first().copied().unwrap_or(0)
    }

    /// Mostly one of a few, so that lengths and ids meet.
    fn number(&mut self, few: u8) -> u64 {
        match self.byte() {
            255 => u64::MAX - u64::from(self.byte()),
            254 => u64::from(self.byte()) << (self.byte() % 64),
            byte => (byte % few).into(),
        }
    }

    fn link(&mut self, rail: usize) {
        self.session.add_link(rail, FACTS, self.now);
        self.links.insert(rail, VecDeque::new());
    }

    fn step(&mut self) {
        let rail = self.byte().into();
        let rail = self.links.keys().copied().cycle().nth(rail).unwrap_or(0);
        let (action, id, len, now) =
            (self.byte(), self.number(4), u64::from(self.byte() % 3) * 150, self.now);
        let mut layout = Layout::default();
        layout.push(0, BLOCK_ADDRESS, len);
        let due = |direction| (len, (direction == Direction::Receive).then_some(len));
        match action % 16 {
            0 | 1 if self.session.check_open("").is_ok() => {
                let direction = if action % 16 == 0 { Direction::Send } else { Direction::Receive };
                self.blocks.insert(self.session.transfers.start(direction, b"tag", layout), due(direction));
            }
            2 => {
                if let Some(request) = self.session.transfers.next_request()
                    && self.session.transfers.answer(request.id, request.direction, layout, now).is_ok()
                {
                    self.blocks.insert(request.id, due(request.direction));
                }
            }
            3 => self.session.transfers.stop(id, Verdict::Cancelled, now),
            4 => {
                self.now += Duration::from_millis(len.max(50));
                self.session.tick(self.now);
            }
            5 if action == 5 => self.session.close(now),
            5 => self.session.fence(rail, Error::new(ErrorKind::Other, "go on", "the fuzzer says so"), now),
            6 if self.session.is_server() => {
                self.attempts += 1;
                let rail = self.session.rail_for(pair(id as u8), self.attempts, now);
                self.drive();
                rail.filter(|_| self.session.end().is_none()).into_iter().for_each(|rail| self.link(rail));
            }
            6..=8 => {
                if let Some((id, len)) = self.links.get_mut(&rail).and_then(VecDeque::pop_front) {
                    self.blocks.entry(id).and_modify(|(_, due)| *due = due.map(|due| due - len));
                    self.session.slice_landed(rail, now);
                }
            }
            _ => self.send_frame(rail, action, id, len),
        }
    }

    fn send_frame(&mut self, rail: usize, action: u8, id: u64, len: u64) {
        let len = if action >= 240 { self.number(200) } else { len };
        let mut body = Body::default();
        match action % 16 {
            9 | 10 => body.push(Message::Request { id, is_offer: action % 16 == 9, len, tag: b"" }),
            11 | 12 => {
                let (memory, address) = ((self.number(1) as u16).into(), self.number(200).into());
                body.push(Message::Keys { id, domain: 1 ^ self.number(1) as u32, keys: &[7.into()] });
                body.push(Message::Extents {
                    id,
                    extents: &[ExtentEntry { memory, address, len: len.into() }],
                });
            }
            13 => body.push(Message::End {
                id,
                verdict: if len == 0 { Verdict::Cancelled } else { Verdict::Done },
            }),
            14 => body.push(Message::Progress { id, moved: len }),
            _ => {
                let len = usize::from(self.byte()).min(self.input.len());
                body.0.extend(self.input.split_off(..len).unwrap_or_default());
            }
        }
        let (number, ack) = ((self.bodies + self.number(1) % 40).into(), self.number(1).into());
        let header = Header { credits: 0, may_read: 1, number, ack, bytes_read: self.number(200).into() };
        self.bodies += u64::from(!body.0.is_empty());
        let header = if action == 255 { &[] } else { header.as_bytes() };
        self.session.take_frame(rail, &[header, &body.0].concat(), self.now);
    }

    fn drive(&mut self) {
        while let Some(event) = self.session.next_event() {
            match event {
                Event::Fence(rail) => drop(self.links.remove(&rail).expect("only a link is fenced")),
                Event::Dial { rail, .. } => self.link(rail),
                Event::Finished(id, outcome) => {
                    let (_, due) = self.blocks.remove(&id).expect("a transfer finishes once");
                    assert!(
                        self.links.values().flatten().all(|slice| slice.0 != id),
                        "a read outlives its blocks"
                    );
                    assert!(outcome.result.is_err() || due.unwrap_or(0) == 0, "a success lacks bytes");
                    self.successes += usize::from(outcome.result.is_ok());
                }
            }
        }
        let (mut frame, mut reads, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(rail) = self.session.next_frame(&mut frame, |_| true, &|_, _, _| Some(9), self.now) {
            let (header, mut body) = Header::read_from_prefix(&frame).expect("a frame has a header");
            assert!(frame.len() <= FRAME_LEN && self.links.contains_key(&rail));
            let ack = if body.is_empty() { 0.into() } else { header.number + 1 };
            answers.push((rail, Header { credits: 1, may_read: 1, ack, ..header }));
            while !body.is_empty() {
                Message::parse(&mut body).expect("its own messages parse");
            }
        }
        while let Some((rail, id)) = self.session.next_slice(&mut reads, self.now) {
            let blocks = BLOCK_ADDRESS..=BLOCK_ADDRESS + self.blocks[&id].0;
            for read in &reads {
                let ends = [read.local_address, read.local_address + u64::from(read.len)];
                assert!(read.memory == 0 && ends.iter().all(|end| blocks.contains(end)), "a read strays");
            }
            let len = reads.iter().map(|read| u64::from(read.len)).sum();
            self.links.get_mut(&rail).expect("only a link reads").push_back((id, len));
        }
        // Credits and acknowledgements are honest, or nothing deeper would be reached.
        answers
            .into_iter()
            .for_each(|(rail, header)| self.session.take_frame(rail, header.as_bytes(), self.now));
    }
}

#[test]
fn no_peer_can_make_a_read_stray_or_outlive_its_blocks() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut input = || (0..rng.usize(..600)).map(|_| rng.u8(..)).collect::<Vec<_>>();
    let successes: usize = (0..40_000).map(|_| fuzz(&input())).sum();
    assert!(successes > 20, "only {successes} transfers got to their end");
}
