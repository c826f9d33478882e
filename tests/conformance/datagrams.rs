//! Service lookup and multicast.

use std::net::SocketAddr;

use testkit::{Fabric, PATIENCE, ScratchDevice, eventually, free_port, on_iwarp, on_roce, shell};
use ucma::ErrorKind;
use ucma::cm::{Destination, EventChannel, EventKind, Identifier, Membership, Params, PortSpace};
use ucma::verbs::{AddressHandle, GRH_LEN, Work};

use crate::pair::{Queues, complete};
use crate::support::*;

on_roce!(a_lookup_leads_to_an_exchange, a_lookup_is_refused_or_rejected);
on_roce!(guest: members_get_what_a_send_only_member_sends, a_left_group_raises_no_event, a_join_without_a_source_fails);
on_iwarp!(guest: multicast_is_unsupported);

const GROUP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(239, 1, 2, 3)), 0);

fn send(queues: &Queues, to: &Destination, bytes: &[u8]) {
    let path = AddressHandle::new(queues.pd(), &to.address).unwrap();
    queues.run(Work::send_to(queues.buffer(bytes), &path, to.qp_number, to.qkey));
}

fn a_lookup_leads_to_an_exchange(fabric: Fabric) {
    let data = pattern(256);
    let with = |length: usize| Params::new().private_data(&data[..length]);
    let server = Server::in_space(PortSpace::Udp, fabric.v4(0));
    let mut service = Queues::new(&server.listener);

    // One queue pair answers every lookup.
    for _ in 0..2 {
        let client = Client::in_space(PortSpace::Udp, server.address);
        let mut queues = Queues::new(&client.id);
        assert_fails(client.id.connect(&mut queues, &with(181)), ErrorKind::TooLarge, &["181", "180"]);
        assert_fails(client.id.set_ack_timeout(1), ErrorKind::InvalidState, &["reliable connection"]);
        client.id.connect(&mut queues, &with(180)).unwrap();

        let request = server.request();
        assert_eq!(request.private_data(), &data[..180]);
        let failure = request.accept(&mut service, &with(137)).unwrap_err();
        assert_says(failure.error(), ErrorKind::TooLarge, &["137", "136"]);
        let child = failure.into_request().unwrap().accept(&mut service, &with(136)).unwrap();

        let found = expect(&client.channel, EventKind::Established);
        assert_eq!((found.private_data(), found.peer_params()), (&data[..136], None));
        let destination = found.destination().unwrap();
        assert_eq!((destination.qp_number, destination.qkey), (service.qp.number(), 0x0123_4567));

        send(&queues, &destination, b"question");
        let received = complete(service.qp.receive_cq());
        assert_eq!(&received.buffer().unwrap()[GRH_LEN..], b"question");
        let back = AddressHandle::for_reply(service.pd(), child.device().unwrap().port(), &received).unwrap();
        let reply = service.buffer(b"answer");
        service.run(Work::send_to(reply, &back, received.source_qp_number(), destination.qkey));
        assert_eq!(&queues.receive()[GRH_LEN..], b"answer");
    }
    assert_no_event(&server.channel);
}

fn a_lookup_is_refused_or_rejected(fabric: Fabric) {
    let look_up = |address| {
        let client = Client::in_space(PortSpace::Udp, address);
        client.id.connect_manual(0, &Params::new()).unwrap();
        client
    };
    let failure = |client: Client| expect_failure(&client.channel, EventKind::Unreachable);
    let nowhere = fabric.v4(free_port());
    assert_says(&failure(look_up(nowhere)), ErrorKind::ConnectionRefused, &["refused", &nowhere.to_string()]);

    let server = Server::in_space(PortSpace::Udp, fabric.v4(0));
    let client = look_up(server.address);
    server.request().reject(b"busy").unwrap();
    assert_says(&failure(client), ErrorKind::Rejected, &["rejected by the peer", "\"busy\""]);

    let client = look_up(server.address);
    drop(server.request());
    assert_says(&failure(client), ErrorKind::Rejected, &["rejected by the peer"]);
}

fn bound(channel: &EventChannel, fabric: Fabric) -> Identifier {
    let id = channel.create_id(PortSpace::Udp).unwrap();
    id.bind(fabric.v4(0)).unwrap();
    id
}

fn members_get_what_a_send_only_member_sends(fabric: Fabric) {
    let channel = channel();
    let join = |fabric, membership| {
        let id = bound(&channel, fabric);
        let queues = Queues::new(&id);
        id.join_multicast(GROUP, membership).unwrap();
        let joined = expect(&channel, EventKind::MulticastJoined);
        assert_eq!((joined.key(), joined.group()), (id.key(), Some(GROUP.into())));
        (id, queues, joined.destination().unwrap())
    };
    let is_subscribed =
        |fabric: Fabric| shell(&format!("ip maddress show {}", fabric.interface.name)).contains("239.1.2.3");

    let (_sender, sending, group) = join(Fabric::roce_peer(), Membership::SendOnly);
    assert_eq!(group.qp_number, 0xff_ffff);
    let [(first, leaving, _), (second, staying, _)] = [(); 2].map(|()| join(fabric, Membership::Full));
    assert!(is_subscribed(fabric) && !is_subscribed(Fabric::roce_peer()));
    leaving.qp.attach_multicast(&group).unwrap();
    staying.qp.attach_multicast(&group).unwrap();
    send(&sending, &group, b"to both");
    assert_eq!(&leaving.receive()[GRH_LEN..], b"to both");
    assert_eq!(&staying.receive()[GRH_LEN..], b"to both");

    leaving.qp.detach_multicast(&group).unwrap();
    first.leave_multicast(GROUP).unwrap();
    send(&sending, &group, b"to one");
    assert_eq!(&staying.receive()[GRH_LEN..], b"to one");
    assert!(leaving.qp.receive_cq().poll().unwrap().is_none());

    drop(second);
    eventually("the dropped id has left", || !is_subscribed(fabric));
}

fn a_left_group_raises_no_event(fabric: Fabric) {
    let channel = channel();
    let id = bound(&channel, fabric);
    let other = SocketAddr::from(([239, 1, 2, 4], 0));
    id.join_multicast(GROUP, Membership::Full).unwrap();
    let mut batch = ucma::cm::Events::new();
    channel.fetch(&mut batch, Some(PATIENCE)).unwrap();
    id.join_multicast(other, Membership::SendOnly).unwrap();
    wait_readable(&channel);

    id.leave_multicast(GROUP).unwrap();
    id.leave_multicast(other).unwrap();
    assert!(batch.next().is_none());
    assert_no_event(&channel);
    assert_fails(id.leave_multicast(GROUP), ErrorKind::InvalidInput, &["not joined", "239.1.2.3"]);

    let v6: SocketAddr = "[ff0e::1]:0".parse().unwrap();
    assert_fails(id.join_multicast(v6, Membership::Full), ErrorKind::Unsupported, &["IPv4 group"]);
    let unbound = channel.create_id(PortSpace::Udp).unwrap();
    assert_fails(unbound.join_multicast(GROUP, Membership::Full), ErrorKind::InvalidState, &["a device"]);
}

fn a_join_without_a_source_fails(fabric: Fabric) {
    let scratch = ScratchDevice::new(fabric.transport);
    let (channel, fabric) = (channel(), scratch.fabric());
    let id = bound(&channel, fabric);
    shell(&format!("ip -4 address flush dev {}", fabric.interface.name));
    let probe = || channel.create_id(PortSpace::Udp).unwrap();
    let device = ucma::verbs::Device::open_by_name(fabric.device).unwrap();
    eventually("its GID is gone", || device.gids(1).unwrap().iter().all(|(_, gid)| gid[..10] != [0; 10]));
    assert_fails(probe().bind(fabric.v4(0)), ErrorKind::AddrNotAvailable, &[]);

    id.join_multicast(GROUP, Membership::Full).unwrap();
    let event = expect(&channel, EventKind::MulticastError);
    assert_eq!((event.group(), event.destination()), (Some(GROUP.into()), None));
    assert_says(&event.error().unwrap(), ErrorKind::AddrNotAvailable, &["239.1.2.3", "local address"]);
}

fn multicast_is_unsupported(fabric: Fabric) {
    let id = bound(&channel(), fabric);
    assert_fails(id.join_multicast(GROUP, Membership::Full), ErrorKind::Unsupported, &["iWARP"]);
}
