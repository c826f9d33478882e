//! Listening.

use std::io::Write;
use std::thread;
use std::time::Duration;

use testkit::{Fabric, PATIENCE, Resources, eventually_eq, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::{Connection, Listener, Stream, StreamListener};

use crate::pair::{assert_delivers, config};

on_both!(only_rsockets_get_through, a_shutdown_frees_the_port_and_closes_the_unaccepted);
on_roce!(clients_beyond_the_backlog_wait_for_room, settings_for_messages_are_refused);
on_both!(guest: silent_clients_lock_next_to_nothing);

fn only_rsockets_get_through(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v6(0), &config()).unwrap();
    let stranger = Connection::connect_with(listener.local_addr(), &config());
    assert_eq!(stranger.unwrap_err().kind(), ErrorKind::Rejected);
    assert!(listener.try_accept().unwrap().is_none());
    let client = Stream::connect_with(listener.local_addr(), &config()).unwrap();
    assert_eq!(listener.accept_timeout(PATIENCE).unwrap().peer_addr(), client.local_addr());

    let other = Listener::bind_with(fabric.v4(0), &config()).unwrap();
    let address = other.local_addr();
    let server = thread::spawn(move || other.accept());
    let error = Stream::connect_with(address, &config()).unwrap_err();
    assert_eq!((error.kind(), error.peer_addr()), (ErrorKind::Protocol, Some(address)));
    assert!(error.to_string().contains("is no rsocket"), "{error}");
    server.join().unwrap().unwrap();
}

fn a_shutdown_frees_the_port_and_closes_the_unaccepted(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    let address = listener.local_addr();
    assert_eq!(listener.accept_timeout(Duration::from_millis(10)).unwrap_err().kind(), ErrorKind::TimedOut);
    let unaccepted = Stream::connect_with(address, &config()).unwrap();
    drop(listener);
    assert_delivers(unaccepted, b"");
    assert_eq!(Stream::connect_with(address, &config()).unwrap_err().kind(), ErrorKind::ConnectionRefused);

    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| listener.accept());
        thread::sleep(Duration::from_millis(50));
        listener.shutdown();
        assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Shutdown);
    });
    eventually_eq(Resources::cm_ids, 0);
}

fn clients_beyond_the_backlog_wait_for_room(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v4(0), &config().backlog(1)).unwrap();
    let address = listener.local_addr();
    let say = move |words| Stream::connect_with(address, &config()).unwrap().write_all(words).unwrap();
    say(b"first");
    let second = thread::spawn(move || say(b"second"));
    thread::sleep(Duration::from_millis(300));
    assert!(!second.is_finished());
    assert_delivers(listener.accept().unwrap(), b"first");
    second.join().unwrap();
    assert_delivers(listener.accept().unwrap(), b"second");
}

fn settings_for_messages_are_refused(fabric: Fabric) {
    for (config, name) in [
        (config().private_data(b"token"), "private_data"),
        (config().receive_buffers(4, 64), "receive_buffers"),
        (config().read_depths(ucma::cm::ReadDepths::new(4, 4)), "read_depths"),
        (config().max_unread(1), "max_unread"),
    ] {
        let errors = [
            StreamListener::bind_with(fabric.v4(0), &config).unwrap_err(),
            Stream::connect_with(fabric.v4(7), &config).unwrap_err(),
        ];
        for error in errors {
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name), "{error}");
        }
    }
}

/// With full buffers, so many would use up the usual limit.
fn silent_clients_lock_next_to_nothing(fabric: Fabric) {
    const CLIENTS: usize = 33;
    if testkit::role().is_some() {
        let limit = nix::sys::resource::Resource::RLIMIT_MEMLOCK;
        nix::sys::resource::setrlimit(limit, 8 << 20, 8 << 20).unwrap();
        // SAFETY: the call touches no memory.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
        println!("listening on {}", listener.local_addr());
        std::io::stdin().lines().next();

        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let sizes = status.lines().filter(|line| line.starts_with("VmPin") || line.starts_with("VmLck"));
        let locked: usize =
            sizes.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()).sum();
        assert!(locked < 1500, "{locked} KiB");
        drop(crate::pair::pair(fabric));
        return (0..CLIENTS).for_each(|_| listener.accept().unwrap().write_all(&[7; 10_000]).unwrap());
    }
    let mut server = testkit::Child::spawn(&mut testkit::rerun("server"));
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    let clients: Vec<_> = (0..CLIENTS).map(|_| Stream::connect_with(&address, &config()).unwrap()).collect();
    server.send_line("all are connected");
    clients.into_iter().for_each(|client| assert_delivers(client, &[7; 10_000]));
    server.wait().assert_success();
}
