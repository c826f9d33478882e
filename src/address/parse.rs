//! Addresses as people type them.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use super::Address;
use crate::{Error, ErrorKind, Result};

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let invalid = |cause: String| Error::new(ErrorKind::InvalidInput, "parse the address", cause);
        let (ip, zone, port) = split_zoned(text).ok_or_else(|| {
            invalid(format!("{text:?} is not of the form 192.0.2.1:7471 or [2001:db8::1]:7471"))
        })?;
        let scope = nix::net::if_::if_nametoindex(zone)
            .map_err(|_| invalid(format!("there is no network interface named {zone:?}")))?;
        Ok(SocketAddr::V6(SocketAddrV6::new(ip, port, 0, scope)).into())
    }
}

/// Splits `[fe80::1%eth0]:7471`. The standard library takes only numbers as zones.
fn split_zoned(text: &str) -> Option<(Ipv6Addr, &str, u16)> {
    let (host, port) = text.strip_prefix('[')?.rsplit_once("]:")?;
    let (ip, zone) = host.split_once('%')?;
    Some((ip.parse().ok()?, zone, port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_around_an_address_are_ignored() {
        for clean in ["192.0.2.1:7471", "[2001:db8::1]:7471", "[fe80::1%lo]:7471"] {
            for typed in [format!(" {clean}"), format!("{clean}\r\n"), format!("\t{clean}\u{a0}")] {
                assert_eq!(typed.parse::<Address>().unwrap(), clean.parse::<Address>().unwrap());
            }
        }
    }

    #[test]
    fn a_zone_may_be_a_name_or_a_number() {
        assert_eq!("[fe80::1%lo]:7".parse::<Address>().unwrap(), "[fe80::1%1]:7".parse::<Address>().unwrap());
    }

    #[test]
    fn a_malformed_address_is_quoted_in_the_error() {
        for text in ["", "192.0.2.1", "192.0.2.1:65536", "::1:7", "[::1]", "[fe80::1%lo]:x", "host:7"] {
            let error = text.parse::<Address>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(&format!("{text:?}")), "{error}");
        }
        let error = "[fe80::1%nowhere0]:7".parse::<Address>().unwrap_err();
        assert!(error.to_string().contains("no network interface named \"nowhere0\""), "{error}");
    }
}
