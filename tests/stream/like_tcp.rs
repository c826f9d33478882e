//! What a user of `TcpStream` expects.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{CountingAllocator, Fabric, Resources, eventually, eventually_eq, on_both, on_roce, rng};
use ucma::net::{Pool, StreamListener};

use crate::pair::{assert_closed, assert_delivers, config, pair, pair_with, random_bytes};

on_both!(
    a_half_closed_stream_carries_the_answer,
    a_server_may_write_and_leave_at_once,
    a_full_stream_holds_the_writer_back,
    closing_ends_the_peers_writes_and_leaves_nothing,
);
on_roce!(
    peeks_and_slices,
    a_shutdown_wakes_those_who_wait,
    moving_bytes_allocates_nothing,
    a_pool_serves_streams
);

const BRIEF: Duration = Duration::from_millis(30);

fn a_half_closed_stream_carries_the_answer(fabric: Fabric) {
    let (client, mut server) = pair(fabric);
    assert_eq!((client.local_addr(), client.peer_addr()), (server.peer_addr(), server.local_addr()));
    let (reader, mut writer) = client.into_split();
    writer.write_all(b"question").unwrap();
    drop(writer);
    assert_eq!(reader.stream().write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_delivers(&server, b"question");
    assert_delivers(&server, b"");
    server.write_all(b"answer").unwrap();
    server.shutdown(Shutdown::Write).unwrap();
    assert_delivers(reader, b"answer");
    server.close().unwrap();
}

fn a_server_may_write_and_leave_at_once(fabric: Fabric) {
    let listener = StreamListener::bind_with(fabric.v4(0), &config()).unwrap();
    let address = listener.local_addr();
    let greetings = [vec![], vec![1], random_bytes(&mut rng(), 60_000)];
    thread::scope(|scope| {
        scope.spawn(|| {
            greetings.iter().for_each(|bytes| listener.accept().unwrap().write_all(bytes).unwrap())
        });
        for bytes in &greetings {
            assert_delivers(ucma::net::Stream::connect_with(address, &config()).unwrap(), bytes);
        }
    });
}

fn a_full_stream_holds_the_writer_back(fabric: Fabric) {
    const RING: usize = 16 << 10;
    let (mut client, mut server) = pair_with(fabric, &config().stream_buffers(RING, RING));
    assert_eq!(
        server.set_read_timeout(Some(Duration::ZERO)).unwrap_err().kind(),
        ucma::ErrorKind::InvalidInput
    );
    let patience = server.read_timeout();
    server.set_read_timeout(Some(BRIEF)).unwrap();
    let start = Instant::now();
    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(start.elapsed() >= BRIEF);
    server.set_read_timeout(patience).unwrap();
    assert_eq!(server.read(&mut []).unwrap(), 0);

    let bytes = random_bytes(&mut rng(), 3 * RING);
    thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(&bytes[..RING]).unwrap());
        eventually_eq(|| server.peek(&mut [0; 2 * RING]).unwrap(), RING);
    });
    client.set_nonblocking(true).unwrap();
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    client.set_nonblocking(false).unwrap();
    client.set_write_timeout(Some(BRIEF)).unwrap();
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::TimedOut);
    client.set_write_timeout(patience).unwrap();

    thread::scope(|scope| {
        scope.spawn(|| assert_delivers(&server, &bytes));
        client.write_all(&bytes[RING..]).unwrap();
        drop(client);
    });
}

fn closing_ends_the_peers_writes_and_leaves_nothing(fabric: Fabric) {
    let (mut client, mut server) = pair(fabric);
    server.write_all(b"last words").unwrap();
    thread::scope(|scope| {
        let writer = scope.spawn(|| (&client).write_all(&vec![0; 1 << 20]));
        assert_eq!(server.peek(&mut [0]).unwrap(), 1);
        server.close().unwrap();
        assert_closed(&writer.join().unwrap().unwrap_err());
    });
    assert_delivers(&mut client, b"last words");
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    server.close().unwrap();
    assert_eq!(server.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    drop((client, server));
    eventually_eq(Resources::current, Resources::default());
}

fn peeks_and_slices(fabric: Fabric) {
    let (mut client, mut server) = pair(fabric);
    let slices = [IoSlice::new(b"one"), IoSlice::new(b""), IoSlice::new(b" two")];
    assert_eq!(client.write_vectored(&slices).unwrap(), 7);
    let (mut first, mut second) = ([0; 2], [0; 8]);
    assert_eq!((server.peek(&mut first).unwrap(), &first), (2, b"on"));
    let len = server.read_vectored(&mut [IoSliceMut::new(&mut first), IoSliceMut::new(&mut second)]).unwrap();
    assert_eq!((len, &first, &second[..5]), (7, b"on", &b"e two"[..]));
}

fn a_shutdown_wakes_those_who_wait(fabric: Fabric) {
    let (client, _server) = pair(fabric);
    let [mut reader, mut writer] = [(); 2].map(|()| client.try_clone().unwrap());
    let reader = thread::spawn(move || reader.read(&mut [0]));
    let writer = thread::spawn(move || writer.write_all(&vec![0; 1 << 20]));
    thread::sleep(5 * BRIEF);
    client.shutdown(Shutdown::Read).unwrap();
    assert_eq!(reader.join().unwrap().unwrap(), 0);
    assert!(!writer.is_finished());
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(writer.join().unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

fn moving_bytes_allocates_nothing(fabric: Fabric) {
    let (mut client, mut server) = pair(fabric);
    client.set_nonblocking(true).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut pass = || {
        let (mut left, mut piece) = (300_000, [0; 700]);
        while left > 0 {
            let _ = client.write(&piece).map_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock));
            match server.read(&mut piece) {
                Ok(len) => left -= len.min(left),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
    };
    // A few lists grow to their working size, by doubling.
    pass();
    assert!(CountingAllocator::measure(pass).1.count < 10);
}

fn a_pool_serves_streams(fabric: Fabric) {
    // Room for all: the ends are on different devices, and one's leftovers must not crowd out the other's.
    let pool = Pool::new(4096);
    // A short timewait, so that the queue pairs soon are ready again.
    let config = config().pool(&pool).ack_timeout(testkit::ack_timeout(14));
    let exchange = || {
        let before = pool.len();
        let (mut client, server) = pair_with(fabric, &config);
        let reused = before - pool.len();
        client.write_all(b"hello").unwrap();
        client.close().unwrap();
        assert_delivers(&server, b"hello");
        server.close().unwrap();
        reused
    };
    exchange();
    assert_eq!(pool.len(), 2);
    eventually("both queue pairs are reused", || exchange() == 2);
}
