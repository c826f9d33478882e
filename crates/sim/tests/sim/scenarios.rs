//! One list of scenarios for the simulator and for the real soft devices, which keeps them alike.

mod in_flight;

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use testkit::PATIENCE;
use ucma::cm::{EventChannel, EventKind, Identifier, Params, PortSpace, QpAttributes, QpState, ReadDepths};
use ucma::net::{Config, Connection, Listener, Stream, StreamListener};
use ucma::verbs::{
    Access, AsyncEventKind, Buffer, Completion, CompletionQueue, Device, Opcode, ProtectionDomain, QueuePair,
    Region, RemoteRegion, SharedReceiveQueue, Work,
};
use ucma::{ErrorKind, Result};

use crate::support::{block_on, echo, pattern, ping};

/// Where a scenario runs.
#[derive(Clone, Copy)]
struct Place {
    /// The host's address, with port 0.
    address: SocketAddr,
    is_iwarp: bool,
}

impl Place {
    fn simulated(fabric: &ucma_sim::Fabric) -> Self {
        Self { address: (fabric.host("test").ip(), 0).into(), is_iwarp: fabric.adapter().is_iwarp() }
    }

    fn real(fabric: testkit::Fabric) -> Self {
        Self { address: fabric.v4(0), is_iwarp: fabric.is_iwarp() }
    }
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod simulated {$(
            #[test]
            fn $name() {
                crate::support::on_both(0..3, |fabric| {
                    super::$name(super::Place::simulated(fabric)).unwrap();
                });
            }
        )*}

        mod real {
            $(fn $name(fabric: testkit::Fabric) -> ucma::Result<()> {
                super::$name(super::Place::real(fabric))
            })*
            testkit::on_both!($($name),*);
        }
    };
}

scenarios!(
    messages_of_all_sizes_come_back,
    a_stream_carries_bytes_to_its_end,
    tasks_exchange_messages,
    nobody_listens,
    a_rejection_carries_its_reason,
    a_port_is_taken,
    a_receive_times_out,
    a_peer_vanishes_with_no_goodbye,
    the_handshake_settles_the_read_depths,
    reads_and_writes_move_bytes,
    atomics_and_immediate_data,
    a_shared_queue_serves_receives,
    a_stale_key_is_refused,
    a_range_past_the_end_is_refused,
    a_missing_right_is_refused,
    another_domains_key_is_refused,
    a_message_is_too_long,
    no_receive_is_posted,
    a_full_queue_refuses_work,
    the_error_state_flushes,
    a_disconnect_reaches_both_ends,
);

/// One end of a connection on `cm` and `verbs`.
struct End {
    qp: QueuePair,
    id: Identifier,
    channel: EventChannel,
}

impl End {
    fn pd(&self) -> &ProtectionDomain {
        self.qp.protection_domain()
    }

    fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = Buffer::new(self.pd(), bytes.len())?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    fn next(&self) -> Result<Completion> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.qp.send_cq().poll()? {
                return Ok(completion);
            }
            assert!(start.elapsed() < PATIENCE, "nothing has completed");
            thread::sleep(Duration::from_micros(200));
        }
    }

    fn run(&self, work: Work<'_>) -> Result<Completion> {
        self.qp.post(work)?;
        self.next()
    }

    fn expect(&self, kind: EventKind) -> Result<()> {
        self.channel.next_timeout(PATIENCE)?.require(kind).map(drop)
    }
}

fn queue_pair(id: &Identifier, is_shared: bool) -> Result<QueuePair> {
    let device = Device::open(id.device()?)?;
    let (pd, cq) = (ProtectionDomain::new(&device)?, CompletionQueue::new(&device, 64)?);
    let builder = QueuePair::builder(&pd, &cq).send_depth(4);
    if is_shared { builder.shared_receive_queue(&SharedReceiveQueue::new(&pd, 8)?) } else { builder }.build()
}

/// A client that has sent its request.
fn dial(server: ucma::Address, params: &Params<'_>) -> Result<End> {
    let channel = EventChannel::open()?;
    let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, server, PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::AddressResolved)?;
    id.resolve_route(PATIENCE)?;
    channel.next_timeout(PATIENCE)?.require(EventKind::RouteResolved)?;
    let qp = queue_pair(&id, false)?;
    id.connect(&qp, params)?;
    Ok(End { qp, id, channel })
}

fn listen(place: Place) -> Result<(EventChannel, Identifier)> {
    let channel = EventChannel::open()?;
    let listener = channel.create_id(PortSpace::Tcp)?;
    listener.bind(place.address)?;
    listener.listen(1)?;
    Ok((channel, listener))
}

/// A client and a server.
fn pair_with(place: Place, params: &Params<'_>, is_shared: bool) -> Result<(End, End)> {
    let (channel, listener) = listen(place)?;
    let client = dial(listener.local_addr()?, params)?;
    let request = channel.next_timeout(PATIENCE)?.into_request().unwrap();
    let qp = queue_pair(request.id(), is_shared)?;
    let server = End { id: request.accept(&qp, params)?, qp, channel };
    client.expect(EventKind::ConnectResponse)?;
    client.id.establish(&client.qp)?;
    server.expect(EventKind::Established)?;
    // Soft-iWARP can overlook what follows the handshake at once.
    thread::sleep(Duration::from_millis(50));
    Ok((client, server))
}

fn pair(place: Place) -> Result<(End, End)> {
    pair_with(place, &Params::new().rnr_delay(Duration::from_millis(1)), false)
}

fn messages_of_all_sizes_come_back(place: Place) -> Result<()> {
    let listener = Listener::bind(place.address)?;
    let address = listener.local_addr();
    let server = thread::spawn(move || echo(&listener.accept()?));
    let client = Connection::connect(address)?;
    for len in [0, 1, 64, 4096, 100_000] {
        client.send(&pattern(len, len))?;
        assert_eq!(*client.recv()?, *pattern(len, len));
    }
    client.close()?;
    server.join().unwrap()
}

fn a_stream_carries_bytes_to_its_end(place: Place) -> Result<()> {
    let listener = StreamListener::bind(place.address)?;
    let address = listener.local_addr();
    let server = thread::spawn(move || {
        let mut bytes = Vec::new();
        listener.accept().unwrap().read_to_end(&mut bytes).map(|_| bytes)
    });
    let mut client = Stream::connect(address)?;
    client.write_all(&pattern(1, 300_000)).unwrap();
    client.shutdown(Shutdown::Write)?;
    assert!(server.join().unwrap().unwrap() == pattern(1, 300_000));
    Ok(())
}

fn tasks_exchange_messages(place: Place) -> Result<()> {
    use ucma::net::tokio::{Connection, Listener};
    block_on(async {
        let listener = Listener::bind(place.address).await?;
        let (client, server) =
            tokio::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
        client.send(b"hello").await?;
        assert_eq!(*server.recv().await?, *b"hello");
        let (closed, last) = tokio::join!(client.close(), async move { server.next_message().await });
        assert!(last?.is_none());
        closed
    })
}

fn nobody_listens(place: Place) -> Result<()> {
    assert_eq!(
        Connection::connect((place.address.ip(), 9)).unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );
    Ok(())
}

fn a_rejection_carries_its_reason(place: Place) -> Result<()> {
    let (channel, listener) = listen(place)?;
    let client = dial(listener.local_addr()?, &Params::new().private_data(b"who"))?;
    let request = channel.next_timeout(PATIENCE)?.into_request().unwrap();
    assert!(request.private_data().starts_with(b"who"));
    assert_eq!(request.private_data().len(), if place.is_iwarp { 3 } else { 56 });
    request.reject(b"busy")?;

    let error = client.expect(EventKind::ConnectResponse).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected);
    assert!(error.private_data().starts_with(b"busy"));
    assert_eq!(error.private_data().len(), if place.is_iwarp { 4 } else { 148 });
    Ok(())
}

fn a_port_is_taken(place: Place) -> Result<()> {
    let listener = Listener::bind(place.address)?;
    assert_eq!(Listener::bind(listener.local_addr()).unwrap_err().kind(), ErrorKind::AddrInUse);
    Ok(())
}

fn a_receive_times_out(place: Place) -> Result<()> {
    let listener = Listener::bind(place.address)?;
    let address = listener.local_addr();
    let server = thread::spawn(move || echo(&listener.accept()?));
    let client = Connection::connect(address)?;
    let (start, timeout) = (Instant::now(), Duration::from_millis(50));
    assert_eq!(client.recv_timeout(timeout).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(start.elapsed() >= timeout);
    ping(&client)?;
    client.close()?;
    server.join().unwrap()
}

/// The peer is no `Connection`, and only its kernel hangs up.
fn a_peer_vanishes_with_no_goodbye(place: Place) -> Result<()> {
    let listener = Listener::bind_with(place.address, &Config::new().io_timeout(PATIENCE))?;
    let client = dial(listener.local_addr(), &Params::new())?;
    let server = listener.accept()?;
    client.expect(EventKind::ConnectResponse)?;
    client.id.establish(&client.qp)?;
    thread::sleep(Duration::from_millis(50));
    client.run(Work::send(client.buffer(b"last")?))?.result()?;
    assert_eq!(*server.recv()?, *b"last");
    drop(client);
    assert_eq!(server.recv().unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(server.send(b"late").unwrap_err().kind(), ErrorKind::Disconnected);
    Ok(())
}

fn the_handshake_settles_the_read_depths(place: Place) -> Result<()> {
    let (channel, listener) = listen(place)?;
    let client = dial(listener.local_addr()?, &Params::new().read_depths(ReadDepths::new(2, 4)))?;
    let request = channel.next_timeout(PATIENCE)?.into_request().unwrap();
    assert_eq!(request.peer_params().read_depths, ReadDepths::new(4, 2));
    let qp = queue_pair(request.id(), false)?;
    let _id = request.accept(&qp, &Params::new().read_depths(ReadDepths::new(3, 2)))?;
    let response = client.channel.next_timeout(PATIENCE)?.require(EventKind::ConnectResponse)?;
    assert_eq!(response.peer_params().unwrap().read_depths, ReadDepths::new(2, 3));
    Ok(())
}

fn reads_and_writes_move_bytes(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let target = Region::new(server.pd(), 100, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let sink = Region::new(client.pd(), 100, Access::READ_SINK)?;
    client.run(Work::write(client.buffer(&[7; 40])?, target.remote().slice(60..)?))?.result()?;
    let read = client.run(Work::read(sink.slice(..)?, target.remote()).token(5))?;
    assert_eq!((read.is_success(), read.opcode(), read.token()), (true, Opcode::Read, 5));
    let mut bytes = [1; 100];
    sink.read_at(0, &mut bytes)?;
    assert_eq!(bytes[..], [[0; 60].as_slice(), &[7; 40]].concat());
    Ok(())
}

fn atomics_and_immediate_data(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let target = Region::new(server.pd(), 8, Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)?;
    let old = |work| Ok::<_, ucma::Error>(client.run(work)?.into_buffer().unwrap().to_vec());
    let write = Work::write(client.buffer(&5u64.to_ne_bytes())?, target.remote()).immediate(0xabcd);
    let add = Work::fetch_add(Buffer::new(client.pd(), 8)?, target.remote(), 2);
    if place.is_iwarp {
        assert_eq!(client.qp.post(add).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(client.qp.post(write).unwrap_err().kind(), ErrorKind::Unsupported);
        return Ok(());
    }
    server.qp.post_receive(1, ())?;
    client.run(write)?.result()?;
    let arrival = server.next()?;
    assert_eq!(
        (arrival.opcode(), arrival.immediate(), arrival.byte_len()),
        (Opcode::ReceiveWrite, Some(0xabcd), 8)
    );
    assert_eq!(old(add)?, 5u64.to_ne_bytes());
    for (expected, found) in [(6, 7u64), (7, 7), (7, 9)] {
        let swap = Work::compare_swap(Buffer::new(client.pd(), 8)?, target.remote(), expected, 9);
        assert_eq!(old(swap)?, found.to_ne_bytes());
    }
    Ok(())
}

fn a_shared_queue_serves_receives(place: Place) -> Result<()> {
    let (client, server) = pair_with(place, &Params::new(), true)?;
    let shared = server.qp.shared_receive_queue().unwrap();
    for token in 0..3 {
        shared.post_receive(token, Buffer::new(server.pd(), 8)?)?;
    }
    shared.arm(2)?;
    for token in 0..3 {
        client.run(Work::send(client.buffer(&[token as u8; 3])?))?.result()?;
        let received = server.next()?;
        assert_eq!((received.token(), received.qp_number()), (token, server.qp.number()));
        assert_eq!(*received.into_buffer().unwrap(), [token as u8; 3]);
    }
    let event = server.qp.device().next_event_timeout(PATIENCE)?;
    assert_eq!((event.kind(), event.key()), (AsyncEventKind::SharedQueueLimitReached, Some(shared.key())));
    Ok(())
}

/// The read fails, and ends the connection. On RoCE that shows in the queue pair that has refused it.
fn assert_read_is_refused(place: Place, client: &End, server: &End, source: RemoteRegion) -> Result<()> {
    server.qp.post_receive(1, ())?;
    let sink = Region::new(client.pd(), source.len() as usize, Access::READ_SINK)?;
    let error = client.run(Work::read(sink.slice(..)?, source))?.result().unwrap_err();
    // On iWARP the connection can close before the refusal is reported.
    let is_flushed = place.is_iwarp && error.kind() == ErrorKind::Disconnected;
    assert!(error.kind() == ErrorKind::PermissionDenied || is_flushed, "{error:?}");
    if place.is_iwarp {
        return client.expect(EventKind::Disconnected);
    }
    assert!(server.next()?.is_flushed());
    Ok(())
}

fn a_stale_key_is_refused(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let stale = Region::new(server.pd(), 64, Access::REMOTE_READ)?.remote();
    assert_read_is_refused(place, &client, &server, stale)
}

fn a_range_past_the_end_is_refused(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let region = Region::new(server.pd(), 64, Access::REMOTE_READ)?;
    let shifted = RemoteRegion::new(region.remote().address() + 1, 64, region.remote().key());
    assert_read_is_refused(place, &client, &server, shifted)
}

fn a_missing_right_is_refused(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let region = Region::new(server.pd(), 64, Access::REMOTE_WRITE)?;
    assert_read_is_refused(place, &client, &server, region.remote())
}

fn another_domains_key_is_refused(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let region = Region::new(&ProtectionDomain::new(server.qp.device())?, 64, Access::REMOTE_READ)?;
    assert_read_is_refused(place, &client, &server, region.remote())
}

fn a_message_is_too_long(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    server.qp.post_receive(1, Buffer::new(server.pd(), 64)?)?;
    let sent = client.run(Work::send(client.buffer(&[1; 65])?))?;
    // On iWARP a send has completed once TCP has it.
    assert_eq!(sent.is_success(), place.is_iwarp);
    assert_eq!(server.next()?.result().unwrap_err().kind(), ErrorKind::TooLarge);
    Ok(())
}

fn no_receive_is_posted(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    client.qp.post(Work::send(client.buffer(b"early")?))?;
    if place.is_iwarp {
        return client.expect(EventKind::Disconnected).and(server.expect(EventKind::Disconnected));
    }
    thread::sleep(Duration::from_millis(20));
    assert!(client.qp.send_cq().poll()?.is_none());
    server.qp.post_receive(1, Buffer::new(server.pd(), 8)?)?;
    client.next()?.result()?;
    assert_eq!(*server.next()?.into_buffer().unwrap(), *b"early");

    let impatient = Params::new().rnr_retry_count(1).rnr_delay(Duration::from_millis(1));
    let (client, _server) = pair_with(place, &impatient, false)?;
    let error = client.run(Work::send(()))?.result().unwrap_err();
    assert!(error.to_string().contains("no receive posted"), "{error}");
    Ok(())
}

fn a_full_queue_refuses_work(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    let target = Region::new(server.pd(), 8, Access::REMOTE_WRITE)?;
    let post =
        || Ok::<_, ucma::Error>(client.qp.post(Work::write(client.buffer(&[1; 8])?, target.remote()))?);
    (0..4).try_for_each(|_| post())?;
    assert_eq!(post().unwrap_err().kind(), ErrorKind::QueueFull);
    client.next()?.result()?;
    post()?;
    (0..4).try_for_each(|_| client.next()?.result())
}

fn the_error_state_flushes(place: Place) -> Result<()> {
    let (client, _server) = pair(place)?;
    (0..3).try_for_each(|token| client.qp.post_receive(token, ()))?;
    client.qp.modify(&QpAttributes::state_only(QpState::Error))?;
    for token in 0..3 {
        let flushed = client.next()?;
        assert_eq!((flushed.is_flushed(), flushed.token()), (true, token));
    }
    let error = client.qp.modify(&QpAttributes::state_only(QpState::ReadyToSend));
    assert!(place.is_iwarp || error.unwrap_err().kind() == ErrorKind::InvalidState);
    Ok(())
}

fn a_disconnect_reaches_both_ends(place: Place) -> Result<()> {
    let (client, server) = pair(place)?;
    server.qp.post_receive(1, ())?;
    client.id.disconnect(&client.qp)?;
    server.expect(EventKind::Disconnected)?;
    if !place.is_iwarp {
        // Only the server's own disconnect flushes its work, and answers the client.
        assert!(server.qp.send_cq().poll()?.is_none() && client.channel.try_next()?.is_none());
        server.id.disconnect(&server.qp)?;
    }
    assert!(server.next()?.is_flushed());
    client.expect(EventKind::Disconnected)
}
