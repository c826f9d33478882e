//! Results, as Markdown and as JSON.

use serde_json::{Value, json};

/// One measurement. Every figure is a cost, so less is better.
#[derive(Debug)]
pub struct Row {
    measure: String,
    unit: &'static str,
    ours: f64,
    peer: Option<(String, f64)>,
    target: Option<Target>,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Gain(f64),
    AtMost(f64),
}

impl Row {
    pub fn new(measure: impl Into<String>, ours: f64, unit: &'static str) -> Self {
        Self { measure: measure.into(), unit, ours, peer: None, target: None }
    }

    /// What the same work costs `peer`.
    pub fn against(self, peer: impl Into<String>, cost: f64) -> Self {
        Self { peer: Some((peer.into(), cost)), ..self }
    }

    /// The target: the peer's cost is at least this many times ours.
    pub fn gain_of(self, least: f64) -> Self {
        Self { target: Some(Target::Gain(least)), ..self }
    }

    /// The target: our cost is no more than this.
    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some(Target::AtMost(limit)), ..self }
    }

    fn gain(&self) -> Option<f64> {
        self.peer.as_ref().map(|(_, cost)| cost / self.ours).filter(|gain| gain.is_finite())
    }

    /// The target in words, and whether it is met.
    fn verdict(&self) -> Option<(String, bool)> {
        self.target.map(|target| match target {
            Target::Gain(least) => (format!("gain ≥ {least:.2}"), self.gain() >= Some(least)),
            Target::AtMost(limit) => (format!("≤ {}", quantity(limit, self.unit)), self.ours <= limit),
        })
    }

    fn cells(&self) -> [String; 6] {
        let (peer, cost) = self.peer.clone().unzip();
        let verdict = |(target, is_met)| format!("{target}: {}", if is_met { "met" } else { "**missed**" });
        [
            self.measure.clone(),
            quantity(self.ours, self.unit),
            peer.unwrap_or_default(),
            cost.map(|cost| quantity(cost, self.unit)).unwrap_or_default(),
            self.gain().map(|gain| format!("{gain:.2}")).unwrap_or_default(),
            self.verdict().map(verdict).unwrap_or_default(),
        ]
    }
}

/// With three digits or more, unless it is a whole number.
pub fn quantity(value: f64, unit: &str) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$} {unit}").trim_end().to_owned()
}

/// An aligned Markdown table, without the columns that no row fills.
pub fn table(rows: &[Row]) -> String {
    first_columns(rows, 6)
}

/// Without the targets, which concern only contributors.
pub fn table_for_docs(rows: &[Row]) -> String {
    first_columns(rows, 5)
}

fn first_columns(rows: &[Row], count: usize) -> String {
    let mut lines = vec![["Measure", "ucma", "Against", "Its cost", "Gain", "Target"].map(String::from)];
    lines.extend(rows.iter().map(Row::cells));
    let columns: Vec<(usize, usize)> = (0..count)
        .filter(|&column| lines[1..].iter().any(|cells| !cells[column].is_empty()))
        .map(|column| (column, lines.iter().map(|cells| cells[column].chars().count()).fold(0, usize::max)))
        .collect();
    let line = |cell: &dyn Fn(usize, usize) -> String| {
        columns
            .iter()
            .map(|&(column, width)| format!("| {:width$} ", cell(column, width)))
            .collect::<String>()
            + "|\n"
    };
    let mut text: Vec<_> = lines.iter().map(|cells| line(&|column, _| cells[column].clone())).collect();
    text.insert(1, line(&|_, width| "-".repeat(width)));
    text.concat()
}

pub fn json(rows: &[Row]) -> Value {
    let row = |row: &Row| {
        let ((peer, cost), (target, is_met)) = (row.peer.clone().unzip(), row.verdict().unzip());
        json!({
            "measure": row.measure, "unit": row.unit, "ucma": row.ours, "peer": peer, "peer_cost": cost,
            "gain": row.gain(), "target": target, "met": is_met,
        })
    };
    rows.iter().map(row).collect()
}

/// Replaces the table that follows the line `<!-- bench SECTION -->`, up to the next empty line, if the page shows that section.
pub fn replace_table(page: &str, section: &str, table: &str) -> Option<String> {
    let marker = format!("<!-- bench {section} -->\n");
    let (before, rest) = page.split_once(&marker)?;
    let old: usize = rest.split_inclusive('\n').take_while(|line| line.starts_with('|')).map(str::len).sum();
    Some([before, &marker, table, &rest[old..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_shows_the_gain_and_a_miss() {
        let rows = [Row::new("a", 200.0, "µs").against("C", 250.0).gain_of(1.5)];
        let last = "| a       | 200 µs | C       | 250 µs   | 1.25 | gain ≥ 1.50: **missed** |";
        assert_eq!(table(&rows).lines().last(), Some(last));
        assert_eq!(json(&rows)[0]["met"], false);
    }

    #[test]
    fn only_the_marked_table_is_replaced() {
        let page = "<!-- bench a -->\n|1|\n\n<!-- bench b -->\n|2|\n|3|\n\ntext\n|4|\n";
        let replaced = "<!-- bench a -->\n|1|\n\n<!-- bench b -->\n|new|\n\ntext\n|4|\n";
        assert_eq!(replace_table(page, "b", "|new|\n").unwrap(), replaced);
        assert!(replace_table(page, "c", "").is_none());
    }
}
