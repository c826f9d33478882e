use std::thread;
use std::time::Duration;

use testkit::{Fabric, Interface, free_port, on_both, on_roce};
use ucma::cm::{EventChannel, EventKind, Params, PortSpace, ReadDepths};
use ucma::net::Config;
use ucma::{Address, ErrorKind};

use super::{Connection, Listener, connect, exchange, listen};
use crate::support::{assert_fails, assert_nothing_is_left};

on_both!(
    each_end_sees_the_others_address_and_offer,
    a_client_learns_why_it_was_turned_away,
    a_request_that_is_never_answered_times_out,
    requests_beyond_the_bound_are_rejected,
    a_burst_larger_than_the_backlog_all_connects,
    either_end_can_speak_first_at_once,
);
on_both!(guest: the_first_address_that_works_is_used, localhost_reaches_a_listener_on_this_host);
testkit::on_iwarp!(guest: a_port_that_tcp_has_is_chosen_again);
on_roce!(a_client_that_never_confirms_delays_no_other);

fn each_end_sees_the_others_address_and_offer(fabric: Fabric) {
    let listener = Listener::bind_with(fabric.v6(0), &Config::new()).unwrap();
    let address = listener.local_addr();
    let options = Config::new().type_of_service(32).ack_timeout(testkit::ack_timeout(16)).reuse_address(true);
    let config = options.clone().private_data(*b"from the client").read_depths(ReadDepths::new(2, 3));
    let client = thread::spawn(move || Connection::connect_with(address.to_string(), &config).unwrap());

    let incoming = listener.next().unwrap();
    assert!(incoming.private_data().starts_with(b"from the client"));
    assert_eq!(incoming.peer_params().read_depths, ReadDepths::new(3, 2));
    let failure = incoming.accept_with(&Config::new().private_data([1; 252])).unwrap_err();
    assert_eq!(failure.error().kind(), ErrorKind::TooLarge);
    let server =
        failure.into_request().unwrap().accept_with(&options.private_data(*b"from the server")).unwrap();

    let client = client.join().unwrap();
    assert!(client.peer_private_data().starts_with(b"from the server"));
    assert_eq!((client.peer_addr(), server.local_addr()), (address, address));
    assert_eq!(client.local_addr(), server.peer_addr());
    exchange(&client, &server);
}

fn a_client_learns_why_it_was_turned_away(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let address = listener.local_addr();
    let dial = move || Connection::connect_with(address, &Config::new());

    let client = thread::spawn(dial);
    let failure = listener.next().unwrap().reject(&[0; 252]).unwrap_err();
    failure.into_request().unwrap().reject(b"busy").unwrap();
    let error = assert_fails(client.join().unwrap(), ErrorKind::Rejected, "\"busy\"");
    assert!(error.private_data().starts_with(b"busy"));

    let client = thread::spawn(dial);
    drop(listener.next().unwrap());
    assert_fails(client.join().unwrap(), ErrorKind::Rejected, "rejected by the peer");

    thread::scope(|scope| {
        let waiter = scope.spawn(|| listener.accept());
        listener.shutdown();
        assert_fails(waiter.join().unwrap(), ErrorKind::Shutdown, "shut down");
    });
    assert_fails(dial(), ErrorKind::Rejected, "rejected by the peer");

    drop(listener);
    assert_fails(dial(), ErrorKind::ConnectionRefused, &address.to_string());
    assert_nothing_is_left();
}

fn a_request_that_is_never_answered_times_out(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let impatient = Config::new().connect_timeout(Duration::from_millis(300));
    assert_fails(
        Connection::connect_with(listener.local_addr(), &impatient),
        ErrorKind::TimedOut,
        "within 300ms",
    );
    drop(listener);
    assert_nothing_is_left();
}

fn requests_beyond_the_bound_are_rejected(fabric: Fabric) {
    let listener = listen(fabric, &Config::new().max_pending(1));
    let (address, (sender, outcomes)) = (listener.local_addr(), std::sync::mpsc::channel());
    for sender in [sender.clone(), sender] {
        thread::spawn(move || sender.send(Connection::connect_with(address, &Config::new())));
    }
    assert_fails(outcomes.recv().unwrap(), ErrorKind::Rejected, "rejected by the peer");
    let server = listener.accept().unwrap();
    exchange(&outcomes.recv().unwrap().unwrap(), &server);
}

fn a_burst_larger_than_the_backlog_all_connects(fabric: Fabric) {
    const CLIENTS: usize = 24;
    let listener = listen(fabric, &Config::new());
    let targets = vec![listener.local_addr(); CLIENTS];
    let clients = thread::spawn(move || Connection::connect_many(targets, &Config::new(), CLIENTS));
    let servers: Vec<_> = (0..CLIENTS).map(|_| listener.accept().unwrap()).collect();
    for client in clients.join().unwrap() {
        let client = client.unwrap();
        exchange(&client, servers.iter().find(|server| server.peer_addr() == client.local_addr()).unwrap());
    }
}

fn the_first_address_that_works_is_used(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let (no_device, nobody) = (Interface::without_rdma().v4(7).into(), fabric.v4(free_port()).into());
    let addresses: [Address; 3] = [no_device, nobody, listener.local_addr()];
    let config = Config::new().connect_timeout(Duration::MAX);

    assert_fails(
        Connection::connect_with(&addresses[..2], &config),
        ErrorKind::ConnectionRefused,
        "nobody listens",
    );
    assert_fails(Connection::connect_with(&addresses[..0], &config), ErrorKind::InvalidInput, "no address");
    assert_fails(
        Connection::connect_with("localhost:7", &config),
        ErrorKind::ConnectionRefused,
        "nobody listens",
    );
    assert_fails(Connection::connect_with("localhost", &config), ErrorKind::InvalidInput, "host:7471");

    let client = thread::spawn(move || Connection::connect_with(&addresses[..], &config).unwrap());
    let server = listener.accept().unwrap();
    exchange(&client.join().unwrap(), &server);
}

fn localhost_reaches_a_listener_on_this_host(fabric: Fabric) {
    let _only_iwarp = fabric.is_iwarp().then(testkit::WithoutRoce::new);
    for (address, host) in [
        (fabric.v4(0).to_string(), "127.0.0.1"),
        ("0.0.0.0:0".into(), "localhost"),
        ("localhost:0".into(), "localhost"),
        ("[::1]:0".into(), "::1"),
    ] {
        let listener = Listener::bind_with(&address, &Config::new()).unwrap();
        let port = listener.local_addr().port();
        let client = thread::spawn(move || Connection::connect_with((host, port), &Config::new()).unwrap());
        let server = listener.accept().unwrap();
        exchange(&client.join().unwrap(), &server);
    }

    // To the listener, a client on the other RoCE device is on another host.
    if !fabric.is_iwarp() {
        let listener = Listener::bind_with("127.0.0.1:0", &Config::new()).unwrap();
        assert!(listener.local_addr().to_string().starts_with("127.0.0.1:"));
        let stranger = Connection::connect_with(fabric.v4(listener.local_addr().port()), &Config::new());
        assert_fails(stranger, ErrorKind::Rejected, "the listener is on localhost");
    }
    assert_nothing_is_left();
}

/// The connection manager picks from the same range as TCP, and knows nothing of TCP's sockets.
fn a_port_that_tcp_has_is_chosen_again(fabric: Fabric) {
    const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    let usual = std::fs::read_to_string(RANGE).unwrap();
    let _taken: Vec<_> =
        (61_000..61_200).step_by(2).map(|port| std::net::TcpListener::bind(fabric.v4(port))).collect();
    std::fs::write(RANGE, "61000 61199").unwrap();
    let outcome = std::panic::catch_unwind(|| {
        for _ in 0..10 {
            let (client, server) = connect(&listen(fabric, &Config::new()), &Config::new());
            exchange(&client, &server);
        }
    });
    std::fs::write(RANGE, usual).unwrap();
    outcome.unwrap();
}

fn a_client_that_never_confirms_delays_no_other(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    let channel = EventChannel::open().unwrap();
    let builder = channel.id_builder(PortSpace::Tcp);
    let silent = builder.resolve_addr(None, listener.local_addr(), Duration::MAX).unwrap();
    channel.next().unwrap().require(EventKind::AddressResolved).unwrap();
    silent.resolve_route(Duration::MAX).unwrap();
    channel.next().unwrap().require(EventKind::RouteResolved).unwrap();
    silent.connect_manual(0xabcdef, &Params::new()).unwrap();

    let impatient = Config::new().connect_timeout(Duration::from_secs(1));
    let half_open = listener.next().unwrap().accept_with(&impatient).unwrap();
    let (client, server) = connect(&listener, &Config::new());
    exchange(&client, &server);
    assert_fails(half_open.send(b"early"), ErrorKind::TimedOut, "did not finish its handshake");
}

/// The pause lets a Soft-iWARP client follow up, which must go unnoticed.
fn either_end_can_speak_first_at_once(fabric: Fabric) {
    let config = Config::new().queue_depth(1);
    let listener = listen(fabric, &config);
    let talk = |connection: Connection, speaks_first: bool| {
        if speaks_first {
            connection.send(b"first").unwrap();
            assert_eq!(&*connection.recv().unwrap(), b"second");
        } else {
            assert_eq!(&*connection.recv().unwrap(), b"first");
            thread::sleep(Duration::from_millis(150));
            connection.send(b"second").unwrap();
        }
        connection.close().unwrap();
    };
    for server_speaks_first in [true, false] {
        thread::scope(|scope| {
            scope.spawn(|| talk(listener.accept().unwrap(), server_speaks_first));
            talk(Connection::connect_with(listener.local_addr(), &config).unwrap(), !server_speaks_first);
        });
    }
}
