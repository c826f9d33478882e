//! Settings of an endpoint.

use std::net::IpAddr;
use std::time::Duration;

use ucma::{Error, ErrorKind, Result};

use crate::proto::Timeouts;

/// Shorter timeouts could pass between two heartbeats.
const SHORTEST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// Settings of an [`Endpoint`](crate::Endpoint). The two ends of a session need not agree on them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    /// Empty for all.
    pub(crate) rails: Vec<IpAddr>,
    pub(crate) timeouts: Timeouts,
    pub(crate) type_of_service: Option<u8>,
}

impl Config {
    /// The defaults, which each method states.
    pub fn new() -> Self {
        let timeouts = Timeouts { rail: Duration::from_secs(1), session: Duration::from_secs(5) };
        Self { rails: Vec::new(), timeouts, type_of_service: None }
    }

    /// Moves blocks only through these addresses of this host, and registers memory only with their devices. An
    /// empty list, the default, means all that have an RDMA device.
    pub fn rails(self, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { rails: addresses.into_iter().map(|ip| ip.to_canonical()).collect(), ..self }
    }

    /// How long a connect may take, and how long a session waits for a silent peer while it has no rail. The default
    /// is 5 s, and the least 0.5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.session = timeout.clamp(SHORTEST, LONGEST);
        self
    }

    /// The silence after which a rail's work moves to the others. The default is 1 s, and the least 0.5 s. Keep it
    /// above four round trips.
    pub fn rail_timeout(mut self, timeout: Duration) -> Self {
        self.timeouts.rail = timeout.clamp(SHORTEST, LONGEST);
        self
    }

    /// The traffic class of the rails, by which a RoCE network knows its lossless traffic. Set it at both ends.
    pub fn type_of_service(self, value: u8) -> Self {
        Self { type_of_service: Some(value), ..self }
    }

    pub(crate) fn allows(&self, ip: IpAddr) -> bool {
        self.rails.is_empty() || self.rails.contains(&ip)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Reads a list for [`Config::rails`] as people type it: with commas or spaces, and with or without brackets.
///
/// ```
/// let rails = ucma_transfer::parse_rails("192.0.2.1, [2001:DB8::1]")?;
/// assert_eq!(rails.len(), 2);
/// # Ok::<(), ucma::Error>(())
/// ```
pub fn parse_rails(text: &str) -> Result<Vec<IpAddr>> {
    let invalid = |word: &str| {
        let cause = format!("{word:?} is not an IP address; give this host's own, as in 192.0.2.1,192.0.2.9");
        Error::new(ErrorKind::InvalidInput, "read the list of rails", cause)
    };
    let words = text
        .split(|c: char| c == ',' || c.is_whitespace())
        .filter(|word| !word.trim_matches(['[', ']']).is_empty());
    let parse = |word: &str| word.trim_matches(['[', ']']).parse().map_err(|_| invalid(word));
    let rails = words.map(parse).collect::<Result<Vec<_>>>()?;
    if rails.is_empty() { Err(invalid(text)) } else { Ok(rails) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_are_read_as_people_type_them() {
        let expected: [IpAddr; 2] = ["192.0.2.1", "2001:db8::a"].map(|ip| ip.parse().unwrap());
        for text in ["192.0.2.1,2001:db8::a", " 192.0.2.1 , [2001:DB8::A],\n", "[ 192.0.2.1 2001:db8::a ]"] {
            assert_eq!(parse_rails(text).unwrap(), expected, "{text:?}");
        }
        for text in ["", ",", "eth0", "192.0.2.1:7471", "[::1]:7471", "192.0.2.0/24", "\x1b[2J"] {
            let message = parse_rails(text).unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?} is not an IP address")), "{message}");
        }
    }
}
