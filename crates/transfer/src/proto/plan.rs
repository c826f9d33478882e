//! Which pairs of ports to try as rails.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use super::wire::PortEntry;

/// The most addresses that an end offers.
pub const MAX_PORTS: usize = 32;

/// An address of a device's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    pub ip: IpAddr,
    pub prefix_len: u8,
    /// The same for all addresses of one port.
    pub number: u8,
    pub is_iwarp: bool,
}

/// The two ends of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair {
    pub local: IpAddr,
    pub peer: IpAddr,
}

impl Port {
    /// Whether `ip` is in its subnet.
    pub fn is_next_to(&self, ip: IpAddr) -> bool {
        let common = match (self.ip, ip) {
            (IpAddr::V4(own), IpAddr::V4(ip)) => (own.to_bits() ^ ip.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(ip)) => (own.to_bits() ^ ip.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix_len.into()
    }

    /// Whether it can serve a session that began at `first`. A link-local address means nothing without its zone.
    pub fn suits(&self, first: IpAddr) -> bool {
        match self.ip {
            IpAddr::V4(ip) => first.is_ipv4() && !ip.is_loopback() && !ip.is_unspecified(),
            IpAddr::V6(ip) => {
                first.is_ipv6() && !ip.is_loopback() && !ip.is_unspecified() && !ip.is_unicast_link_local()
            }
        }
    }

    pub fn to_entry(self) -> PortEntry {
        let ip = match self.ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        PortEntry {
            ip: ip.octets(),
            prefix_len: self.prefix_len,
            number: self.number,
            is_iwarp: self.is_iwarp.into(),
        }
    }

    pub fn from_entry(entry: &PortEntry) -> Self {
        let PortEntry { ip, prefix_len, number, is_iwarp } = *entry;
        Self { ip: Ipv6Addr::from(ip).to_canonical(), prefix_len, number, is_iwarp: is_iwarp != 0 }
    }
}

/// The pairs beyond the `first`, most promising first, each with whether it needs a router.
///
/// Ports that share a subnet are paired. Only a port that has no such partner is tried with all the others: where
/// each rail is a network of its own, those would be dials into the void.
pub fn pairs(first: Pair, local: &[Port], peer: &[Port]) -> Vec<(Pair, bool)> {
    let mut all = Vec::new();
    for (index, near) in local.iter().enumerate().filter(|(_, port)| port.suits(first.local)) {
        for (other, far) in peer.iter().enumerate().filter(|(_, port)| port.suits(first.local)) {
            // Between the addresses of one host, the kernel takes a short cut unless it is told of a link.
            let is_short_cut = match near.ip == far.ip {
                true => first.local != first.peer,
                false => !near.is_next_to(far.ip) && local.iter().any(|own| own.ip == far.ip),
            };
            if near.is_iwarp == far.is_iwarp && !is_short_cut {
                // In this order, every port gets one rail before any gets a second.
                let turn = (other + peer.len() - index % peer.len()) % peer.len();
                all.push((!near.is_next_to(far.ip), turn, near, far));
            }
        }
    }
    let is_first = |near: &Port, far: &Port| (near.ip, far.ip) == (first.local, first.peer);
    all.sort_by_key(|&(is_routed, turn, near, far)| (!is_first(near, far), is_routed, turn));

    let neighbours = all.iter().filter(|(is_routed, ..)| !is_routed);
    let (served, reached): (BTreeSet<_>, BTreeSet<_>) =
        neighbours.map(|(.., near, far)| (near.number, far.number)).unzip();
    let mut paired = BTreeSet::new();
    all.retain(|&(is_routed, _, near, far)| {
        let is_needed = !is_routed || !served.contains(&near.number) || !reached.contains(&far.number);
        is_needed && paired.insert((near.number, far.number)) && !is_first(near, far)
    });
    all.into_iter()
        .map(|(is_routed, _, near, far)| (Pair { local: near.ip, peer: far.ip }, is_routed))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each address is a port of its own, in a /24. The first two make the first rail.
    fn plan(local: &[&str], peer: &[&str]) -> Vec<String> {
        let ports = |all: &[&str]| -> Vec<_> {
            let port = |(ip, number): (&&str, u8)| Port {
                ip: ip.parse().unwrap(),
                prefix_len: 24,
                number,
                is_iwarp: false,
            };
            all.iter().zip(0..).map(port).collect()
        };
        let (local, peer) = (ports(local), ports(peer));
        let describe = |(pair, is_routed): (Pair, bool)| {
            format!("{} {} {}", pair.local, if is_routed { "via" } else { "to" }, pair.peer)
        };
        pairs(Pair { local: local[0].ip, peer: peer[0].ip }, &local, &peer)
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn separate_networks_are_not_crossed() {
        assert_eq!(plan(&["10.0.0.1", "10.0.1.1"], &["10.0.0.2", "10.0.1.2"]), ["10.0.1.1 to 10.0.1.2"]);
    }

    #[test]
    fn one_network_is_a_mesh_that_begins_with_every_port() {
        let mesh = ["10.0.0.2 to 10.0.0.4", "10.0.0.1 to 10.0.0.4", "10.0.0.2 to 10.0.0.3"];
        assert_eq!(plan(&["10.0.0.1", "10.0.0.2"], &["10.0.0.3", "10.0.0.4"]), mesh);
    }

    #[test]
    fn a_port_with_no_neighbour_tries_a_router() {
        assert_eq!(plan(&["10.0.0.1", "10.0.1.1"], &["10.0.0.2"]), ["10.0.1.1 via 10.0.0.2"]);
        assert_eq!(plan(&["10.0.0.1", "10.0.1.1"], &["10.0.2.1", "10.0.3.1"]).len(), 3);
    }

    #[test]
    fn other_families_and_short_cuts_are_left_out() {
        assert!(plan(&["10.0.0.1", "2001:db8::1"], &["10.0.0.2", "2001:db8::2", "127.0.0.1"]).is_empty());
        assert!(
            plan(&["10.0.0.1", "10.0.1.1"], &["10.0.0.2", "10.0.1.1"])
                .iter()
                .all(|it| !it.ends_with("10.0.1.1"))
        );
    }
}
