//! Options, port spaces and path records, each checked by its effect.

use std::net::IpAddr;
use std::time::Duration;

use testkit::{Fabric, PATIENCE, on_both, on_iwarp, on_roce};
use ucma::ErrorKind;
use ucma::cm::{EventKind, Params, PathRecord, PortSpace, QpState, QpType};
use ucma::verbs::Work;

use crate::pair::{Dialling, Pair};
use crate::support::*;

on_both!(reuse_shares_a_bind_and_never_a_listen);
on_roce!(
    timeouts_retries_and_service_reach_both_queue_pairs,
    a_server_sends_with_its_own_type_of_service,
    a_sender_gives_up_after_its_peers_retry_count,
    a_path_can_be_read_and_given,
    port_spaces_are_separate,
    the_infiniband_space_takes_each_queue_pair_type,
    the_ipoib_space_needs_an_infiniband_interface,
);
on_iwarp!(options_without_effect_are_harmless);

fn reuse_shares_a_bind_and_never_a_listen(fabric: Fabric) {
    let channel = channel();
    let [first, second, selfish] = [true, true, false].map(|reuse| {
        let id = channel.create_id(PortSpace::Tcp).unwrap();
        id.set_reuse_address(reuse).unwrap();
        id
    });
    first.bind(fabric.v4(0)).unwrap();
    let address = first.local_addr().unwrap();
    second.bind(address).unwrap();
    assert_fails(selfish.bind(address), ErrorKind::AddrInUse, &[]);
    assert_fails(first.listen(1), ErrorKind::AddrInUse, &["address in use", &address.to_string()]);
    drop(second);
    first.listen(1).unwrap();
}

fn timeouts_retries_and_service_reach_both_queue_pairs(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let channel = channel();
    let id = resolved(&channel, PortSpace::Tcp, server.address);
    assert_fails(id.set_ack_timeout(32), ErrorKind::InvalidInput, &["32", "31"]);
    id.set_ack_timeout(20).unwrap();
    id.set_type_of_service(0x68).unwrap();
    route(&channel, &id);

    let offer = Params::new().retry_count(5).rnr_retry_count(3).flow_control(false);
    let dialling = Dialling::new(Client { channel, id }, offer.rnr_delay(Duration::from_micros(640)));
    let request = server.request();
    let offered = request.peer_params();
    assert_eq!((offered.retry_count, offered.rnr_retry_count, offered.flow_control), (5, 3, false));
    assert_eq!(offered.qp_number, dialling.queues.qp.number());
    request.id().device().unwrap();
    request.id().set_ack_timeout(21).unwrap();

    let answer = Params::new().rnr_retry_count(200).rnr_delay(Duration::from_micros(10));
    let pair = Pair::accept(&server.channel, request, dialling, answer);
    pair.exchange();
    let [client, child] = [&pair.client, &pair.server].map(|end| {
        let actual = end.queues.qp.query().unwrap();
        assert_eq!((actual.retry_cnt, actual.address.grh.traffic_class), (5, 0x68));
        (actual.timeout, actual.rnr_retry, actual.min_rnr_timer)
    });
    assert_eq!((client, child), ((20, 7, 12), (21, 3, 1)));
}

fn a_server_sends_with_its_own_type_of_service(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    server.listener.set_type_of_service(0x68).unwrap();
    for (of_request, expected) in [(None, 0x68), (Some(0x20), 0x20)] {
        let dialling = Dialling::new(Client::new(server.address), Params::new());
        let request = server.request();
        if let Some(value) = of_request {
            request.id().set_type_of_service(value).unwrap();
        }
        let for_manual_use = request.id().qp_attributes(QpState::ReadyToReceive).unwrap();
        assert_eq!(for_manual_use.address.grh.traffic_class, expected);

        let pair = Pair::accept(&server.channel, request, dialling, Params::new());
        pair.exchange();
        let ends = [&pair.client, &pair.server];
        assert_eq!(ends.map(|end| end.queues.qp.query().unwrap().address.grh.traffic_class), [0, expected]);
    }
}

fn a_sender_gives_up_after_its_peers_retry_count(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let impatient = Params::new().rnr_retry_count(1).rnr_delay(Duration::from_millis(1));
    let pair = Pair::join(&server, Client::new(server.address), Params::new(), impatient);
    let sender = &pair.client.queues;
    sender.send(b"one");
    sender.send(b"two");
    const IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    assert_eq!(sender.attempt(Work::send(sender.buffer(b"three"))).raw_status(), IBV_WC_RNR_RETRY_EXC_ERR);
}

fn a_path_can_be_read_and_given(fabric: Fabric) {
    let gid = |address: ucma::Address| match address.as_socket_addr().unwrap().ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let server = Server::new(fabric.v4(0));
    let scout = Client::new(server.address).id;
    let [path] = scout.paths().unwrap()[..] else { panic!("not one path") };
    assert_eq!(path.source_gid(), gid(scout.local_addr().unwrap()));
    assert_eq!((path.destination_gid(), path.pkey()), (gid(server.address.into()), 0xffff));
    assert!(path.mtu() >= Some(1024));

    const MTU: usize = 54;
    let mut bytes = path.to_bytes();
    bytes[MTU] = 2;
    let narrow = PathRecord::from_bytes(bytes);
    let channel = channel();
    let id = resolved(&channel, PortSpace::Tcp, server.address);
    assert_eq!(id.paths().unwrap(), []);
    id.set_path(&narrow).unwrap();
    expect(&channel, EventKind::RouteResolved);

    let pair = Pair::join(&server, Client { channel, id }, Params::new(), Params::new());
    pair.exchange();
    for end in [&pair.client, &pair.server] {
        assert_eq!(end.id.paths().unwrap()[0].mtu(), Some(512));
        assert_eq!(end.queues.qp.query().unwrap().path_mtu, 2);
    }
}

fn options_without_effect_are_harmless(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let client = Client::new(server.address);
    client.id.set_ack_timeout(20).unwrap();
    client.id.set_type_of_service(0x68).unwrap();
    let offer = Params::new().retry_count(1).ece(ucma::cm::Ece::new(1, 1)).rnr_delay(Duration::MAX);
    let pair = Pair::join(&server, client, offer, offer);
    pair.server.id.notify_established().unwrap();
    assert_eq!(pair.response.peer_params().unwrap().ece, None);
    assert_eq!(pair.client.id.paths().unwrap(), []);
    pair.exchange();
}

fn port_spaces_are_separate(fabric: Fabric) {
    let tcp = Server::new(fabric.v4(0));
    let [udp, infiniband] =
        [PortSpace::Udp, PortSpace::InfiniBand].map(|it| Server::in_space(it, tcp.address));

    let client = Client::in_space(PortSpace::InfiniBand, tcp.address);
    Pair::join(&infiniband, client, Params::new(), Params::new()).exchange();
    assert_no_event(&tcp.channel);
    assert_no_event(&udp.channel);

    let outcome = tcp.channel.id_builder(PortSpace::Tcp).qp_type(QpType::UnreliableDatagram).create();
    assert_fails(outcome, ErrorKind::InvalidInput, &["PortSpace::InfiniBand"]);
}

fn the_infiniband_space_takes_each_queue_pair_type(fabric: Fabric) {
    use QpType::*;
    for (active, passive) in [
        (UnreliableConnection, UnreliableConnection),
        (XrcSend, XrcReceive),
        (UnreliableDatagram, UnreliableDatagram),
    ] {
        let (channel, server_channel) = (channel(), channel());
        let listener = server_channel.id_builder(PortSpace::InfiniBand).qp_type(passive).create().unwrap();
        let server = Server::listening(server_channel, listener, fabric.v4(0));
        let builder = channel.id_builder(PortSpace::InfiniBand).qp_type(active);
        let id = builder.resolve_addr(None, server.address, PATIENCE).unwrap();
        expect(&channel, EventKind::AddressResolved);
        route(&channel, &id);
        id.connect_manual(phantom_qp(), &Params::new().private_data(b"hello")).unwrap();

        let request = server.request();
        assert_eq!((request.id().qp_type(), unpadded(request.private_data())), (passive, &b"hello"[..]));
        let _child = request.accept_manual(phantom_qp(), &Params::new()).unwrap();
        if active == UnreliableDatagram {
            assert!(expect(&channel, EventKind::Established).destination().is_some());
        } else {
            expect(&channel, EventKind::ConnectResponse);
            id.establish_manual().unwrap();
            expect(&server.channel, EventKind::Established);
        }
    }
}

fn the_ipoib_space_needs_an_infiniband_interface(fabric: Fabric) {
    let channel = channel();
    let id = channel.create_id(PortSpace::IpOverIb).unwrap();
    assert_eq!(id.qp_type(), QpType::UnreliableDatagram);
    let words = ["InfiniBand interface", "PortSpace::Udp"];
    assert_fails(id.bind(fabric.v4(0)), ErrorKind::Unsupported, &words);
    id.resolve_addr(None, fabric.v4(7), PATIENCE).unwrap();
    assert_says(&expect_failure(&channel, EventKind::AddressError), ErrorKind::Unsupported, &words);
}
