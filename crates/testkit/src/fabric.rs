//! The devices and addresses that `cargo xtask test` provides.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, process};

/// The protocol that a device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// RDMA over Converged Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
}

/// A network interface.
#[derive(Clone, Copy, Debug)]
pub struct Interface {
    /// Its name, such as `v0`.
    pub name: &'static str,
    pub(crate) ipv4: IpAddr,
    pub(crate) ipv6: Option<IpAddr>,
}

impl Interface {
    /// The guest's interface that has addresses but no RDMA device.
    pub fn without_rdma() -> Self {
        described("PLAIN").1
    }

    /// Its IPv4 address with `port`.
    pub fn v4(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ipv4, port)
    }

    /// Its IPv6 address with `port`.
    pub fn v6(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ipv6.unwrap_or_else(|| panic!("{} has no IPv6 address", self.name)), port)
    }
}

/// An RDMA device to test on.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    /// What it speaks.
    pub transport: Transport,
    /// Its name, such as `rxe0`.
    pub device: &'static str,
    /// The interface that it runs on.
    pub interface: Interface,
}

impl Fabric {
    /// The RoCE device: `rxe0` in the guest.
    pub fn roce() -> Self {
        Self::new(Transport::Roce, "ROCE")
    }

    /// The guest's `rxe1`. Clients of either RoCE device's address go out through the other device.
    pub fn roce_peer() -> Self {
        Self::new(Transport::Roce, "ROCE_PEER")
    }

    /// The iWARP device: `siw0` in the guest.
    pub fn iwarp() -> Self {
        Self::new(Transport::Iwarp, "IWARP")
    }

    fn new(transport: Transport, role: &str) -> Self {
        let (device, interface) = described(role);
        Self { transport, device, interface }
    }

    /// Whether it speaks iWARP.
    pub fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }

    /// Its IPv4 address with `port`.
    pub fn v4(&self, port: u16) -> SocketAddr {
        self.interface.v4(port)
    }

    /// Its IPv6 address with `port`.
    pub fn v6(&self, port: u16) -> SocketAddr {
        self.interface.v6(port)
    }
}

/// Reads `UCMA_TEST_<role>`, which holds `DEVICE INTERFACE IPV4 [IPV6]`.
fn described(role: &str) -> (&'static str, Interface) {
    // Read once, so that asking again is not taken for a leak.
    static VARIABLES: LazyLock<Vec<(OsString, OsString)>> = LazyLock::new(|| env::vars_os().collect());
    let variable = format!("UCMA_TEST_{role}");
    let Some(description) =
        VARIABLES.iter().find(|(name, _)| *name == *variable).and_then(|(_, value)| value.to_str())
    else {
        panic!("this test needs an RDMA device, and {variable} names none: use `cargo xtask test`");
    };
    let mut words = description.split_whitespace();
    let mut parse = || {
        let (device, name, ipv4) = (words.next()?, words.next()?, words.next()?.parse().ok()?);
        Some((device, Interface { name, ipv4, ipv6: words.next().map(str::parse).transpose().ok()? }))
    };
    parse().unwrap_or_else(|| panic!("{variable} should hold `DEVICE INTERFACE IPV4 [IPV6]`"))
}

/// A port that no earlier call returned, for programs that cannot report the one they were given.
///
/// It lies below the range from which the kernel picks, and is free in TCP, which iWARP shares.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let offset = process::id() * 97 + TAKEN.fetch_add(1, Ordering::Relaxed);
        let port = 10_000 + (offset % 20_000) as u16;
        if TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok() {
            return port;
        }
    }
}
