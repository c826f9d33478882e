//! The total of a test run, and where its time went.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;

use super::plan::{Plan, Test};

/// How many of the slowest tests and test programs are named.
const SLOWEST: usize = 10;
/// What takes fewer seconds than this is not worth naming.
const SLOW: f64 = 3.0;

#[derive(Debug, Default)]
pub struct Tally {
    pub passed: usize,
    pub failures: Vec<String>,
    not_run: BTreeMap<String, usize>,
    /// A line for each place.
    results: Vec<String>,
    seconds_by_test: BTreeMap<String, f64>,
    seconds_by_program: BTreeMap<String, f64>,
}

impl Tally {
    pub fn record(&mut self, plan: &Plan, place: &str) {
        let mut passed = 0;
        for (test, verdict) in plan.verdicts() {
            let title = format!("{} ({place})", test.path());
            *self.seconds_by_program.entry(format!("{} ({place})", test.target)).or_default() +=
                verdict.seconds;
            self.seconds_by_test.insert(title.clone(), verdict.seconds);
            if verdict.passed {
                passed += 1;
            } else {
                self.failures.push(title);
            }
        }
        self.passed += passed;
        if !plan.tests.is_empty() {
            let failed = plan.tests.len() - passed;
            let word = if failed == 0 { "ok" } else { "FAILED" };
            self.results.push(format!("test result: {word}. {passed} passed; {failed} failed; {place}"));
        }
    }

    /// Counts something that is not a test function as one test.
    pub fn record_check(&mut self, name: &str, outcome: Result<()>) {
        match outcome {
            Ok(()) => {
                self.passed += 1;
                self.results.push(format!("test result: ok. 1 passed; 0 failed; {name}"));
            }
            Err(error) => self.failures.push(format!("{name}: {error:#}")),
        }
    }

    /// Takes out of `tests` those that cannot run for `reason`.
    pub fn set_aside(&mut self, tests: &mut Vec<Test>, reason: &str, applies: impl Fn(&Test) -> bool) {
        let count = tests.extract_if(.., |test| applies(test)).count();
        if count > 0 {
            *self.not_run.entry(reason.into()).or_default() += count;
        }
    }

    pub fn report(&self) -> ExitCode {
        print_slowest("test programs", &self.seconds_by_program);
        print_slowest("tests", &self.seconds_by_test);
        println!();
        for result in &self.results {
            println!("{result}");
        }
        for failure in &self.failures {
            println!("failed: {failure}");
        }
        for (reason, count) in &self.not_run {
            println!("not run: {count} that {reason}");
        }
        println!("{} passed, {} failed", self.passed, self.failures.len());
        if self.failures.is_empty() && self.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

fn print_slowest(what: &str, times: &BTreeMap<String, f64>) {
    let mut slow: Vec<_> = times.iter().filter(|(_, seconds)| **seconds >= SLOW).collect();
    slow.sort_by(|a, b| b.1.total_cmp(a.1));
    if !slow.is_empty() {
        println!("\nThe slowest {what}:");
    }
    for (name, seconds) in slow.into_iter().take(SLOWEST) {
        println!("{seconds:7.1} s  {name}");
    }
}
