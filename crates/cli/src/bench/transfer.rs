//! The tests that move data. Each prints what it measured even if it is cut short.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucma::net::{Connection, Operation};
use ucma::verbs::{Access, Region, RemoteRegion, Work};

use super::budget::Budget;
use super::protocol::{CLIENT_PATTERN, LISTENER_PATTERN, Request, Test};
use crate::failure::Result;
use crate::output::{BOLD, Output};
use crate::timings::{self, Timings};
use crate::{pattern, units};

pub fn latency(
    connection: &Connection,
    size: usize,
    budget: impl FnOnce() -> Budget,
    output: Output,
) -> Result {
    // Two, so that a stale buffer does not pass for an answer.
    let messages = [0, 1].map(|round| pattern::generate(round, size));
    let round_trip = |round: u64| -> Result<Duration> {
        let message = &messages[(round % 2) as usize];
        let start = Instant::now();
        connection.send(message)?;
        let echo = connection.recv()?;
        let time = start.elapsed();
        pattern::check(message, &echo).map(|()| time)
    };
    // The first also waits for the listener to learn that the handshake is over.
    round_trip(1)?;

    let (budget, mut times, mut outcome) = (budget(), Timings::new(), Ok(()));
    while outcome.is_ok() && budget.take() {
        outcome = round_trip(times.count()).map(|time| times.add(time));
    }
    let (count, elapsed) = (times.count(), budget.finish());
    let (mut fields, rate) = super::rate(count, elapsed);
    (fields["bytes"], fields["round_trip_us"]) = (size.into(), times.to_json());
    let text = format!(
        "\n{BOLD}latency: {} round trips/s{BOLD:#} ({count} of {} in {}){}",
        units::rounded(rate),
        units::size(size as u64),
        units::time(elapsed),
        timings::table([("round trip", &times)])
    );
    output.record("latency", fields, text);
    outcome
}

pub fn bandwidth(
    connection: &Connection,
    Request { test, size, .. }: Request,
    remote: RemoteRegion,
    depth: u32,
    budget: impl FnOnce() -> Budget,
    output: Output,
) -> Result {
    let local = Region::new(connection.protection_domain(), size, Access::READ_SINK)?;
    local.write_at(0, &pattern::generate(CLIENT_PATTERN, size))?;
    let transfers = Transfers { connection, local, remote, is_write: test == Test::Write };
    connection.send(b"ready")?;
    connection.recv()?;

    let (budget, mut count) = (budget(), 0);
    let outcome = transfers.run(depth as usize, &budget, &mut count);
    let elapsed = budget.finish();
    let (mut fields, rate) = super::rate(count, elapsed);
    let bytes_per_second = rate * size as f64;
    (fields["bytes"], fields["depth"]) = (size.into(), depth.into());
    fields["bytes_per_second"] = bytes_per_second.into();
    let text = format!(
        "\n{BOLD}{}: {} Gbit/s{BOLD:#}, {} MB/s ({count} of {} in {}, {depth} in flight)",
        test.name(),
        units::rounded(bytes_per_second * 8e-9),
        units::rounded(bytes_per_second * 1e-6),
        units::size(size as u64),
        units::time(elapsed)
    );
    output.record(test.name(), fields, text);
    outcome.and_then(|()| if count > 0 { transfers.check() } else { Ok(()) })
}

/// Every operation uses the same memory at each end.
struct Transfers<'a> {
    connection: &'a Connection,
    local: Region,
    remote: RemoteRegion,
    is_write: bool,
}

impl Transfers<'_> {
    fn run(&self, depth: usize, budget: &Budget, completed: &mut u64) -> Result {
        let mut in_flight: VecDeque<Operation> = VecDeque::with_capacity(depth);
        loop {
            while in_flight.len() < depth && budget.take() {
                let local = self.local.slice(..)?;
                let work = if self.is_write {
                    Work::write(local, self.remote)
                } else {
                    Work::read(local, self.remote)
                };
                in_flight.push_back(self.connection.start(work)?);
            }
            let Some(mut oldest) = in_flight.pop_front() else { break };
            oldest.wait()?;
            *completed += 1;
        }
        // On iWARP a write completes once TCP has the bytes. A read comes back only after they have arrived.
        if self.is_write { self.fetch(1) } else { Ok(()) }
    }

    fn fetch(&self, len: usize) -> Result {
        self.connection.start(Work::read(self.local.slice(..len)?, self.remote.slice(..len)?))?.wait()?;
        Ok(())
    }

    fn check(&self) -> Result {
        let mut arrived = vec![0; self.local.len()];
        if self.is_write {
            self.local.write_at(0, &arrived)?;
            self.fetch(arrived.len())?;
        }
        self.local.read_at(0, &mut arrived)?;
        let round = if self.is_write { CLIENT_PATTERN } else { LISTENER_PATTERN };
        pattern::check(&pattern::generate(round, arrived.len()), &arrived)
    }
}
