//! The total of a test run.

use std::collections::BTreeMap;
use std::process::ExitCode;

use super::runner::Test;

#[derive(Debug, Default)]
pub struct Tally {
    pub passed: usize,
    pub failures: Vec<String>,
    not_run: BTreeMap<&'static str, usize>,
}

impl Tally {
    pub fn record(&mut self, test: &Test, place: &str, passed: bool) {
        if passed {
            self.passed += 1;
        } else {
            self.failures.push(format!("{} ({place})", test.name));
        }
    }

    /// Takes out of `tests` those that cannot run for `reason`.
    pub fn set_aside(
        &mut self,
        tests: &mut Vec<Test>,
        reason: &'static str,
        applies: impl Fn(&Test) -> bool,
    ) {
        let count = tests.extract_if(.., |test| applies(test)).count();
        if count > 0 {
            *self.not_run.entry(reason).or_default() += count;
        }
    }

    pub fn report(&self) -> ExitCode {
        println!();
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
