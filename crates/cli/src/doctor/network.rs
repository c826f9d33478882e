//! Checks of ports, addresses and routes.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use ucma::ErrorKind;
use ucma::cm::{EventChannel, EventKind, Identifier, Interface, PortSpace};
use ucma::internal::sysfs::attribute;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Device, LinkLayer, PortState};

use super::report::Finding;
use crate::endpoint::{Endpoint, ip_with_zone, is_link_local};
use crate::failure::{Exit, Failure, Result};
use crate::inventory::{self, Port};
use crate::ping::protocol;
use crate::units;

const TIMEOUT: Duration = Duration::from_secs(10);
const SHARE_NETWORK: &str = "docker run --network host ...";

pub struct ActivePort {
    device: Device,
    port: Port,
}

pub struct LocalAddress {
    /// The port's name.
    subject: String,
    address: SocketAddr,
}

fn subject(device: &Device, port: u8) -> String {
    format!("{}/{port}", device.name())
}

pub fn ports(device: &Device) -> Vec<Finding<ActivePort>> {
    match inventory::ports(device) {
        Ok(ports) => ports.into_iter().map(|each| port(device, each)).collect(),
        Err(error) => vec![Finding::bad(error.to_string(), "sudo dmesg | tail").about(device.name())],
    }
}

fn port(device: &Device, port: Port) -> Finding<ActivePort> {
    let (subject, state) = (subject(device, port.number), port.state());
    let is_ethernet = port.attributes.link_layer == LinkLayer::Ethernet;
    match (port.attributes.state, &port.interface) {
        _ if port.is_active() => {
            let detail = format!("active, {}, MTU {}", port.transport(device), port.attributes.mtu);
            Finding::good(ActivePort { device: device.clone(), port }, detail)
        }
        (PortState::Init | PortState::Armed, _) if !is_ethernet => Finding::bad(
            format!("in state {state}: no subnet manager has configured it"),
            "sudo systemctl start opensm   # on one host of the fabric",
        ),
        (_, Some(name)) if is_ethernet && is_switched_off(name) => Finding::bad(
            format!("down, because interface {name} is down"),
            format!("sudo ip link set {name} up"),
        ),
        (_, Some(name)) if is_ethernet => Finding::bad(
            format!("down, because interface {name} has no link: check the cable and the switch"),
            format!("sudo ethtool {name}"),
        ),
        _ => Finding::bad("down: check the cable and the switch", format!("rdma link show {subject}")),
    }
    .about(subject)
}

fn is_switched_off(interface: &str) -> bool {
    let flags = attribute(format!("/sys/class/net/{interface}/flags"));
    let flags = flags.and_then(|flags| i32::from_str_radix(flags.trim_start_matches("0x"), 16).ok());
    flags.is_some_and(|flags| flags & nix::libc::IFF_UP == 0)
}

pub fn address(
    ActivePort { device, port }: &ActivePort,
    all: &ucma::Result<Vec<Interface>>,
) -> Finding<LocalAddress> {
    let subject = subject(device, port.number);
    let mut served = match all {
        Ok(all) => inventory::served_by(device, all),
        Err(error) => return Finding::bad(error.to_string(), "ip address show").about(subject),
    };
    served.retain(|interface| interface.device.port() == port.number);
    served.sort_by_key(|interface| (is_link_local(interface.address), interface.address.is_ipv6()));
    let list = served.iter().map(|interface| ip_with_zone(interface.address)).collect::<Vec<_>>().join(", ");
    let add = match (&port.interface, port.attributes.link_layer) {
        (None, LinkLayer::InfiniBand) => {
            "sudo modprobe ib_ipoib   # then give the new interface an address".into()
        }
        (name, _) => {
            format!("sudo ip address add ADDRESS/PREFIX dev {}", name.as_deref().unwrap_or("INTERFACE"))
        }
    };
    match served.first().map(|best| LocalAddress { subject: subject.clone(), address: best.address }) {
        Some(best) if is_link_local(best.address) => {
            Finding::bad(format!("only a link-local address, {list}"), add).tolerable(best)
        }
        Some(best) => Finding::good(best, list),
        None => Finding::bad("no IP address in this network namespace", add).in_container(SHARE_NETWORK),
    }
    .about(subject)
}

pub fn loopback(LocalAddress { subject, address }: &LocalAddress) -> Finding {
    let ip = ip_with_zone(*address);
    match ping_self(*address) {
        Ok(time) => {
            Finding::good((), format!("connected to {ip} and exchanged data in {}", units::time(time)))
        }
        Err(failure) if failure.exit == Exit::Host => {
            Finding::bad(failure.message, "ulimit -l -n   # and raise the one that is low")
        }
        Err(failure) => Finding::bad(
            failure.message,
            "sudo ip link set lo up; sudo nft list ruleset   # RoCE needs UDP port 4791, and iWARP needs TCP",
        ),
    }
    .about(subject)
}

/// A round of `ucma ping`, which sends, reads and writes. Gives the time of connecting and of that round.
fn ping_self(address: SocketAddr) -> Result<Duration> {
    const SIZE: usize = 4096;
    let config = protocol::configure(Config::new().connect_timeout(TIMEOUT).io_timeout(TIMEOUT));
    let listener = Listener::bind_with(address, &config)?;
    let ping = || -> Result<Duration> {
        // From the same address, so that nothing leaves this host.
        let connection =
            Connection::connect_with(listener.local_addr(), &config.clone().local_addr(address))?;
        let round = protocol::Pinger::new(&connection, SIZE)?.round(1)?;
        connection.close()?;
        Ok(round + connection.setup_times().map_or(Duration::ZERO, |times| times.total()))
    };
    thread::scope(|scope| {
        let answer = || protocol::answer(&listener.accept()?, SIZE, &mut 0);
        let server = thread::Builder::new().spawn_scoped(scope, answer)?;
        let outcome = ping();
        listener.shutdown();
        match server.join() {
            // The client saw only a rejection or a disconnect.
            Ok(Err(cause @ Failure { exit: Exit::Host, .. })) => Err(cause),
            _ => outcome,
        }
    })
}

/// One finding for each of the host's addresses.
pub fn routes(host: &Endpoint, wanted_device: Option<&str>) -> Vec<Finding> {
    match host.look_up(0) {
        Ok(addresses) => {
            addresses.into_iter().map(|peer| route(peer, wanted_device).about(ip_with_zone(peer))).collect()
        }
        Err(failure) => {
            let fix = format!("echo 'ADDRESS {}' | sudo tee -a /etc/hosts", host.host());
            vec![Finding::bad(failure.message, fix).blaming(failure.exit).about(host.host())]
        }
    }
}

fn route(peer: SocketAddr, wanted_device: Option<&str>) -> Finding {
    let ip = peer.ip();
    let add_route = format!("sudo ip route add {ip} dev INTERFACE");
    let way = resolve(peer).and_then(|id| Ok((id.local_addr()?, id.device()?)));
    let (source, port) = match way {
        Ok(way) => way,
        Err(error) => {
            let (detail, exit) = (error.to_string(), Failure::from(error.clone()).exit);
            return match error.kind() {
                ErrorKind::NoDevice => {
                    Finding::bad(detail, "ucma devices   # on that host, for its RDMA address")
                }
                _ if error.raw_os_error() == Some(nix::libc::ENETUNREACH) => {
                    Finding::bad(detail, add_route).in_container(SHARE_NETWORK)
                }
                _ => Finding::bad(
                    detail,
                    format!("ip route get {ip}; ip neighbour   # and run `ucma doctor` there"),
                ),
            }
            .blaming(exit);
        }
    };
    let source = source.as_socket_addr().map_or_else(|| source.to_string(), ip_with_zone);
    match Device::open(port) {
        Ok(device) if wanted_device.is_some_and(|wanted| wanted != device.name()) => {
            Finding::bad(format!("it goes through another device, {}", device.name()), add_route)
        }
        Ok(device) => Finding::good((), format!("from {source} through {}", subject(&device, port.port()))),
        Err(error) => Finding::bad(format!("from {source}, but {error}"), "ucma devices"),
    }
}

/// Asks only the next hop for its link-layer address, or on InfiniBand, the subnet administrator for a path.
fn resolve(peer: SocketAddr) -> ucma::Result<Identifier> {
    let channel = EventChannel::open()?;
    let resolve_addr = |timeout| {
        let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, peer, timeout)?;
        channel.next_timeout(TIMEOUT)?.require(EventKind::AddressResolved).map(|_| id)
    };
    // The kernel can miss a neighbour's quick answer, which a second try finds in its table.
    let id = resolve_addr(TIMEOUT / 10).or_else(|_| resolve_addr(TIMEOUT / 2))?;
    id.resolve_route(TIMEOUT / 2)?;
    channel.next_timeout(TIMEOUT)?.require(EventKind::RouteResolved)?;
    Ok(id)
}
