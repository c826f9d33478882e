//! Connecting, rejecting and disconnecting: the same code sees the same outcomes on every transport.

use std::io::{Read, Write};
use std::net::TcpListener;

use testkit::{Fabric, eventually, free_port, on_both, on_iwarp, on_roce};
use ucma::ErrorKind;
use ucma::cm::{self, Ece, EventKind, Params, QpAttributes, QpState, ReadDepths};

use crate::pair::{Dialling, End, Pair, Queues, complete};
use crate::support::*;

on_both!(
    private_data_is_carried_up_to_its_limit,
    nobody_listening_is_connection_refused,
    a_rejection_carries_its_data,
    either_end_can_disconnect,
    a_request_whose_client_left_is_gone,
    read_depths_are_clamped_to_the_device_and_the_peer,
    each_side_modifies_its_queue_pair_three_times_at_most,
    a_caller_can_move_the_queue_pair_itself,
);
on_roce!(
    an_abandoned_handshake_is_reported,
    timewait_ends_after_a_disconnect,
    notify_establishes_before_the_confirmation,
    vendor_options_are_agreed_or_rejected,
    a_duplicate_queue_pair_number_is_explained,
);
on_iwarp!(a_peer_that_is_not_iwarp_is_an_error);

fn too_large(error: &ucma::Error, limit: usize) {
    assert_says(error, ErrorKind::TooLarge, &[&format!("{} bytes", limit + 1), &format!("is {limit}")]);
}

fn private_data_is_carried_up_to_its_limit(fabric: Fabric) {
    let (offer, answer) = if fabric.is_iwarp() { (251, 251) } else { (56, 196) };
    let data = pattern(70_000);
    let with = |length: usize| Params::new().private_data(&data[..length]);
    let server = Server::new(fabric.v4(0));

    let client = Client::new(server.address);
    let mut queues = Queues::new(&client.id);
    too_large(&client.id.connect(&mut queues, &with(offer + 1)).unwrap_err(), offer);
    for wraps_to_zero in [256, 65_536] {
        assert_fails(client.id.connect(&mut queues, &with(wraps_to_zero)), ErrorKind::TooLarge, &[]);
    }
    let dialling = Dialling::with(queues, client, with(offer));

    let request = server.request();
    assert_eq!(request.private_data(), &data[..offer]);
    let failure = request.accept(&mut Queues::unprepared(&server.listener), &with(answer + 1)).unwrap_err();
    too_large(failure.error(), answer);
    let pair = Pair::accept(&server.channel, failure.into_request().unwrap(), dialling, with(answer));
    assert_eq!(pair.response.private_data(), &data[..answer]);
    pair.exchange();
}

fn nobody_listening_is_connection_refused(fabric: Fabric) {
    let address = fabric.v4(free_port());
    let error = Dialling::new(Client::new(address), Params::new()).failure();
    assert_says(&error, ErrorKind::ConnectionRefused, &["connection refused", &address.to_string()]);
    assert_eq!((error.peer_addr(), error.raw_os_error()), (Some(address.into()), Some(libc::ECONNREFUSED)));
}

fn a_rejection_carries_its_data(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let limit = if fabric.is_iwarp() { 251 } else { 148 };
    let longest = pattern(limit);
    for (data, shown) in [(&b"busy\n"[..], r#""busy\n""#), (b"", ""), (&longest, r"\x01\x02")] {
        let dialling = Dialling::new(Client::new(server.address), Params::new());
        let failure = server.request().reject(&pattern(limit + 1)).unwrap_err();
        too_large(failure.error(), limit);
        failure.into_request().unwrap().reject(data).unwrap();

        let error = dialling.failure();
        assert_says(
            &error,
            ErrorKind::Rejected,
            &["rejected by the peer", &server.address.to_string(), shown],
        );
        assert_eq!(unpadded(error.private_data()), data);
    }
}

fn either_end_can_disconnect(fabric: Fabric) {
    for (client_first, by_dropping) in [(true, false), (false, false), (true, true), (false, true)] {
        let (server, pair) = Pair::on(fabric);
        pair.exchange();
        let (client, child) = ((pair.client, &pair.client_channel), (pair.server, &server.channel));
        let ((mut first, first_channel), (mut second, second_channel)) =
            if client_first { (client, child) } else { (child, client) };

        let first = if by_dropping {
            drop(first);
            None
        } else {
            first.id.disconnect(&mut first.queues).unwrap();
            Some(first)
        };
        let event = expect(second_channel, EventKind::Disconnected);
        assert!(event.key() == second.id.key() && event.error().is_none(), "{event:?}");
        second.id.disconnect(&mut second.queues).unwrap();
        second.id.disconnect(&mut second.queues).unwrap();
        assert!(complete(second.queues.qp.receive_cq()).is_flushed());

        if let Some(first) = first {
            expect(first_channel, EventKind::Disconnected);
            assert!(complete(first.queues.qp.receive_cq()).is_flushed());
        }
    }
}

fn a_request_whose_client_left_is_gone(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let request = if fabric.is_iwarp() {
        // An iWARP id cannot be dropped while it waits for an answer, so speak for one: an MPA
        // request with no private data. The server closes its end once it has seen ours close.
        let mut socket = std::net::TcpStream::connect(server.address).unwrap();
        socket.write_all(b"MPA ID Req Frame\x00\x01\x00\x00").unwrap();
        let request = server.request();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        socket.set_read_timeout(Some(testkit::PATIENCE)).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        request
    } else {
        let client = Client::phantom(server.address);
        let request = server.request();
        drop(client);
        eventually("the kernel learns of it", || request.id().qp_attributes(QpState::Init).is_err());
        request
    };

    let mut queues = Queues::unprepared(request.id());
    let failure = request.accept(&mut queues, &Params::new()).unwrap_err();
    assert_says(failure.error(), ErrorKind::ConnectionAborted, &["this request is gone", "client left"]);
    assert!(failure.into_request().is_none());
    Pair::to(&server).exchange();
}

fn an_abandoned_handshake_is_reported(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let responded = || {
        let client = Client::phantom(server.address);
        let child = server.request().accept_manual(phantom_qp(), &Params::new()).unwrap();
        expect(&client.channel, EventKind::ConnectResponse);
        (client, child)
    };

    let (client, _child) = responded();
    client.id.reject(b"no thanks").unwrap();
    let error = expect_failure(&server.channel, EventKind::Rejected);
    assert_says(&error, ErrorKind::ConnectionAborted, &["client left", "no thanks"]);

    let (client, child) = responded();
    drop(child);
    wait_readable(&client.channel);
    assert_fails(client.id.establish_manual(), ErrorKind::ConnectionAborted, &["server left"]);
    expect(&client.channel, EventKind::Rejected);
    assert_fails(client.id.establish_manual(), ErrorKind::ConnectionAborted, &["server left"]);
}

fn read_depths_are_clamped_to_the_device_and_the_peer(fabric: Fabric) {
    let most = ReadDepths::new(u8::MAX, u8::MAX);
    let limit = ucma::verbs::Device::open_by_name(fabric.device).unwrap().limits().read_depths;
    let depths = ReadDepths::new;
    // Soft-iWARP lets a server serve all that its client offers to issue.
    let served = if fabric.is_iwarp() { limit.initiator } else { 1 };
    // What each end asks for, and what the client then may issue and has to serve.
    let cases =
        [(most, most, limit), (depths(2, 5), most, depths(2, 5)), (most, depths(3, 1), depths(served, 3))];
    for (offer, answer, agreed) in cases {
        let server = Server::new(fabric.v4(0));
        let dialling = Dialling::new(Client::new(server.address), Params::new().read_depths(offer));
        let request = server.request();
        let offered = depths(offer.responder.min(limit.responder), offer.initiator.min(limit.initiator));
        assert_eq!(request.peer_params().read_depths, offered);

        let pair = Pair::accept(&server.channel, request, dialling, Params::new().read_depths(answer));
        assert_eq!(pair.response.peer_params().unwrap().read_depths, agreed);
        pair.exchange();
        // An iWARP driver applies the depths itself.
        if !fabric.is_iwarp() {
            let [client, child] = [&pair.client, &pair.server].map(|end| match end.queues.modifies[..] {
                [_, receive, send] => depths(send.max_rd_atomic, receive.max_dest_rd_atomic),
                ref other => panic!("{other:?}"),
            });
            assert_eq!((client, child), (agreed, depths(agreed.responder, agreed.initiator)));
        }
    }
}

fn each_side_modifies_its_queue_pair_three_times_at_most(fabric: Fabric) {
    let all = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
    for new_queues in [Queues::new, Queues::unprepared] {
        let server = Server::new(fabric.v4(0));
        let client = Client::new(server.address);
        let dialling = Dialling::with(new_queues(&client.id), client, Params::new());
        let request = server.request();
        let mut queues = new_queues(request.id());
        let id = request.accept(&mut queues, &Params::new()).unwrap();
        let pair = Pair::finish(&server.channel, End { id, queues }, dialling);

        let states = |end: &End| end.queues.modifies.iter().map(|step| step.state).collect::<Vec<_>>();
        assert_eq!(states(&pair.server), all);
        // An iWARP driver takes the client's the rest of the way.
        assert_eq!(states(&pair.client), all[..if fabric.is_iwarp() { 1 } else { 3 }]);
        pair.client.queues.post_receives();
        pair.server.queues.post_receives();
        pair.exchange();
    }
}

fn a_caller_can_move_the_queue_pair_itself(fabric: Fabric) {
    let make_ready = |id: &cm::Identifier, queues: &Queues| {
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            queues.qp.modify(&id.qp_attributes(state).unwrap()).unwrap();
        }
    };
    let server = Server::new(fabric.v4(0));
    let Client { channel, id } = Client::new(server.address);
    let client = End { queues: Queues::unprepared(&id), id };
    client.queues.qp.modify(&client.id.qp_attributes(QpState::Init).unwrap()).unwrap();
    client.queues.post_receives();
    client.id.connect_manual(client.queues.qp.number(), &Params::new()).unwrap();

    let request = server.request();
    let queues = Queues::unprepared(request.id());
    make_ready(request.id(), &queues);
    let id = request.accept_manual(queues.qp.number(), &Params::new()).unwrap();
    queues.post_receives();

    let response = expect(&channel, EventKind::ConnectResponse);
    if !fabric.is_iwarp() {
        make_ready(&client.id, &client.queues);
    }
    client.id.establish_manual().unwrap();
    expect(&server.channel, EventKind::Established);
    Pair { client, client_channel: channel, server: End { id, queues }, response }.exchange();
}

fn timewait_ends_after_a_disconnect(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let channel = channel();
    let id = resolved(&channel, cm::PortSpace::Tcp, server.address);
    // The wait is a multiple of this.
    id.set_ack_timeout(12).unwrap();
    route(&channel, &id);
    let pair = Pair::join(&server, Client { channel, id }, Params::new(), Params::new());

    pair.client.id.disconnect_manual().unwrap();
    expect(&server.channel, EventKind::Disconnected);
    pair.server.id.disconnect_manual().unwrap();
    expect(&pair.client_channel, EventKind::Disconnected);
    for channel in [&pair.client_channel, &server.channel] {
        assert!(expect(channel, EventKind::TimewaitExit).error().is_none());
    }
}

fn notify_establishes_before_the_confirmation(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let client = Client::phantom(server.address);
    let child = server.request().accept_manual(phantom_qp(), &Params::new()).unwrap();
    expect(&client.channel, EventKind::ConnectResponse);
    assert_no_event(&server.channel);

    child.notify_established().unwrap();
    expect(&server.channel, EventKind::Established);
    child.notify_established().unwrap();
    client.id.establish_manual().unwrap();
    drop(client);
    expect(&server.channel, EventKind::Disconnected);
}

/// No soft device has vendor options, so this stands in for one. It keeps the bits both ends have.
struct WithOptions {
    number: u32,
    ece: Ece,
    state: QpState,
}

impl cm::QueuePair for WithOptions {
    fn number(&self) -> u32 {
        self.number
    }

    fn modify(&mut self, attributes: &QpAttributes) -> std::io::Result<()> {
        self.state = attributes.state;
        Ok(())
    }

    fn ece(&self) -> Option<Ece> {
        Some(self.ece)
    }

    fn set_ece(&mut self, peer: Ece) -> std::io::Result<()> {
        assert!(matches!(self.state, QpState::Reset | QpState::Init));
        assert_eq!(peer.vendor_id, self.ece.vendor_id);
        self.ece.options &= peer.options;
        Ok(())
    }
}

fn vendor_options_are_agreed_or_rejected(fabric: Fabric) {
    let offered = Ece::new(0x02c9, 0xf000_0011);
    for (vendor, agreed) in [(0x02c9, 0x8000_0001), (0x15b3, 0)] {
        let server = Server::new(fabric.v4(0));
        let [mut ours, mut theirs] = [offered, Ece::new(vendor, 0x8000_0101)].map(|ece| WithOptions {
            number: phantom_qp(),
            ece,
            state: QpState::Reset,
        });
        let client = Client::new(server.address);
        client.id.connect(&mut ours, &Params::new()).unwrap();
        let request = server.request();
        assert_eq!(request.peer_params().ece, Some(offered));

        let _child = request.accept(&mut theirs, &Params::new()).unwrap();
        let response = expect(&client.channel, EventKind::ConnectResponse);
        assert_eq!(response.peer_params().unwrap().ece, Some(Ece::new(offered.vendor_id, agreed)));
        client.id.establish(&mut ours).unwrap();
        assert_eq!((ours.ece.options, theirs.ece.options), (agreed, agreed));
    }

    let server = Server::new(fabric.v4(0));
    let client = Client::new(server.address);
    let mut declined = WithOptions { number: phantom_qp(), ece: offered, state: QpState::Reset };
    client.id.connect(&mut declined, &Params::new()).unwrap();
    let _child = server.request().accept_manual(phantom_qp(), &Params::new()).unwrap();
    expect(&client.channel, EventKind::ConnectResponse);
    client.id.establish(&mut declined).unwrap();
    assert_eq!(declined.ece.options, 0);

    let server = Server::new(fabric.v4(0));
    let client = Client::new(server.address);
    client.id.connect_manual(phantom_qp(), &Params::new().ece(offered)).unwrap();
    let request = server.request();
    assert_eq!(request.peer_params().ece, Some(offered));
    request.reject_ece(b"plain, please").unwrap();
    let error = expect_failure(&client.channel, EventKind::Rejected);
    assert_says(&error, ErrorKind::Rejected, &["vendor options", "plain, please"]);
}

fn a_duplicate_queue_pair_number_is_explained(fabric: Fabric) {
    let (server, pair) = Pair::on(fabric);
    let second = Client::new(server.address);
    second.id.connect_manual(pair.client.queues.qp.number(), &Params::new()).unwrap();
    let error = expect_failure(&second.channel, EventKind::Rejected);
    assert_says(&error, ErrorKind::Rejected, &["queue pair number", "another connection"]);
}

fn a_peer_that_is_not_iwarp_is_an_error(fabric: Fabric) {
    let listener = TcpListener::bind(fabric.v4(0)).unwrap();
    let dialling = Dialling::new(Client::new(listener.local_addr().unwrap()), Params::new());
    let (mut socket, _) = listener.accept().unwrap();
    socket.write_all(b"Not an MPA frame\x00\x01\x00\x00").unwrap();

    let error = expect_failure(&dialling.client.channel, EventKind::ConnectError);
    assert_says(&error, ErrorKind::Protocol, &["iWARP", &listener.local_addr().unwrap().to_string()]);
}
