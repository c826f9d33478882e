//! The chart of what a connection costs.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::report::quantity;

pub const FILE: &str = "performance.svg";

/// Of these sections, it shows the rows whose peer is librdmacm.
pub const SECTIONS: &[&str] = &["connect", "drop-in", "pool"];

const WIDTH: usize = 720;
const TOP: usize = 64;
const ROW_HEIGHT: usize = 62;
const LONGEST_BAR: f64 = 480.0;

/// Draws the latest results in the folder, of this run or earlier ones.
pub fn draw(results: &Path) -> Result<()> {
    let mut rows = Vec::new();
    for section in SECTIONS {
        if let Ok(json) = fs::read_to_string(results.join(section).with_extension("json")) {
            rows.extend(serde_json::from_str::<Vec<Value>>(&json)?);
        }
    }
    rows.retain(|row| row["peer"] == "librdmacm" && row["unit"] == "µs");
    Ok(fs::write(results.join(FILE), svg(&rows)?)?)
}

fn svg(rows: &[Value]) -> Result<String> {
    let costs = |row: &Value| ["peer_cost", "ucma"].map(|key| row[key].as_f64().unwrap_or_default());
    let scale = LONGEST_BAR / rows.iter().flat_map(costs).fold(1.0, f64::max);
    let height = TOP + rows.len() * ROW_HEIGHT;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="16" y="28" font-size="16" font-weight="bold">Setting up and tearing down a connection, both ends (less is better)</text>
"##
    );
    for (index, row) in rows.iter().enumerate() {
        let top = TOP + index * ROW_HEIGHT;
        let title = row["measure"].as_str().unwrap_or_default().replace('`', "");
        writeln!(svg, r#"<text x="16" y="{}" font-weight="bold">{title}</text>"#, top - 6)?;
        let bars = [("librdmacm", "#9aa0a6", top), ("ucma", "#1a73e8", top + 17)];
        for ((name, colour, y), cost) in bars.into_iter().zip(costs(row)) {
            let (length, label, baseline) = (cost * scale, quantity(cost, "µs"), y + 12);
            writeln!(svg, r#"<text x="16" y="{baseline}">{name}</text>"#)?;
            writeln!(svg, r#"<rect x="96" y="{y}" width="{length:.0}" height="14" fill="{colour}"/>"#)?;
            writeln!(svg, r#"<text x="{:.0}" y="{baseline}">{label}</text>"#, 102.0 + length)?;
        }
    }
    Ok(svg + "</svg>\n")
}
