//! Each fault, and what a program sees of it.

use std::thread;
use std::time::{Duration, Instant};

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Access, Region, RemoteRegion};
use ucma_sim::{Fabric, Host, Process};

use crate::support::{SERVER, echo, echo_server, on_both, ping};

#[test]
fn a_killed_peer_is_noticed_at_once() {
    // On some seeds the server dies before the client's confirmation has reached it.
    on_both(0..20, |fabric| {
        let server = echo_server(fabric);
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        let start = Instant::now();
        server.kill();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!(start.elapsed() < Duration::from_millis(1));
    });
}

/// A write leaves, and then its sender is gone. Tells whether it lands once the link is up.
fn lands(fabric: &Fabric, disturb: fn(&Fabric, &Host, &Host), strike: fn(&Host, Process<()>)) -> bool {
    let (here, there) = (fabric.host("test"), fabric.host("writer"));
    let listener = Listener::bind("0.0.0.0:0").unwrap();
    let address = (here.ip(), listener.local_addr().port());
    let writer = there.spawn(move || {
        let connection = Connection::connect(address).unwrap();
        let target = RemoteRegion::from_bytes(&connection.recv().unwrap()).unwrap();
        thread::sleep(Duration::from_millis(10));
        let _ = connection.write(&[1], target).and_then(|()| connection.closed());
    });
    let connection = listener.accept().unwrap();
    let region = Region::new(connection.protection_domain(), 1, Access::REMOTE_WRITE).unwrap();
    connection.send(&region.remote().to_bytes()).and_then(|()| connection.flush()).unwrap();
    thread::sleep(Duration::from_millis(5));
    disturb(fabric, &here, &there);
    thread::sleep(Duration::from_millis(20));
    strike(&there, writer);
    fabric.heal(&here, &there);
    thread::sleep(Duration::from_secs(2));
    fabric.delay(&here, &there, Duration::ZERO);
    let mut byte = [0];
    region.read_at(0, &mut byte).unwrap();
    byte == [1]
}

#[test]
fn a_packet_outlives_its_process_and_its_host_unless_it_was_lost() {
    on_both(0..3, |fabric| {
        let delay = |fabric: &Fabric, a: &Host, b: &Host| fabric.delay(a, b, Duration::from_millis(100));
        let (kill, crash) = (|_: &Host, writer: Process<()>| writer.kill(), |host: &Host, _| host.crash());
        assert!(lands(fabric, delay, crash));
        assert!(lands(fabric, Fabric::hold, crash));
        assert!(!lands(fabric, Fabric::cut, crash));
        assert!(lands(fabric, delay, kill));
        assert_eq!(lands(fabric, Fabric::cut, kill), fabric.adapter().is_iwarp());
    });
}

#[test]
fn a_crashed_host_is_silent_until_it_starts_again() {
    on_both(0..3, |fabric| {
        echo_server(fabric);
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        let start = Instant::now();
        fabric.host("server").crash();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!((10..120).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
        assert_eq!(Connection::connect(SERVER).unwrap_err().kind(), ErrorKind::TimedOut);

        echo_server(fabric);
        ping(&Connection::connect(SERVER).unwrap()).unwrap();
    });
}

#[test]
fn a_connection_outlives_a_short_cut_and_not_a_long_one() {
    on_both(0..3, |fabric| {
        let (server, here, there) = (echo_server(fabric), fabric.host("test"), fabric.host("server"));
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        fabric.cut(&here, &there);
        client.send(b"late").unwrap();
        assert_eq!(client.recv_timeout(Duration::from_secs(1)).unwrap_err().kind(), ErrorKind::TimedOut);
        fabric.heal(&here, &there);
        assert_eq!(*client.recv().unwrap(), *b"late");

        fabric.cut(&here, &there);
        assert_eq!(ping(&client).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(server.join().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn traffic_can_be_delayed_and_held() {
    on_both(0..3, |fabric| {
        let (_server, here, there) = (echo_server(fabric), fabric.host("test"), fabric.host("server"));
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        fabric.delay(&here, &there, Duration::from_millis(40));
        let start = Instant::now();
        ping(&client).unwrap();
        assert_eq!(start.elapsed().as_millis(), 80);

        // Longer than RoCE would resend.
        fabric.hold(&here, &there);
        client.send(b"held").unwrap();
        thread::sleep(Duration::from_secs(8));
        assert!(client.try_recv().unwrap().is_none());
        fabric.heal(&here, &there);
        assert_eq!(*client.recv().unwrap(), *b"held");
    });
}

#[test]
fn a_frozen_process_is_silent_while_its_device_answers() {
    on_both(0..5, |fabric| {
        let server = fabric.host("server").spawn(|| {
            let connection = Listener::bind(SERVER)?.accept()?;
            let region = Region::new(connection.protection_domain(), 1, Access::REMOTE_READ)?;
            region.write_at(0, &[7])?;
            connection.recv().and_then(|_| connection.send(&region.remote().to_bytes()))?;
            echo(&connection)
        });
        let client = Connection::connect(SERVER).unwrap();
        let source = client.send(b"go").and_then(|()| client.recv()).unwrap();
        server.freeze();
        client.send(b"late").unwrap();
        assert_eq!(client.recv_timeout(Duration::from_secs(100)).unwrap_err().kind(), ErrorKind::TimedOut);
        let mut byte = [0];
        client.read(&mut byte, RemoteRegion::from_bytes(&source).unwrap()).unwrap();
        assert_eq!(byte, [7]);
        server.thaw();
        assert_eq!(*client.recv().unwrap(), *b"late");

        server.freeze();
        server.kill();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_receive_waits_no_longer_for_a_message_that_had_stalled_before() {
    on_both(0..3, |fabric| {
        const TIMEOUT: Duration = Duration::from_secs(1);
        let host = fabric.host("server");
        let server = host.spawn(|| Listener::bind(SERVER)?.accept()?.send(&vec![1; 20 << 20]));
        fabric.delay(&fabric.host("test"), &host, Duration::from_millis(10));
        let client = Connection::connect_with(SERVER, &Config::new().io_timeout(TIMEOUT)).unwrap();
        assert_eq!(client.recv_timeout(Duration::from_millis(150)).unwrap_err().kind(), ErrorKind::TimedOut);
        server.freeze();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::TimedOut);
        let start = Instant::now();
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(start.elapsed() < TIMEOUT * 3 / 2, "{:?}", start.elapsed());
        server.kill();
    });
}

#[test]
fn a_device_is_removed_from_under_its_users() {
    on_both(0..10, |fabric| {
        let server = echo_server(fabric);
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        fabric.host("server").remove_device();
        assert_eq!(server.join().unwrap_err().kind(), ErrorKind::DeviceRemoved);
        assert_eq!(ping(&client).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn locked_memory_runs_out() {
    on_both(0..1, |fabric| {
        echo_server(fabric);
        fabric.host("test").limit_locked_memory(4096);
        let error = Connection::connect(SERVER).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
        assert!(error.to_string().contains("limited to 4 KiB"), "{error}");
    });
}
