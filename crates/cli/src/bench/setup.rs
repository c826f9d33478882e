//! The set-up test: connections made and closed, again and again.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ucma::Address;
use ucma::net::{Config, Connection};

use super::budget::Budget;
use crate::failure::{Failure, Result};
use crate::output::{BOLD, Output};
use crate::timings::{self, Timings};
use crate::{client, units};

type Sample = Vec<(&'static str, Duration)>;

#[derive(Default)]
struct Tally {
    steps: Vec<(&'static str, Timings)>,
    failure: Option<Failure>,
}

pub fn measure(peer: Address, config: &Config, parallel: u32, budget: Budget, output: Output) -> Result {
    let tally = Mutex::new(Tally::default());
    let note = |outcome: Result<Sample>| {
        if outcome.is_err() {
            budget.cancel();
        }
        ucma::internal::lock(&tally).add(outcome);
    };
    let work = || {
        while budget.take() {
            note(connect_and_close(peer, config));
        }
    };
    thread::scope(|scope| {
        if let Err(error) =
            (0..parallel).try_for_each(|_| thread::Builder::new().spawn_scoped(scope, work).map(drop))
        {
            note(Err(error.into()));
        }
    });
    let elapsed = budget.finish();
    let Tally { steps, failure } = tally.into_inner().unwrap_or_else(PoisonError::into_inner);

    let count = steps.first().map_or(0, |(_, timings)| timings.count());
    let (mut fields, rate) = super::rate(count, elapsed);
    fields["parallel"] = parallel.into();
    fields["steps_us"] = steps.iter().map(|(name, timings)| (*name, timings.to_json())).collect();
    let table = timings::table(steps.iter().map(|(name, timings)| (*name, timings))).replace('_', " ");
    let text = format!(
        "\n{BOLD}setup: {} connections/s{BOLD:#} ({count} in {}, {parallel} at a time){table}",
        units::rounded(rate),
        units::time(elapsed)
    );
    output.record("setup", fields, text);
    failure.map_or(Ok(()), Err)
}

fn connect_and_close(peer: Address, config: &Config) -> Result<Sample> {
    let connection = Connection::connect_with(peer, config)?;
    let mut sample: Sample = connection.setup_times().into_iter().flat_map(client::named_steps).collect();
    let start = Instant::now();
    connection.close()?;
    drop(connection);
    sample.push(("close", start.elapsed()));
    Ok(sample)
}

impl Tally {
    fn add(&mut self, outcome: Result<Sample>) {
        let sample = match outcome {
            Ok(sample) => sample,
            Err(failure) => return self.failure = self.failure.take().or(Some(failure)),
        };
        if self.steps.is_empty() {
            self.steps = sample.iter().map(|(name, _)| (*name, Timings::new())).collect();
        }
        for ((_, timings), (_, time)) in self.steps.iter_mut().zip(sample) {
            timings.add(time);
        }
    }
}
