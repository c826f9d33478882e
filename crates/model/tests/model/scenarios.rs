//! The same steps on the model and on the real kernel, so that the model cannot drift.

use std::net::Ipv4Addr;

use testkit::{PATIENCE, eventually};
use ucma::cm::EventKind::*;
use ucma::cm::PortSpace::{Tcp, Udp};
use ucma::cm::{Events, Membership, Params, QpState};
use ucma::{ErrorKind, internal};
use ucma_model::{PaperQp, handle};

use crate::world::*;

/// Makes the tests `name::model` and `name::guest` of each scenario.
macro_rules! scenarios {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn model() {
                super::World::on_model(super::$name);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn guest() {
                super::World::on_kernel(super::$name);
            }
        }
    )+};
}

scenarios!(handles_and_ports, handshakes, orphans, backlog, migration, datagrams, device_removal);

fn handles_and_ports(world: &World) {
    a_freed_handle_returns_at_once_and_inherits_no_event(world);
    a_port_is_taken_until_its_id_is_dropped(world);
}

fn handshakes(world: &World) {
    the_end_that_disconnects_hears_of_it_once_the_other_answers(world);
    dropping_an_end_disconnects_the_other(world);
    a_rejection_carries_its_reason_and_data(world);
    a_child_is_silent_until_it_is_accepted(world);
    a_client_that_leaves_after_the_response_rejects_it(world);
    a_response_can_be_stale(world);
    early_data_establishes_the_connection_once(world);
}

fn orphans(world: &World) {
    a_listener_takes_its_unfetched_requests_along(world);
    a_fetched_request_outlives_its_listener(world);
    a_request_fetched_for_a_dropped_listener_is_rejected(world);
}

fn migration(world: &World) {
    queued_events_move_with_their_id_in_order(world);
    a_migrated_listener_finds_the_children_that_stayed_behind(world);
}

fn datagrams(world: &World) {
    a_lookup_ends_with_its_answer(world);
    leaving_a_group_discards_its_events(world);
}

fn a_freed_handle_returns_at_once_and_inherits_no_event(world: &World) {
    let (channel, mut batch) = (world.channel(), Events::new());
    let old = channel.id_builder(Tcp).resolve_addr(None, world.address(1), RESOLVE_TIMEOUT).unwrap();
    channel.fetch(&mut batch, Some(PATIENCE)).unwrap();
    let (old_handle, old_key) = (handle(&old), old.key());
    drop(old);
    let new = channel.create_id(Tcp).unwrap();
    assert_eq!(handle(&new), old_handle);
    assert_ne!(new.key(), old_key);
    assert_eq!(batch.count(), 0);
}

fn a_port_is_taken_until_its_id_is_dropped(world: &World) {
    let channel = world.channel();
    let (listener, address) = world.listen(&channel, Tcp, 0);
    let id = channel.create_id(Tcp).unwrap();
    assert_eq!(id.bind(address).unwrap_err().raw_os_error(), Some(libc::EADDRINUSE));
    let wildcard = (Ipv4Addr::UNSPECIFIED, address.port());
    assert_eq!(id.bind(wildcard).unwrap_err().raw_os_error(), Some(libc::EADDRNOTAVAIL));
    channel.create_id(Udp).unwrap().bind(address).unwrap();
    drop(listener);
    id.bind(address).unwrap();
}

fn the_end_that_disconnects_hears_of_it_once_the_other_answers(world: &World) {
    let (server, client) = world.connection();
    assert_eq!(server.id.peer_addr().unwrap(), client.id.local_addr().unwrap());
    client.id.disconnect_manual().unwrap();
    assert_eq!(expect(&server.channel, Disconnected).key(), server.id.key());
    world.settle();
    expect_nothing(&client.channel);
    server.id.disconnect_manual().unwrap();
    expect(&client.channel, Disconnected);
    world.pass_time();
    expect(&client.channel, TimewaitExit);
    expect(&server.channel, TimewaitExit);
}

fn dropping_an_end_disconnects_the_other(world: &World) {
    let (server, client) = world.connection();
    drop(server.id);
    expect(&client.channel, Disconnected);
}

fn a_rejection_carries_its_reason_and_data(world: &World) {
    let (server, client) = world.call(Tcp);
    let request = request(&server.channel);
    assert_eq!((&request.private_data()[..6], request.private_data().len()), (&b"hello\0"[..], 56));
    request.reject(b"busy").unwrap();
    let event = expect(&client.channel, Rejected);
    assert_eq!(
        (event.status(), &event.private_data()[..5], event.private_data().len()),
        (28, &b"busy\0"[..], 148)
    );

    let _unheard = dial(&client.channel, Tcp, world.address(9));
    assert_eq!(expect(&client.channel, Rejected).status(), 8);
}

fn a_child_is_silent_until_it_is_accepted(world: &World) {
    let (server, client) = world.call(Tcp);
    let request = request(&server.channel);
    request.id().qp_attributes(QpState::ReadyToReceive).unwrap();
    drop(client.id);
    world.settle();
    request.id().qp_attributes(QpState::ReadyToReceive).unwrap_err();
    let failure = request.accept_manual(1, &Params::new()).unwrap_err();
    assert_eq!(failure.error().kind(), ErrorKind::ConnectionAborted);
    expect_nothing(&server.channel);
}

fn a_client_that_leaves_after_the_response_rejects_it(world: &World) {
    let (server, client) = world.call(Tcp);
    let child = accept(request(&server.channel));
    assert_eq!(expect(&client.channel, ConnectResponse).private_data().len(), 196);
    drop(client.id);
    let event = expect(&server.channel, Rejected);
    assert_eq!((event.key(), event.status()), (child.key(), 28));
}

fn a_response_can_be_stale(world: &World) {
    let (server, client) = world.call(Tcp);
    drop(accept(request(&server.channel)));
    world.settle();
    expect(&client.channel, ConnectResponse);
    assert_eq!(client.id.establish(PaperQp::unique()).unwrap_err().kind(), ErrorKind::ConnectionAborted);
    assert_eq!(expect(&client.channel, Rejected).status(), 28);
}

fn early_data_establishes_the_connection_once(world: &World) {
    let (server, client) = world.call(Tcp);
    let child = accept(request(&server.channel));
    child.notify_established().unwrap();
    expect(&server.channel, Established);
    expect(&client.channel, ConnectResponse);
    client.id.establish(PaperQp::unique()).unwrap();
    world.settle();
    child.notify_established().unwrap();
    expect_nothing(&server.channel);
}

fn a_listener_takes_its_unfetched_requests_along(world: &World) {
    let (server, client) = world.call(Tcp);
    world.settle();
    drop(server.id);
    assert_eq!(expect(&client.channel, Rejected).status(), 28);
    expect_nothing(&server.channel);
}

fn a_fetched_request_outlives_its_listener(world: &World) {
    let (server, client) = world.call(Tcp);
    let request = request(&server.channel);
    let address = server.id.local_addr().unwrap();
    drop(server.id);
    server.channel.create_id(Tcp).unwrap().bind(address).unwrap();
    let _child = accept(request);
    expect(&client.channel, ConnectResponse);
}

fn a_request_fetched_for_a_dropped_listener_is_rejected(world: &World) {
    let ((server, client), mut batch) = (world.call(Tcp), Events::new());
    server.channel.fetch(&mut batch, Some(PATIENCE)).unwrap();
    drop(server.id);
    world.settle();
    expect_nothing(&client.channel);
    assert_eq!(batch.count(), 0);
    assert_eq!(expect(&client.channel, Rejected).status(), 28);
}

/// A full backlog drops a request in silence, and only unfetched requests fill it.
fn backlog(world: &World) {
    let (near, far) = (world.channel(), world.channel());
    let (_listener, address) = world.listen(&near, Tcp, 1);
    let clients = [dial(&far, Tcp, address), dial(&far, Tcp, address)];
    world.settle();
    let first = request(&near);
    assert_eq!(first.id().peer_addr().unwrap(), clients[0].local_addr().unwrap());
    world.pass_time();
    assert_eq!(request(&near).id().peer_addr().unwrap(), clients[1].local_addr().unwrap());
    assert_eq!(expect(&far, Rejected).key(), clients[1].key());
}

fn queued_events_move_with_their_id_in_order(world: &World) {
    let ((server, mut client), new) = (world.call(Tcp), world.channel());
    drop(accept(request(&server.channel)));
    world.settle();
    client.id.migrate(&new).unwrap();
    expect_nothing(&client.channel);
    assert_eq!([ConnectResponse, Rejected].map(|kind| expect(&new, kind).key()), [client.id.key(); 2]);
}

fn a_migrated_listener_finds_the_children_that_stayed_behind(world: &World) {
    let ((End { channel: old, id: mut listener }, client), new) = (world.call(Tcp), world.channel());
    world.settle();
    assert_eq!(listener.migrate(&new).unwrap_err().kind(), ErrorKind::InvalidState);
    internal::migrate(&mut listener, &new).unwrap();
    drop(old);
    let child = accept(request(&new));
    expect(&client.channel, ConnectResponse);
    client.id.establish(PaperQp::unique()).unwrap();
    assert_eq!(expect(&new, Established).key(), child.key());
}

fn a_lookup_ends_with_its_answer(world: &World) {
    let (server, client) = world.call(Udp);
    let _child = request(&server.channel).accept_manual(77, &Params::new()).unwrap();
    assert_eq!(expect(&client.channel, Established).destination().unwrap().qp_number, 77);
    expect_nothing(&server.channel);

    let _refused = dial(&client.channel, Udp, world.address(server.id.local_addr().unwrap().port()));
    drop(request(&server.channel));
    assert_eq!(expect(&client.channel, Unreachable).status(), 2);
    let _unheard = dial(&client.channel, Udp, world.address(9));
    assert_eq!(expect(&client.channel, Unreachable).status(), 1);
}

fn leaving_a_group_discards_its_events(world: &World) {
    let (channel, mut batch) = (world.channel(), Events::new());
    let [fetched, queued, kept] = [1, 2, 3].map(|last| ucma::Address::from(([239, 0, 0, last], 0)));
    let id = channel.create_id(Udp).unwrap();
    id.bind(world.address(0)).unwrap();
    id.join_multicast(fetched, Membership::Full).unwrap();
    channel.fetch(&mut batch, Some(PATIENCE)).unwrap();
    id.leave_multicast(fetched).unwrap();
    id.join_multicast(queued, Membership::Full).unwrap();
    id.join_multicast(kept, Membership::Full).unwrap();
    id.leave_multicast(queued).unwrap();
    assert_eq!(batch.count(), 0);
    let event = expect(&channel, MulticastJoined);
    assert_eq!((event.key(), event.group()), (id.key(), Some(kept)));
}

/// Ids with a device hear of it, apart from silent children. A wildcard listener carries on.
fn device_removal(world: &World) {
    let (channel, new) = (world.channel(), world.channel());
    let wildcard = channel.create_id(Tcp).unwrap();
    wildcard.listen(0).unwrap();
    let port = wildcard.local_addr().unwrap().port();
    let (server, client) = world.call(Tcp);
    let unanswered = request(&server.channel);

    // A child that stayed behind can no longer be moved after its listener.
    let mut moved = channel.create_id(Tcp).unwrap();
    moved.listen(0).unwrap();
    let _caller = dial(&world.channel(), Tcp, world.address(moved.local_addr().unwrap().port()));
    world.settle();
    internal::migrate(&mut moved, &new).unwrap();

    world.remove_device();
    assert_eq!(expect(&server.channel, DeviceRemoved).key(), server.id.key());
    // The client may first be rejected, as its server's end goes.
    while client.channel.next_timeout(PATIENCE).unwrap().kind() != DeviceRemoved {}
    let is_removed = |error: ucma::Error| error.kind() == ErrorKind::DeviceRemoved;
    assert!(is_removed(client.id.connect(PaperQp::unique(), &Params::new()).unwrap_err()));
    eventually("commands fail", || internal::query_route(unanswered.id(), |_| ()).is_err_and(is_removed));
    assert!(is_removed(unanswered.accept_manual(1, &Params::new()).unwrap_err().into()));
    expect_nothing(&server.channel);
    expect_nothing(&channel);

    let stranded = request(&new);
    let stranded_handle = handle(stranded.id());
    drop(stranded);
    let fresh: Vec<_> = (0..=stranded_handle).map(|_| channel.create_id(Tcp).unwrap()).collect();
    assert!(fresh.iter().any(|id| handle(id) == stranded_handle), "the child was leaked");

    world.add_device();
    let _client = dial(&world.channel(), Tcp, world.address(port));
    assert_eq!(request(&channel).listener(), wildcard.key());
}
