//! The hidden pieces that the C library is made of.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::ptr::NonNull;
use std::task::Waker;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use testkit::{Fabric, PATIENCE, free_port, on_both};
use ucma::internal::stream::{Backlog, Bound, Connecting, Parker, Settings, Socket, Watch, with_settings};
use ucma::net::Config;
use ucma::{ErrorKind, Result};

use crate::pair::config;

on_both!(a_bound_client_is_served_through_poll, a_refusal_is_an_outcome, mapped_memory_takes_writes);

/// Sleeps until the watch is ready. A missed wake-up fails.
fn until(watch: impl Fn(&Waker) -> Result<Watch>) {
    let (parker, start) = (Parker::of_this_thread(), Instant::now());
    loop {
        let watch = watch(&parker.waker()).unwrap();
        if watch.is_ready() {
            return;
        }
        let fds = parker.fd().into_iter().chain(watch.fd());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut fds, PollTimeout::try_from(PATIENCE).unwrap()).unwrap();
        assert!(start.elapsed() < PATIENCE, "no wake-up came");
        parker.reset();
        if fds.get(1).is_some_and(|fd| fd.any() == Some(true)) {
            watch.notified();
        }
    }
}

fn sockets(fabric: Fabric, from: Option<Bound>, config: &Config) -> (Socket, Socket) {
    let backlog = Backlog::listen(Bound::new(fabric.v4(0).into(), config).unwrap(), config).unwrap();
    assert!(backlog.try_accept().unwrap().is_none());
    let connecting = Connecting::start(from, backlog.local_addr(), config);
    until(|waker| connecting.watch(waker));
    let client = connecting.try_finish().unwrap().unwrap();
    until(|waker| backlog.watch(waker));
    (client, backlog.try_accept().unwrap().unwrap())
}

fn send(socket: &Socket, bytes: &[u8]) {
    until(|waker| socket.watch(waker, |now| now.writable));
    assert_eq!(socket.try_write(&[IoSlice::new(bytes)]).unwrap(), Some(bytes.len()));
}

fn receive(socket: &Socket) -> Vec<u8> {
    until(|waker| socket.watch(waker, |now| now.readable));
    let mut bytes = [0; 64];
    let len = socket.try_read(&mut [IoSliceMut::new(&mut bytes)]).unwrap().unwrap();
    bytes[..len].to_vec()
}

fn a_bound_client_is_served_through_poll(fabric: Fabric) {
    let bound = Bound::new(fabric.v4(0).into(), &config()).unwrap();
    let local = bound.local_addr();
    assert_ne!(local.port(), 0);
    let (client, server) = sockets(fabric, Some(bound), &config());
    assert_eq!((client.local_addr(), server.peer_addr()), (local, local));

    assert_eq!(client.try_peek(&mut [0]).unwrap(), None);
    send(&server, b"first");
    assert_eq!(receive(&client), b"first");
    send(&client, b"second");
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.try_write(&[IoSlice::new(b"x")]).unwrap_err().raw_os_error(), Some(libc::EPIPE));
    assert_eq!(receive(&server), b"second");
    assert_eq!(receive(&server), b"");
    server.close().unwrap();
    assert_eq!(receive(&client), b"");
    assert!(client.error().is_none());
}

fn a_refusal_is_an_outcome(fabric: Fabric) {
    let connecting = Connecting::start(None, fabric.v4(free_port()).into(), &config());
    until(|waker| connecting.watch(waker));
    assert_eq!(connecting.try_finish().unwrap().unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

fn mapped_memory_takes_writes(fabric: Fabric) {
    let settings = Settings { mappings: 1, receive_buffer: 8192, ..Settings::default() };
    let (client, server) = sockets(fabric, None, &with_settings(config(), settings));
    assert_eq!(server.settings().unwrap(), settings);

    let mut memory = vec![0_u8; 1000];
    // SAFETY: the memory outlives the mapping, and is not touched meanwhile.
    let mapping = unsafe { server.map(NonNull::from(&mut memory[..]), 5000) }.unwrap();
    send(&server, b"mapped");
    assert_eq!(receive(&client), b"mapped");
    assert_eq!(client.try_write_mapped(b"x", 4999).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    assert_eq!(client.try_write_mapped(&[7; 600], 5500).unwrap(), Some(500));
    send(&client, b"written");
    assert_eq!(receive(&server), b"written");
    server.unmap(mapping);
    assert_eq!(memory, [[0; 500], [7; 500]].concat());
}

mod long {
    use super::*;

    // Soft-iWARP gives up on a request after 10 s, so there they could not all be kept waiting.
    testkit::on_roce!(unanswered_connects_hold_up_no_other);

    /// More of them than there can be workers.
    fn unanswered_connects_hold_up_no_other(fabric: Fabric) {
        let files = nix::sys::resource::Resource::RLIMIT_NOFILE;
        let (_, most) = nix::sys::resource::getrlimit(files).unwrap();
        nix::sys::resource::setrlimit(files, most, most).unwrap();
        let patient = config().stream_buffers(4096, 4096).connect_timeout(std::time::Duration::MAX);
        let silent = ucma::net::Listener::bind(fabric.v4(0)).unwrap();
        let (mut connects, mut requests) = (Vec::new(), Vec::new());
        for _ in 0..1100 {
            connects.push(Connecting::start(None, silent.local_addr(), &patient));
            requests.push(silent.next_timeout(PATIENCE).unwrap());
        }
        let (client, server) = sockets(fabric, None, &config());
        send(&client, b"served");
        assert_eq!(receive(&server), b"served");
    }
}
