//! Descriptors to poll, and the calls that never wait.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::thread;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use testkit::{Child, Fabric, PATIENCE, example, on_both};
use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Access, Buffer, Region, Work};

use crate::support::{assert_fails, pattern};

on_both!(
    a_connection_is_driven_by_its_descriptor,
    a_stream_is_driven_by_its_descriptor,
    a_repeated_send_leaves_the_descriptor_quiet,
    so_does_a_repeated_write,
    each_operation_keeps_the_descriptor_readable_until_it_is_asked,
    one_thread_serves_many_clients
);

fn pair_with(fabric: Fabric, config: &Config) -> (Connection, Connection) {
    let listener = Listener::bind_with(fabric.v4(0), config).unwrap();
    thread::scope(|scope| {
        let client = scope.spawn(|| Connection::connect_with(listener.local_addr(), config).unwrap());
        let server = listener.next_timeout(PATIENCE).unwrap().accept().unwrap();
        (client.join().unwrap(), server)
    })
}

fn is_readable(fd: BorrowedFd<'_>, timeout: PollTimeout) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], timeout).unwrap() == 1
}

/// Repeats `call` each time that `fd` is readable. A missed wake-up fails.
#[track_caller]
fn drive<T>(fd: BorrowedFd<'_>, mut call: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(value) = call() {
            return value;
        }
        assert!(is_readable(fd, PATIENCE.try_into().unwrap()), "the descriptor stayed silent");
    }
}

/// A level-triggered loop that only has `round` left to do must come to sleep.
#[track_caller]
fn assert_settles(fd: BorrowedFd<'_>, mut round: impl FnMut()) {
    let is_quiet = |_| {
        round();
        !is_readable(fd, 50_u8.into())
    };
    assert!((0..100).any(is_quiet), "the descriptor stayed readable");
}

fn a_connection_is_driven_by_its_descriptor(fabric: Fabric) {
    let config = Config::new().max_unread(0);
    let listener = Listener::bind_with(fabric.v4(0), &config).unwrap();
    let (address, listening) = (listener.local_addr(), listener.poll_fd().unwrap());
    assert!(listener.try_next().unwrap().is_none() && !is_readable(listening, PollTimeout::ZERO));
    let client = thread::spawn(move || Connection::connect_with(address, &config).unwrap());
    let server = drive(listening, || listener.try_accept().unwrap());
    let (client, fd) = (client.join().unwrap(), server.poll_fd().unwrap());

    client.send(b"hello").unwrap();
    assert_eq!(&*drive(fd, || server.try_recv().unwrap()), b"hello");
    drive(fd, || {
        server.try_recv().unwrap().is_none().then_some(()).filter(|()| !is_readable(fd, PollTimeout::ZERO))
    });

    // The client takes nothing, so most of this is left with the connection, and the next has no room.
    let try_send = |bytes: &[u8]| match server.try_send(bytes) {
        Err(error) if error.kind() == ErrorKind::QueueFull => None,
        outcome => outcome.map(Some).unwrap(),
    };
    drive(fd, || try_send(&pattern(1, 500_000)));
    assert_fails(server.try_send(b"next"), ErrorKind::QueueFull, "no room");
    thread::scope(|scope| {
        let reader = scope.spawn(|| [(); 2].map(|()| Vec::from(client.recv().unwrap())));
        drive(fd, || try_send(b"next"));
        assert!(reader.join().unwrap() == [pattern(1, 500_000), b"next".into()]);
    });

    let region = Region::new(client.protection_domain(), 8, Access::REMOTE_WRITE).unwrap();
    let mut write = drive(fd, || server.try_start(Work::write(b"written", region.remote())).ok());
    drive(fd, || write.try_wait().unwrap());

    drop(client);
    assert_fails(drive(fd, || server.try_recv().transpose()), ErrorKind::Disconnected, "the peer closed");
}

fn a_stream_is_driven_by_its_descriptor(fabric: Fabric) {
    let listener = StreamListener::bind(fabric.v4(0)).unwrap();
    let (address, bytes) = (listener.local_addr(), pattern(1, 400_000));
    let client = thread::spawn(move || {
        let client = Stream::connect(address).unwrap();
        std::io::copy(&mut &client, &mut &client).unwrap()
    });
    let server = drive(listener.poll_fd().unwrap(), || listener.try_accept().unwrap());
    server.set_nonblocking(true).unwrap();

    let ready = |outcome: std::io::Result<usize>| match outcome {
        Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => None,
        outcome => Some(outcome.unwrap()).filter(|&len| len > 0),
    };
    let (mut written, mut echo, mut piece) = (0, Vec::new(), [0; 10_000]);
    drive(server.poll_fd().unwrap(), || {
        while let Some(len) = ready((&server).read(&mut piece)) {
            echo.extend_from_slice(&piece[..len]);
        }
        while let Some(len) = ready((&server).write(&bytes[written..])) {
            written += len;
        }
        (echo.len() == bytes.len()).then_some(())
    });
    drop(server);
    assert!(echo == bytes && client.join().unwrap() == 400_000);
}

fn a_repeated_send_leaves_the_descriptor_quiet(fabric: Fabric) {
    let (client, server) = pair_with(fabric, &Config::new().max_unread(0));
    let (fd, receive) = (client.poll_fd().unwrap(), || assert!(client.try_recv().unwrap().is_none()));
    for receives_first in [true, false] {
        let mut count = 0;
        while client.try_send(b"short").inspect(|()| count += 1).is_ok() || {
            receive();
            is_readable(fd, 200_u8.into())
        } {}
        (0..count).for_each(|_| drop(server.recv().unwrap()));
        drive(fd, || {
            receives_first.then(receive);
            client.try_send(b"short").ok()
        });
        server.recv().unwrap();
        assert_settles(fd, receive);
    }

    // Its start has room, so it needs no repetition.
    client.try_send(&pattern(1, 500_000)).unwrap();
    assert!(*server.recv().unwrap() == *pattern(1, 500_000));
    assert_settles(fd, receive);
}

fn so_does_a_repeated_write(fabric: Fabric) {
    let listener = StreamListener::bind(fabric.v4(0)).unwrap();
    let (client, mut server) = (Stream::connect(listener.local_addr()).unwrap(), listener.accept().unwrap());
    client.set_nonblocking(true).unwrap();
    let (fd, read) = (client.poll_fd().unwrap(), || assert!((&client).read(&mut [0]).is_err()));
    let mut count = 0;
    while (&client).write(&[1; 5000]).inspect(|len| count += len).is_ok() || {
        read();
        is_readable(fd, 200_u8.into())
    } {}
    server.read_exact(&mut vec![0; count]).unwrap();
    drive(fd, || {
        read();
        (&client).write(b"last").ok()
    });
    assert_settles(fd, read);
}

fn each_operation_keeps_the_descriptor_readable_until_it_is_asked(fabric: Fabric) {
    let (client, server) = pair_with(fabric, &Config::new().receive_buffers(0, 0));
    let start = || client.start_recv(Buffer::new(client.protection_domain(), 8).unwrap()).unwrap();
    let (fd, [mut first, mut second, mut third]) = (client.poll_fd().unwrap(), [(); 3].map(|()| start()));
    assert_settles(fd, || assert!(first.try_wait().unwrap().is_none()));

    // The question for a later one takes the completion.
    server.send(b"first").unwrap();
    assert!(is_readable(fd, PATIENCE.try_into().unwrap()));
    assert!(second.try_wait().unwrap().is_none() && third.try_wait().unwrap().is_none());
    assert!(is_readable(fd, PollTimeout::ZERO) && first.try_wait().unwrap().is_some());
    assert_settles(fd, || {});

    server.send(b"second").unwrap();
    assert!(is_readable(fd, PATIENCE.try_into().unwrap()) && second.try_wait().unwrap().is_some());
    assert_settles(fd, || {});

    server.send(b"third").unwrap();
    assert!(is_readable(fd, PATIENCE.try_into().unwrap()) && start().try_wait().unwrap().is_none());
    drop(third);
    assert_settles(fd, || {});
}

fn one_thread_serves_many_clients(fabric: Fabric) {
    let mut server = Child::spawn(example("mio_server").arg(fabric.v4(0).to_string()));
    let address = server.wait_for_line("listening on ").replace("listening on ", "");
    let clients = Connection::connect_many(vec![address; 6], &Config::new().io_timeout(PATIENCE), 6);
    let clients: Vec<_> = clients.into_iter().map(Result::unwrap).collect();
    let message =
        |client: usize, index: usize| pattern(client + index, if index == 5 { 150_000 } else { index * 100 });
    for (number, client) in clients.iter().enumerate() {
        (0..20).for_each(|index| client.send(&message(number, index)).unwrap());
    }
    for (number, client) in clients.iter().enumerate().rev() {
        (0..20).for_each(|index| assert!(*client.recv().unwrap() == *message(number, index)));
        client.close().unwrap();
    }
    assert_eq!(server.kill().stderr, "");
}
