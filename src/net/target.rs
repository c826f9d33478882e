//! Host names and addresses, as callers give them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};

use super::loopback;
use super::reactor::Executor;
use crate::{Address, Error, ErrorKind, Result};

/// One or more addresses, or a host name and port.
///
/// It is implemented for `"storage-3:7471"`, `"[fe80::1%eth0]:7471"`, `("storage-3", 7471)`, [`Address`],
/// the standard library's socket addresses, and slices of either.
pub trait ToAddresses: sealed::Sealed {}

impl ToAddresses for str {}
impl ToAddresses for String {}
impl ToAddresses for (&str, u16) {}
impl ToAddresses for (String, u16) {}
impl ToAddresses for Address {}
impl<A: Into<Address> + Copy> ToAddresses for [A] {}
impl<T: ToAddresses + ?Sized> ToAddresses for &T {}

pub(super) mod sealed {
    pub trait Sealed {
        #[doc(hidden)]
        fn to_target(&self) -> crate::Result<super::Target>;
    }
}
use sealed::Sealed;

const LOOK_UP: &str = "look up the host";

#[derive(Debug)]
pub enum Target {
    Addresses(Vec<Address>),
    Name(String, u16),
}

impl Target {
    /// At least one address. The resolver has no deadline, so a caller who has one gives an executor.
    pub(super) async fn resolve(self, executor: Executor) -> Result<Vec<Address>> {
        let mut addresses = match self {
            Self::Addresses(addresses) => addresses,
            Self::Name(host, port) => executor.run(move || look_up(&host, port)).await?,
        };
        if addresses.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, LOOK_UP, "no address was given"));
        }
        loopback::prefer_ipv4(&mut addresses);
        Ok(addresses)
    }
}

fn look_up(host: &str, port: u16) -> Result<Vec<Address>> {
    match (host, port).to_socket_addrs() {
        Ok(addresses) => Ok(addresses.map(Address::from).collect()),
        Err(error) if error.raw_os_error().is_some() => Err(Error::io(LOOK_UP, error)),
        Err(error) => Err(Error::new(ErrorKind::Unreachable, LOOK_UP, format!("{host:?}: {error}"))),
    }
}

impl Sealed for str {
    fn to_target(&self) -> Result<Target> {
        let text = self.trim();
        let not_an_address = match text.parse::<Address>() {
            Ok(address) => return address.to_target(),
            Err(error) => error,
        };
        match text.split_once(':').map(|(host, port)| (host.trim(), port.trim().parse::<u16>())) {
            _ if text.starts_with('[') => Err(not_an_address),
            Some((host, Ok(port))) if !host.is_empty() => (host, port).to_target(),
            _ => {
                let cause =
                    format!("{self:?} is not of the form host:7471, 192.0.2.1:7471 or [2001:db8::1]:7471");
                Err(not_an_address.because(ErrorKind::InvalidInput, cause))
            }
        }
    }
}

impl Sealed for String {
    fn to_target(&self) -> Result<Target> {
        self.as_str().to_target()
    }
}

impl Sealed for (&str, u16) {
    fn to_target(&self) -> Result<Target> {
        let host = self.0.trim();
        match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse::<IpAddr>()
        {
            Ok(ip) => (ip, self.1).to_target(),
            Err(_) => Ok(Target::Name(host.to_owned(), self.1)),
        }
    }
}

impl Sealed for (String, u16) {
    fn to_target(&self) -> Result<Target> {
        (self.0.as_str(), self.1).to_target()
    }
}

impl Sealed for Address {
    fn to_target(&self) -> Result<Target> {
        Ok(Target::Addresses(vec![*self]))
    }
}

macro_rules! from_socket_addr {
    ($($type:ty),*) => {$(
        impl ToAddresses for $type {}

        impl Sealed for $type {
            fn to_target(&self) -> Result<Target> {
                Address::from(SocketAddr::from(*self)).to_target()
            }
        }
    )*};
}
from_socket_addr!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl<A: Into<Address> + Copy> Sealed for [A] {
    fn to_target(&self) -> Result<Target> {
        Ok(Target::Addresses(self.iter().map(|&address| address.into()).collect()))
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    fn to_target(&self) -> Result<Target> {
        (**self).to_target()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_needs_a_port_and_an_address_needs_no_lookup() {
        assert!(matches!("storage-3:7".to_target(), Ok(Target::Name(host, 7)) if host == "storage-3"));
        assert!(matches!("[fe80::1%lo]:7".to_target(), Ok(Target::Addresses(_))));
        assert!(matches!(("::1", 7).to_target(), Ok(Target::Addresses(_))));
        for text in [" 192.0.2.1:7", "192.0.2.1 : 7\n", "\t[::1]:7 "] {
            assert!(matches!(text.to_target(), Ok(Target::Addresses(_))), "{text:?}");
        }
        assert!(matches!((" [::1] ", 7).to_target(), Ok(Target::Addresses(_))));
        assert!(matches!(" storage-3 : 7 ".to_target(), Ok(Target::Name(host, 7)) if host == "storage-3"));
        for text in ["", "host", "host:", ":7", "host:65536", "::1:7", "[::1]", "a:b:7"] {
            let error = text.to_target().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(&format!("{text:?}")), "{error}");
        }
    }
}
