//! Binding, listening and resolving, and what their failures say.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use testkit::{Fabric, Interface, PATIENCE, in_guest, on_both, on_iwarp, on_roce, shell};
use ucma::cm::{EventKind, Identifier, Params, PortSpace, Transport, interfaces};
use ucma::verbs::Device;
use ucma::{Address, ErrorKind};

use crate::pair::Pair;
use crate::support::*;

on_both!(both_ends_learn_their_addresses_and_device, a_taken_port_is_address_in_use);
on_both!(guest: ipv6_connects, a_wildcard_listener_serves_both_families_unless_told);
on_roce!(guest: link_local_addresses_need_a_zone, loopback_names_the_interface_to_use, infiniband_addresses_bind_and_resolve);
on_iwarp!(a_tcp_socket_holds_the_port_too);
in_guest!(
    an_interface_without_a_device_is_named,
    a_silent_or_unroutable_host_is_unreachable,
    interfaces_are_listed
);

fn new_id() -> Identifier {
    channel().create_id(PortSpace::Tcp).unwrap()
}

fn check_connection(fabric: Fabric, address: SocketAddr) {
    let server = Server::new(address);
    assert_eq!(server.address.ip(), address.ip());
    assert_ne!(server.address.port(), 0);
    let pair = Pair::to(&server);
    pair.exchange();

    let (client, child) = (&pair.client.id, &pair.server.id);
    assert_eq!(client.peer_addr().unwrap(), server.address);
    assert_eq!(child.local_addr().unwrap(), server.address);
    assert_eq!(child.peer_addr().unwrap(), client.local_addr().unwrap());

    let port = child.device().unwrap();
    let device = Device::open_by_name(fabric.device).unwrap();
    assert_eq!((port.index(), port.guid(), port.port()), (device.info().index(), device.info().guid(), 1));
    assert_eq!(server.listener.device().unwrap(), port);
    for id in [client, child, &server.listener] {
        assert_eq!(id.transport().unwrap() == Transport::Iwarp, fabric.is_iwarp());
    }
}

fn both_ends_learn_their_addresses_and_device(fabric: Fabric) {
    check_connection(fabric, fabric.v4(0));

    let unbound = new_id();
    unbound.listen(u32::MAX).unwrap();
    let local = unbound.local_addr().unwrap().as_socket_addr().unwrap();
    assert!(local.ip().is_unspecified() && local.port() != 0, "{local}");
    assert_fails(unbound.device(), ErrorKind::InvalidState, &["is listening"]);
}

fn ipv6_connects(fabric: Fabric) {
    check_connection(fabric, fabric.v6(0));
}

fn a_wildcard_listener_serves_both_families_unless_told(fabric: Fabric) {
    let listen = |only_v6| {
        let channel = channel();
        let listener = channel.create_id(PortSpace::Tcp).unwrap();
        listener.set_only_v6(only_v6).unwrap();
        Server::listening(channel, listener, (Ipv6Addr::UNSPECIFIED, 0).into())
    };
    let (both, only_v6) = (listen(false), listen(true));
    let reachable = [
        (&both, fabric.v4(both.address.port())),
        (&both, fabric.v6(both.address.port())),
        (&only_v6, fabric.v6(only_v6.address.port())),
    ];
    let mut pairs = Vec::new();
    // Soft-iWARP resets an IPv4 client of `::`.
    for (server, address) in reachable.into_iter().skip(fabric.is_iwarp().into()) {
        let pair = Pair::join(server, Client::new(address), Params::new(), Params::new());
        assert_eq!(pair.server.id.local_addr().unwrap().port(), address.port());
        pair.exchange();
        pairs.push(pair);
    }

    let client = Client::new(fabric.v4(only_v6.address.port()));
    let error = crate::pair::Dialling::new(client, Params::new()).failure();
    // RoCE finds a listener on the port, and then rejects as an application would.
    let expected = if fabric.is_iwarp() { ErrorKind::ConnectionRefused } else { ErrorKind::Rejected };
    assert_says(&error, expected, &[]);
    assert_no_event(&only_v6.channel);
}

fn link_local_addresses_need_a_zone(fabric: Fabric) {
    let is_link_local = |address: &SocketAddr| matches!(address, SocketAddr::V6(v6) if v6.scope_id() != 0);
    let of_fabric = interfaces().unwrap().into_iter().filter(|found| found.name == fabric.interface.name);
    let ip = of_fabric.map(|found| found.address).find(is_link_local).unwrap().ip();

    assert_fails(new_id().bind((ip, 0)), ErrorKind::InvalidInput, &["link-local", "zone"]);

    let zoned: Address = format!("[{ip}%{}]:0", fabric.interface.name).parse().unwrap();
    let id = new_id();
    id.bind(zoned).unwrap();
    assert_eq!(Device::open(id.device().unwrap()).unwrap().name(), fabric.device);
}

fn a_taken_port_is_address_in_use(fabric: Fabric) {
    let any = |port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
    let (specific, wildcard) = (Server::new(fabric.v4(0)), Server::new(any(0)));
    for port in [specific.address.port(), wildcard.address.port()] {
        for address in [fabric.v4(port), any(port)] {
            let error = new_id().bind(address).unwrap_err();
            assert_says(&error, ErrorKind::AddrInUse, &["address in use", &address.to_string()]);
            assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::AddrInUse);
        }
    }
    let outcome = new_id().resolve_addr(Some(specific.address.into()), fabric.v4(7), PATIENCE);
    assert_fails(outcome, ErrorKind::AddrInUse, &["address in use"]);
}

fn a_tcp_socket_holds_the_port_too(fabric: Fabric) {
    let socket = TcpListener::bind(fabric.v4(0)).unwrap();
    let address = socket.local_addr().unwrap();
    let id = new_id();
    id.bind(address).unwrap();
    assert_fails(id.listen(1), ErrorKind::AddrInUse, &["address in use", "TCP", &address.to_string()]);
}

/// Why no route to `peer` comes about, whichever step finds that out.
fn failure_towards(peer: impl Into<Address>, timeout: Duration) -> ucma::Error {
    let channel = channel();
    let attempt = || {
        let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, peer, timeout)?;
        channel.next_timeout(PATIENCE)?.require(EventKind::AddressResolved)?;
        id.resolve_route(timeout)?;
        channel.next_timeout(PATIENCE)?.require(EventKind::RouteResolved)
    };
    attempt().unwrap_err()
}

fn loopback_names_the_interface_to_use(fabric: Fabric) {
    for (loopback, usable) in [("127.0.0.1:7", fabric.v4(0)), ("[::1]:7", fabric.v6(0))] {
        let error = failure_towards(loopback.parse::<Address>().unwrap(), PATIENCE);
        let advice = format!("{} ({})", usable.ip(), fabric.interface.name);
        assert_says(&error, ErrorKind::NoDevice, &[loopback, "interface lo", &advice]);
    }
}

fn an_interface_without_a_device_is_named() {
    let (plain, roce) = (Interface::without_rdma(), Fabric::roce());
    let named = format!("interface {}", plain.name);
    for (address, usable) in [(plain.v4(7471), roce.v4(0)), (plain.v6(7471), roce.v6(0))] {
        let words = [&named, "no RDMA device", &usable.ip().to_string()];
        assert_fails(new_id().bind(address), ErrorKind::NoDevice, &words);
        assert_says(&failure_towards(address, PATIENCE), ErrorKind::NoDevice, &words);
    }
    let behind_it = SocketAddr::from(([203, 0, 113, 77], 7471));
    assert_says(&failure_towards(behind_it, PATIENCE), ErrorKind::NoDevice, &[&named, "route"]);
    assert_fails(new_id().bind(behind_it), ErrorKind::AddrNotAvailable, &["not an address of this host"]);
}

fn a_silent_or_unroutable_host_is_unreachable() {
    assert_eq!(shell("ip route show default"), "");
    let unroutable = SocketAddr::from(([198, 19, 0, 1], 7));
    assert_says(&failure_towards(unroutable, PATIENCE), ErrorKind::Unreachable, &["no route", "198.19.0.1"]);

    let channel = channel();
    let id = channel.create_id(PortSpace::Tcp).unwrap();
    for (host, timeout) in [(77, Duration::from_millis(20)), (78, Duration::ZERO)] {
        let silent = SocketAddr::from(([192, 0, 2, host], 7));
        id.resolve_addr(None, silent, timeout).unwrap();
        let error = expect_failure(&channel, EventKind::AddressError);
        assert_says(&error, ErrorKind::Unreachable, &["no host answers", &silent.to_string()]);
    }
    let peer = Fabric::roce().v4(7);
    id.resolve_addr(None, peer, PATIENCE).unwrap();
    expect(&channel, EventKind::AddressResolved);
    assert_eq!(id.peer_addr().unwrap(), peer);
}

fn interfaces_are_listed() {
    let all = interfaces().unwrap();
    for fabric in [Fabric::roce(), Fabric::roce_peer(), Fabric::iwarp()] {
        for address in [fabric.v4(0), fabric.v6(0)] {
            let found = all.iter().find(|found| found.address == address).unwrap();
            assert_eq!(found.name, fabric.interface.name);
            assert_eq!(found.transport == Transport::Iwarp, fabric.is_iwarp());
            assert_eq!(Device::open(found.device).unwrap().name(), fabric.device);
        }
    }
    assert!(all.iter().all(|found| !["lo", Interface::without_rdma().name].contains(&&*found.name)));
}

/// On RoCE the kernel takes these addresses as far as the route, for which it wants an interface.
fn infiniband_addresses_bind_and_resolve(fabric: Fabric) {
    let service = u64::from(PortSpace::InfiniBand.as_raw()) << 16 | 7471;
    let channel = channel();
    let wildcard = Address::infiniband([0; 16], 0xffff, service);
    let listener = channel.create_id(PortSpace::InfiniBand).unwrap();
    listener.bind(wildcard).unwrap();
    listener.listen(1).unwrap();
    assert_eq!(listener.local_addr().unwrap(), wildcard);
    let second = channel.create_id(PortSpace::InfiniBand).unwrap();
    assert_fails(second.bind(wildcard), ErrorKind::AddrInUse, &["address in use"]);

    let std::net::IpAddr::V4(ip) = fabric.v4(0).ip() else { unreachable!() };
    let peer = Address::infiniband(ip.to_ipv6_mapped().octets(), 0xffff, service);
    let id = resolved(&channel, PortSpace::InfiniBand, peer);
    assert_eq!(id.peer_addr().unwrap(), peer);
    assert_eq!(id.local_addr().unwrap().as_infiniband().unwrap().0, ip.to_ipv6_mapped().octets());
    assert_eq!(Device::open(id.device().unwrap()).unwrap().name(), fabric.device);
    let overwritten = ucma::cm::Params::new().private_data(b"hello");
    assert_fails(id.connect_manual(17, &overwritten), ErrorKind::InvalidInput, &["first byte"]);
    assert_fails(id.resolve_route(PATIENCE), ErrorKind::NoDevice, &["RoCE", "IP address"]);
}

testkit::in_guest!(the_error_of_an_event_asks_the_kernel_nothing);

fn the_error_of_an_event_asks_the_kernel_nothing() {
    let writes = || {
        let counters = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find(|line| line.starts_with("syscw")).unwrap().to_owned()
    };
    let channel = channel();
    let peer = testkit::Interface::without_rdma().v4(7);
    let _id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, peer, PATIENCE).unwrap();
    let event = expect(&channel, EventKind::AddressError);

    let before = writes();
    let error = event.error().unwrap();
    assert_eq!((error.kind(), writes()), (ErrorKind::NoDevice, before.clone()));
    assert_says(&error, ErrorKind::NoDevice, &["plain0", "use an address"]);
    assert_ne!(writes(), before, "the counter does not see commands");
}
