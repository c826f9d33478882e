//! Hosts and ports, as people type them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use ucma::Address;

use crate::failure::{Exit, Failure, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    host: Host,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Any,
    /// With port 0. An `IpAddr` has no room for a zone.
    Ip(SocketAddr),
    Name(String),
}

impl Endpoint {
    /// Somewhere to connect to.
    pub fn parse_peer(text: &str) -> Result<Self, String> {
        match Self::parse_local(text)? {
            Self { host: Host::Any, .. } => Err("expected a host, as in storage-3 or 192.0.2.1:7174".into()),
            Self { port: Some(0), .. } => Err("nobody can listen on port 0".into()),
            endpoint => Ok(endpoint),
        }
    }

    /// Somewhere to listen, which needs no host.
    pub fn parse_local(text: &str) -> Result<Self, String> {
        let (host, port) = split(text.trim())?;
        let parse_port =
            |port: &str| port.parse().map_err(|_| format!("{port:?} is not a port from 0 to 65535"));
        Ok(Self { host: Host::parse(host)?, port: port.map(parse_port).transpose()? })
    }

    /// Somewhere to connect from.
    pub fn parse_source(text: &str) -> Result<SocketAddr, String> {
        match Self::parse_local(text)? {
            Self { host: Host::Ip(address), port: None } => Ok(address),
            _ => Err("expected an IP address with no port; `ucma devices` lists them".into()),
        }
    }

    /// The form that the library takes.
    pub fn with_default_port(&self, port: u16) -> String {
        Self { host: self.host.clone(), port: self.port.or(Some(port)) }.to_string()
    }

    pub fn is_any_host(&self) -> bool {
        self.host == Host::Any
    }

    pub fn look_up(&self, default_port: u16) -> Result<Vec<SocketAddr>> {
        let port = self.port.unwrap_or(default_port);
        let mut addresses = match &self.host {
            Host::Any => vec![(Ipv4Addr::UNSPECIFIED, 0).into()],
            Host::Ip(address) => vec![*address],
            Host::Name(name) => (name.as_str(), 0)
                .to_socket_addrs()
                .map_err(|error| Failure::new(Exit::Peer, format!("cannot look up {name}: {error}")))?
                .collect(),
        };
        addresses.iter_mut().for_each(|address| address.set_port(port));
        Ok(addresses)
    }

    /// The host alone, as other programs take it.
    pub fn host(&self) -> String {
        match &self.host {
            Host::Any => "*".into(),
            Host::Ip(address) => ip_with_zone(*address),
            Host::Name(name) => name.clone(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.host(), self.port) {
            (host, None) => f.write_str(&host),
            (host, Some(port)) if host.contains(':') => write!(f, "[{host}]:{port}"),
            (host, Some(port)) => write!(f, "{host}:{port}"),
        }
    }
}

fn split(text: &str) -> Result<(&str, Option<&str>), String> {
    if let Some(rest) = text.strip_prefix('[') {
        let parts = rest.strip_suffix(']').map(|host| (host, None));
        let parts = parts.or_else(|| rest.split_once("]:").map(|(host, port)| (host, Some(port))));
        return parts.ok_or_else(|| "expected [ADDRESS] or [ADDRESS]:PORT".into());
    }
    Ok(match text.split_once(':') {
        _ if text.contains('/') => {
            return Err("expected HOST or HOST:PORT, with no scheme or prefix length".into());
        }
        Some((host, port)) if !port.contains(':') => (host, Some(port)),
        None if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) => ("", Some(text)),
        _ => (text, None),
    })
}

impl Host {
    fn parse(text: &str) -> Result<Self, String> {
        if matches!(text, "" | "*") {
            return Ok(Self::Any);
        }
        let (ip, zone) = text.split_once('%').map_or((text, None), |(ip, zone)| (ip, Some(zone)));
        match (ip.parse::<IpAddr>().map(|ip| ip.to_canonical()), zone) {
            (Ok(IpAddr::V6(ip)), None) if ip.is_unicast_link_local() => {
                Err(format!("a link-local address needs its interface, as in {ip}%eth0"))
            }
            (Ok(ip), None) => Ok(Self::Ip((ip, 0).into())),
            (Ok(IpAddr::V6(_)), Some(zone)) if !zone.contains(':') => {
                let address = format!("[{text}]:0").parse::<Address>().map_err(|error| error.to_string())?;
                address.as_socket_addr().map(Self::Ip).ok_or_else(|| "expected an IP address".into())
            }
            _ if text.contains(':') => {
                Err("not an IPv6 address; with a port, write [2001:db8::1]:7174 or [fe80::1%eth0]:7174"
                    .into())
            }
            _ => Self::parse_name(text),
        }
    }

    fn parse_name(text: &str) -> Result<Self, String> {
        // The resolver would take 192.0.2 for 192.0.0.2, and 010 for 8.
        let is_number =
            |label: &str| label.starts_with("0x") || label.bytes().all(|byte| byte.is_ascii_digit());
        if text.split('.').all(is_number) {
            return Err("an IPv4 address is four numbers up to 255, with no leading zeros".into());
        }
        match text.chars().find(|c| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '.' | '_')) {
            Some(odd) => Err(format!("a host name cannot contain {odd:?}")),
            None => Ok(Self::Name(text.to_owned())),
        }
    }
}

pub fn is_link_local(address: SocketAddr) -> bool {
    matches!(address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The address with no port, and with its zone by name.
pub fn ip_with_zone(address: SocketAddr) -> String {
    match address {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => {
            let name =
                nix::net::if_::if_indextoname(v6.scope_id()).ok().and_then(|name| name.into_string().ok());
            let zone = name.filter(|name| !name.is_empty()).unwrap_or_else(|| v6.scope_id().to_string());
            format!("{}%{zone}", v6.ip())
        }
        _ => address.ip().to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_taken_as_people_type_it() {
        for (typed, meant) in [
            ("storage-3", "storage-3:9"),
            (" storage-3.example.:80\r", "storage-3.example.:80"),
            ("192.0.2.1", "192.0.2.1:9"),
            ("::ffff:192.0.2.1", "192.0.2.1:9"),
            ("2001:DB8::1", "[2001:db8::1]:9"),
            ("[2001:db8::1]", "[2001:db8::1]:9"),
            ("[2001:db8::1]:80", "[2001:db8::1]:80"),
            ("fe80::1%lo", "[fe80::1%lo]:9"),
            ("[fe80::1%1]:80", "[fe80::1%lo]:80"),
        ] {
            assert_eq!(Endpoint::parse_peer(typed).unwrap().with_default_port(9), meant);
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_with_the_reason() {
        for (typed, reason) in [
            ("", "expected a host"),
            ("7174", "expected a host"),
            ("host:0", "port 0"),
            ("host:", "not a port"),
            ("host:65536", "not a port"),
            ("192.0.2", "four numbers"),
            ("192.0.2.010", "leading zeros"),
            ("0x7f.1", "four numbers"),
            ("192.0.2.1/24", "prefix length"),
            ("rdma://host", "scheme"),
            ("root@host", "'@'"),
            ("[::1", "[ADDRESS]"),
            ("fe80::1", "needs its interface"),
            ("fe80::1%lo:80", "[fe80::1%eth0]:7174"),
            ("fe80::1%absent0", "absent0"),
        ] {
            let error = Endpoint::parse_peer(typed).unwrap_err();
            assert!(error.contains(reason), "{typed:?}: {error}");
        }
    }

    #[test]
    fn a_listener_needs_no_host() {
        for (typed, first) in
            [("*", "0.0.0.0:9"), ("80", "0.0.0.0:80"), (":0", "0.0.0.0:0"), ("::", "[::]:9")]
        {
            assert_eq!(Endpoint::parse_local(typed).unwrap().look_up(9).unwrap()[0].to_string(), first);
        }
    }
}
