//! Datagram queue pairs, address handles and multicast.

use testkit::{Fabric, PATIENCE, Resources, on_roce};
use ucma::cm::{Destination, EventChannel, EventKind, Identifier, Membership, Params, PortSpace};
use ucma::verbs::{AddressHandle, Buffer, GRH_LEN, QueuePair, Work};
use ucma::{Address, ErrorKind, Result};

use crate::pair::{Host, Pair, assert_fails};

on_roce!(a_datagram_is_answered);
on_roce!(guest: a_group_is_heard_while_attached);

fn bound(fabric: Fabric, channel: &EventChannel) -> Result<Identifier> {
    let id = channel.create_id(PortSpace::Udp)?;
    id.bind(fabric.v4(0))?;
    Ok(id)
}

fn listening_qp(host: &Host, id: &Identifier) -> Result<QueuePair> {
    let qp = host.builder().datagram().build()?;
    id.prepare(&qp)?;
    for buffer in Buffer::many(&host.pd, 4, GRH_LEN + 8)? {
        qp.post_receive(0, buffer)?;
    }
    Ok(qp)
}

fn send(qp: &QueuePair, message: &[u8], to: &Destination) -> Result<()> {
    // The work must keep the handle alive.
    let path = AddressHandle::new(qp.protection_domain(), &to.address)?;
    Ok(qp.post(Work::send_to(message, &path, to.qp_number, to.qkey).unsignalled())?)
}

fn a_datagram_is_answered(fabric: Fabric) -> Result<()> {
    let channel = EventChannel::open()?;
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let (id, listener) = (bound(fabric, &channel)?, bound(fabric, &channel)?);
    let (client_qp, server_qp) = (listening_qp(&client, &id)?, listening_qp(&server, &listener)?);
    listener.listen(1)?;
    id.resolve_addr(None, listener.local_addr()?, PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::AddressResolved)?;
    id.resolve_route(PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::RouteResolved)?;
    id.connect(&client_qp, &Params::new())?;
    let request = channel.next_timeout(PATIENCE)?.into_request().unwrap();
    let _answered = request.accept_manual(server_qp.number(), &Params::new())?;
    let service = channel.next_timeout(PATIENCE)?.destination().unwrap();

    send(&client_qp, b"ping", &service)?;
    let question = server.next_ok();
    assert_eq!(&question.buffer().unwrap()[GRH_LEN..], b"ping");
    assert_eq!(question.source_qp_number(), client_qp.number());
    let back = AddressHandle::for_reply(&server.pd, listener.device()?.port(), &question)?;
    server_qp.post(Work::send_to(b"pong", &back, question.source_qp_number(), service.qkey))?;
    assert_eq!(&client.next_ok().buffer().unwrap()[GRH_LEN..], b"pong");

    let oversized = server.buffer(&vec![0; back.mtu() as usize + 1])?;
    assert_fails(server_qp.post(Work::send_to(oversized, &back, 1, 1)), ErrorKind::TooLarge, "one datagram");
    assert_fails(server_qp.post(Work::send(())), ErrorKind::InvalidInput, "send_to");
    assert_fails(
        client_qp.post(Work::send_to((), &back, 1, 1)),
        ErrorKind::InvalidInput,
        "another protection",
    );
    let connected = Pair::new(fabric)?;
    assert_fails(
        connected.client_qp.post(Work::send_to((), &back, 1, 1)),
        ErrorKind::InvalidInput,
        "its peer",
    );
    assert_fails(
        AddressHandle::for_reply(&server.pd, 1, &server.next_ok()),
        ErrorKind::InvalidInput,
        "datagram",
    );
    Ok(())
}

fn a_group_is_heard_while_attached(fabric: Fabric) -> Result<()> {
    let channel = EventChannel::open()?;
    let id = bound(fabric, &channel)?;
    id.join_multicast("239.1.2.3:0".parse::<Address>()?, Membership::Full)?;
    let group = channel.next_timeout(PATIENCE)?.destination().unwrap();
    let (stayer, leaver) = (Host::new(fabric)?, Host::new(fabric)?);
    let (staying, leaving) = (listening_qp(&stayer, &id)?, listening_qp(&leaver, &id)?);
    staying.attach_multicast(&group)?;
    leaving.attach_multicast(&group)?;

    let (sender, sender_id) = (Host::new(Fabric::roce_peer())?, bound(Fabric::roce_peer(), &channel)?);
    sender_id.join_multicast("239.1.2.3:0".parse::<Address>()?, Membership::SendOnly)?;
    let outbound = channel.next_timeout(PATIENCE)?.destination().unwrap();
    let sending = listening_qp(&sender, &sender_id)?;
    send(&sending, b"both", &outbound)?;
    for host in [&stayer, &leaver] {
        assert_eq!(&host.next_ok().buffer().unwrap()[GRH_LEN..], b"both");
    }
    leaving.detach_multicast(&group)?;
    assert_fails(leaving.detach_multicast(&group), ErrorKind::InvalidState, "not attached");
    send(&sending, b"one", &outbound)?;
    assert_eq!(&stayer.next_ok().buffer().unwrap()[GRH_LEN..], b"one");
    assert!(leaver.cq.poll()?.is_none());

    // The kernel would refuse to destroy the one that is still attached.
    drop((staying, leaving, sending));
    assert_eq!(Resources::current().qps, 0);
    Ok(())
}
