//! One end's part in many transfers that are stopped at random, with every byte accounted for.
//!
//! Blocks are reused the moment that they come back: a sender's get [`REUSED`], and a receiver's [`SETTLED`]. No
//! receiver may ever see the first, and the second must still be there at the very end.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Rng, assert_offsets, offsets};
use ucma::{Error, ErrorKind};
use ucma_transfer::{Block, Direction, Endpoint, Memory, Session, Transfer};

use super::{fill, gather, scatter};

const UNTOUCHED: u8 = 0xa5;
const REUSED: u8 = 0xee;
const SETTLED: u8 = 0xcc;

const LANES: u64 = 3;
const ROUNDS: u64 = 8;
const LONGEST: usize = 128 << 10;
const LAST_TAG: &[u8] = b"last";

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub seed: u64,
    /// Soft-iWARP reads a source when TCP sends it, which can be after its fence. That transfer then fails.
    pub is_iwarp: bool,
    /// How long a stop may take. Only a simulated clock can tell.
    pub stop_limit: Duration,
}

#[derive(Debug)]
pub struct Record {
    /// The same at both ends.
    pub salt: u64,
    pub direction: Direction,
    pub error: Option<Error>,
}

pub struct Churn {
    rules: Rules,
    memory: Memory,
    used: AtomicUsize,
    settled: Mutex<Vec<Block>>,
    records: Mutex<Vec<Record>>,
}

impl Churn {
    pub fn new(endpoint: &Endpoint, rules: Rules) -> Self {
        let memory = Memory::new(endpoint, 2 * (LANES * ROUNDS) as usize * LONGEST).unwrap();
        Self {
            rules,
            memory,
            used: AtomicUsize::new(0),
            settled: Mutex::default(),
            records: Mutex::default(),
        }
    }

    /// Runs until both ends have finished, or the session has failed. The two have different `side`s.
    pub fn run(&self, session: &Session, side: u64) {
        let rng = |lane| Rng::with_seed(self.rules.seed << 8 | side << 4 | lane);
        let (last_heard, heard) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            for lane in 0..2 * LANES {
                let last_heard = last_heard.clone();
                scope.spawn(move || {
                    let mut rng = rng(LANES + lane);
                    while let Ok(Some(request)) = session.next_request() {
                        let Ok(salt) = request.tag().try_into().map(u64::from_be_bytes) else {
                            drop((request.receive(Vec::new()).wait(), last_heard.send(())));
                            continue;
                        };
                        let (direction, len) = (request.direction(), request.len());
                        if rng.u8(..12) != 0 {
                            self.see_through(&mut rng, salt, direction, len, |blocks| match direction {
                                Direction::Send => request.send(blocks),
                                Direction::Receive => request.receive(blocks),
                            });
                        }
                    }
                });
            }
            drop(last_heard);
            let ask =
                |lane| scope.spawn(move || self.ask(session, &mut rng(lane), (side * LANES + lane) * ROUNDS));
            (0..LANES).map(ask).collect::<Vec<_>>().into_iter().for_each(|lane| lane.join().unwrap());
            drop((session.send(LAST_TAG, Vec::<Block>::new()).wait(), heard.recv(), session.close()));
        });
    }

    fn ask(&self, session: &Session, rng: &mut Rng, first_salt: u64) {
        for salt in first_salt..first_salt + ROUNDS {
            thread::sleep(Duration::from_millis(rng.u64(..300)));
            let direction = if rng.bool() { Direction::Send } else { Direction::Receive };
            let (len, tag) = (rng.usize(..=LONGEST) >> [0, 0, 4, 12][rng.usize(..4)], salt.to_be_bytes());
            self.see_through(rng, salt, direction, len, |blocks| match direction {
                Direction::Send => session.send(&tag, blocks),
                Direction::Receive => session.fetch(&tag, blocks),
            });
        }
    }

    fn see_through(
        &self,
        rng: &mut Rng,
        salt: u64,
        direction: Direction,
        len: usize,
        start: impl FnOnce(Vec<Block>) -> Transfer,
    ) {
        let (place, longest) =
            (self.used.fetch_add(len, Ordering::Relaxed), [LONGEST, 16 << 10][rng.usize(..2)]);
        let mut blocks = scatter(rng, &self.memory, place, len, longest);
        let expected = offsets(salt, 0..len);
        fill(
            &mut blocks,
            &if direction == Direction::Send { expected.clone() } else { vec![UNTOUCHED; len] },
        );

        let (transfer, patience) =
            (start(blocks), Duration::from_micros(rng.u64(..600_000) >> [0, 0, 10][rng.usize(..3)]));
        let stop_at = Instant::now() + patience;
        let (outcome, is_stopped) = match rng.u8(..8) {
            0 => (Some(transfer.timeout(patience).wait()), true),
            1 | 2 => {
                transfer.wait_for(patience);
                transfer.cancel();
                (Some(transfer.wait()), true)
            }
            3 if !transfer.wait_for(patience) => {
                drop(transfer);
                (None, true)
            }
            _ => (Some(transfer.wait()), false),
        };
        let (error, mut blocks) = match outcome {
            Some(Ok(blocks)) => (None, blocks),
            Some(Err(failure)) => {
                let (error, blocks) = failure.into_parts();
                (Some(error), blocks)
            }
            None => loop {
                match self.memory.block(place..place + len) {
                    Ok(block) => return self.reuse(direction, vec![block]),
                    Err(_) => assert!(stop_at.elapsed() <= self.rules.stop_limit, "a drop keeps its blocks"),
                }
                thread::sleep(Duration::from_millis(5));
            },
        };
        assert!(
            !is_stopped || stop_at.elapsed() <= self.rules.stop_limit,
            "a stop took {:?}",
            stop_at.elapsed()
        );

        let bytes = gather(&blocks);
        if error.is_none() || direction == Direction::Send {
            assert_offsets(salt, 0, &bytes);
        }
        let is_late = |(&byte, &due): (&u8, &u8)| {
            byte != due && byte != UNTOUCHED && !(self.rules.is_iwarp && byte == REUSED)
        };
        let late = bytes.iter().zip(&expected).filter(|&pair| is_late(pair)).count();
        assert_eq!(late, 0, "late bytes: a sender's next use has reached transfer {salt}, after {error:?}");
        self.reuse(direction, std::mem::take(&mut blocks));
        self.records.lock().unwrap().push(Record { salt, direction, error });
    }

    fn reuse(&self, direction: Direction, mut blocks: Vec<Block>) {
        blocks
            .iter_mut()
            .for_each(|block| block.fill(if direction == Direction::Send { REUSED } else { SETTLED }));
        if direction == Direction::Receive {
            self.settled.lock().unwrap().extend(blocks);
        }
    }

    /// Call it when no packet can still be on its way.
    pub fn finish(self) -> Vec<Record> {
        let late = gather(&self.settled.lock().unwrap()).into_iter().filter(|&byte| byte != SETTLED).count();
        assert_eq!(late, 0, "late bytes: blocks have changed after they came back");
        self.records.into_inner().unwrap()
    }
}

/// A receiver's success is also the sender's. If `had_a_rail` throughout, only a stop made any transfer fail.
pub fn compare(ends: &[Vec<Record>; 2], had_a_rail: bool) {
    let all = || ends.iter().flatten();
    for received in all().filter(|record| record.direction == Direction::Receive && record.error.is_none()) {
        let sent = all().find(|record| record.salt == received.salt && record.direction == Direction::Send);
        assert!(sent.is_none_or(|sent| sent.error.is_none()), "the ends disagree: {sent:?}");
    }
    if had_a_rail {
        use ErrorKind::{Cancelled, Rejected, TimedOut};
        let is_stop = |error: &Error| matches!(error.kind(), Cancelled | Rejected | TimedOut);
        let failures: Vec<_> = all().filter(|record| !record.error.as_ref().is_none_or(is_stop)).collect();
        assert!(failures.is_empty(), "{failures:#?}");
        assert!(all().filter(|record| record.error.is_none()).count() >= 10, "{ends:#?}");
    }
}
