//! Percentiles of any number of times, in bounded memory.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::Value;

use crate::output::DIM;
use crate::units;

/// Exact to one part in a thousand.
#[derive(Clone, Debug)]
pub struct Timings(Histogram<u64>);

const COLUMNS: [&str; 7] = ["min", "mean", "p50", "p90", "p99", "p999", "max"];

impl Timings {
    pub fn new() -> Self {
        Self(Histogram::new(3).expect("three digits are supported"))
    }

    pub fn add(&mut self, time: Duration) {
        // It grows as needed, and only centuries would not fit.
        let _ = self.0.record(time.as_nanos() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    fn figures(&self) -> [Duration; COLUMNS.len()] {
        let [p50, p90, p99, p999] = [0.5, 0.9, 0.99, 0.999].map(|share| self.0.value_at_quantile(share));
        [self.0.min(), self.0.mean() as u64, p50, p90, p99, p999, self.0.max()].map(Duration::from_nanos)
    }

    pub fn to_json(&self) -> Value {
        let fields = COLUMNS.into_iter().zip(self.figures().map(units::micros));
        if self.0.is_empty() { Value::Null } else { fields.collect() }
    }
}

/// Lines to append to a heading. There are none if nothing was timed.
pub fn table<'a>(rows: impl IntoIterator<Item = (&'a str, &'a Timings)>) -> String {
    let line = |label: &str, cells: [String; COLUMNS.len()]| {
        format!("\n  {label:<16}{}", cells.map(|cell| format!("{cell:>9}")).concat())
    };
    let rows = rows.into_iter().filter(|(_, timings)| timings.count() > 0);
    let body: String = rows.map(|(label, timings)| line(label, timings.figures().map(units::time))).collect();
    if body.is_empty() {
        return body;
    }
    format!("{DIM}{}{DIM:#}{body}", line("", COLUMNS.map(|name| name.replace("999", "99.9"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_of_an_even_spread() {
        let mut timings = Timings::new();
        assert_eq!((timings.to_json(), table([("none", &timings)])), (Value::Null, String::new()));
        (1..=1000).for_each(|millis| timings.add(Duration::from_millis(millis)));
        for (name, millis) in COLUMNS.into_iter().zip([1.0, 500.5, 500.0, 900.0, 990.0, 999.0, 1000.0]) {
            let measured = timings.to_json()[name].as_f64().unwrap() / 1e3;
            assert!((measured / millis - 1.0).abs() < 0.001, "{name} is {measured}");
        }
    }
}
