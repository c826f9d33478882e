//! Listening.

use std::io::Write;
use std::thread;
use std::time::Duration;

use testkit::{Fabric, PATIENCE, Resources, eventually_eq, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::{Connection, Listener, Stream, StreamListener};

use crate::pair::{assert_delivers, config};

on_both!(only_rsockets_get_through, a_shutdown_frees_the_port_and_closes_the_unaccepted);
on_roce!(clients_beyond_the_backlog_wait_for_room);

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
