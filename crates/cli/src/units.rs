//! Names, counts, sizes and times, as people type and read them.

use std::time::Duration;

/// The most that a client may ask a listener to register.
pub const MAX_SIZE: usize = 64 << 20;

pub fn parse_name(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("expected a name; `ucma devices` lists them".into()),
        name => Ok(name.into()),
    }
}

pub fn parse_count(text: &str) -> Result<u64, String> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or_else(|| "expected a whole number from 1".into())
}

/// A count of things that each cost a thread or a queue entry.
pub fn parse_width(text: &str) -> Result<u32, String> {
    let width = text.trim().parse().ok().filter(|width| (1..=512).contains(width));
    width.ok_or_else(|| "expected a whole number from 1 to 512".into())
}

/// The suffixes mean what they do to `dd`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let scale = |unit: &str| match unit {
        "" | "b" => Some(1.0),
        "k" | "ki" | "kib" => Some(1024.0),
        "m" | "mi" | "mib" => Some(1024.0 * 1024.0),
        "kb" => Some(1e3),
        "mb" => Some(1e6),
        _ => None,
    };
    // Not a bare number with a point, which some write between thousands.
    let has_bare_point = text.contains('.') && !text.contains(['k', 'K', 'm', 'M']);
    let bytes = quantity(text, scale).filter(|bytes| bytes.fract() == 0.0 && !has_bare_point);
    let bytes = bytes.filter(|bytes| (1.0..=MAX_SIZE as f64).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or_else(|| {
        format!(
            "expected a whole number of bytes from 1 to {}, such as 100, 4K or 1MiB",
            size(MAX_SIZE as u64)
        )
    })
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    let scale = |unit: &str| match unit {
        "us" | "µs" => Some(1e-6),
        "ms" => Some(1e-3),
        "" | "s" | "sec" => Some(1.0),
        "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        _ => None,
    };
    let time = quantity(text, scale).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or_else(|| "expected a time such as 10, 0.5s, 200ms or 2min".into())
}

pub fn parse_nonzero_time(text: &str) -> Result<Duration, String> {
    Some(parse_time(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "expected a time above 0".into())
}

fn quantity(text: &str, scale: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
    Some(number * scale(&unit.trim_start().to_lowercase())?)
}

pub fn size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => counted(bytes, "byte"),
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..1e-3 => format!("{} µs", rounded(seconds * 1e6)),
        seconds @ ..1.0 => format!("{} ms", rounded(seconds * 1e3)),
        seconds => format!("{} s", rounded(seconds)),
    }
}

/// At least three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).max(0.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

/// The unit of every time in JSON.
pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        let good = [
            ("1", 1),
            (" 4k\r", 4096),
            ("4 KiB", 4096),
            ("4kB", 4000),
            ("1.5M", 3 << 19),
            ("64Mi", 64 << 20),
        ];
        for (text, bytes) in good {
            assert_eq!(parse_size(text), Ok(bytes), "{text:?}");
        }
        for text in ["", "0", "-1", "1.000", "1,000", "1 000", "0.1K", "65M", "1G", "0x10", "1e3", "K", "inf"]
        {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
        assert_eq!(
            [0, 1, 1500, 2048, 3 << 20].map(size),
            ["0 bytes", "1 byte", "1500 bytes", "2 KiB", "3 MiB"]
        );
    }

    #[test]
    fn times() {
        for (text, millis) in [("0", 0), ("10", 10_000), (".5", 500), ("200 ms", 200), ("2MIN", 120_000)] {
            assert_eq!(parse_time(text), Ok(Duration::from_millis(millis)), "{text:?}");
        }
        for text in ["", "-1", "0,5", "1:30", "nan", "s", "99999999999999999999999h"] {
            assert!(parse_time(text).is_err(), "{text:?}");
        }
        assert!(parse_nonzero_time("0ms").is_err());
        let shown = [1_234, 56_780, 1_234_000, 12_340_000_000].map(Duration::from_nanos).map(time);
        assert_eq!(shown, ["1.23 µs", "56.8 µs", "1.23 ms", "12.3 s"]);
    }
}
