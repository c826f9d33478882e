use std::thread;
use std::time::Duration;

use testkit::{Fabric, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::{Config, Protocol};
use ucma::verbs::{Access, Buffer, Device, ProtectionDomain, Region, Work};

use super::{connect, exchange, listen, pair};
use crate::support::{assert_fails, pattern};

on_both!(
    messages_of_every_size_arrive_whole_while_earlier_ones_are_held,
    each_end_reads_and_writes_the_others_memory,
    many_operations_are_in_flight_on_memory_that_connections_share,
    halves_run_on_separate_threads,
    a_message_waits_for_a_late_receive,
    a_wait_that_times_out_leaves_the_connection_usable,
    a_message_larger_than_the_receive_buffer_says_so,
);
on_roce!(
    a_read_that_the_peer_does_not_serve_is_refused,
    a_sender_waits_for_a_slow_reader,
    immediate_data_and_atomics_pass_through
);

fn messages_of_every_size_arrive_whole_while_earlier_ones_are_held(fabric: Fabric) {
    let listener = listen(fabric, &Config::new().receive_buffers(2, 70_000));
    let (client, server) = connect(&listener, &Config::new().busy_poll(Duration::from_micros(50)));
    let sizes = [0, 1, 64, 65, 4096, 4097, 70_000, 5000];
    let held = sizes.map(|size| {
        client.send(&pattern(size, size)).unwrap();
        server.recv().unwrap()
    });
    for (size, message) in sizes.into_iter().zip(held) {
        assert_eq!(*message, *pattern(size, size));
    }
}

fn each_end_reads_and_writes_the_others_memory(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    for (active, passive) in [(&client, &server), (&server, &client)] {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let region = Region::new(passive.protection_domain(), 20_000, access).unwrap();
        for size in [8, 20_000] {
            let (mut there, mut back) = (vec![0; size], vec![0; size]);
            active.write(&pattern(size, size), region.remote()).unwrap();
            active.read(&mut back, region.remote()).unwrap();
            region.read_at(0, &mut there).unwrap();
            assert!(there == pattern(size, size) && back == there);
        }
        assert_fails(active.write(&[0; 20_001], region.remote()), ErrorKind::TooLarge, "20001");
        assert!(active.read(&mut [0; 20_001], region.remote()).is_err());
    }
    exchange(&client, &server);
}

fn many_operations_are_in_flight_on_memory_that_connections_share(fabric: Fabric) {
    const BLOCK: usize = 1000;
    let pd = ProtectionDomain::new(&Device::open_by_name(fabric.device).unwrap()).unwrap();
    let config = Config::new().protection_domain(&pd).local_addr(fabric.v4(0)).queue_depth(4);
    let listener = listen(fabric, &config);
    let pairs = [connect(&listener, &config), connect(&listener, &config)];
    let region = Region::new(&pd, 24 * BLOCK, Access::REMOTE_WRITE).unwrap();

    let buffers = Buffer::many(&pd, 24, BLOCK).unwrap().into_iter().enumerate();
    let start = |(index, mut buffer): (usize, Buffer)| {
        buffer.extend_from_slice(&pattern(index, BLOCK)).unwrap();
        pairs[index % 2]
            .0
            .start(Work::write(buffer, region.remote().slice(index * BLOCK..).unwrap()))
            .unwrap()
    };
    let operations: Vec<_> = buffers.map(start).collect();
    for (index, mut operation) in operations.into_iter().enumerate().rev() {
        assert_eq!(*operation.wait().unwrap().into_buffer().unwrap(), *pattern(index, BLOCK));
        assert_fails(operation.wait(), ErrorKind::InvalidState, "already taken");
    }
    pairs.iter().for_each(|(client, server)| exchange(client, server));
    let mut written = vec![0; 24 * BLOCK];
    region.read_at(0, &mut written).unwrap();
    assert!(written.chunks(BLOCK).enumerate().all(|(index, block)| block == pattern(index, BLOCK)));

    let foreign = Buffer::new(&ProtectionDomain::new(pd.device()).unwrap(), 8).unwrap();
    let (error, buffer) = pairs[0].0.start(Work::send(foreign)).unwrap_err().into_parts();
    assert!(error.to_string().contains("another protection domain") && buffer.is_some(), "{error}");
}

fn halves_run_on_separate_threads(fabric: Fabric) {
    const MESSAGES: usize = 100;
    let (client, server) = pair(fabric, &Config::new().receive_buffers(MESSAGES as u32, 256).queue_depth(2));
    thread::scope(|scope| {
        for (sender, receiver) in [client.into_split(), server.into_split()] {
            scope.spawn(move || (0..MESSAGES).for_each(|index| sender.send(&pattern(index, 200)).unwrap()));
            scope.spawn(move || {
                (0..MESSAGES).for_each(|index| assert_eq!(*receiver.recv().unwrap(), *pattern(index, 200)));
            });
        }
    });
}

/// iWARP cannot make a sender wait, so there the connection's own buffers have to stand in.
fn a_message_waits_for_a_late_receive(fabric: Fabric) {
    let config = if fabric.is_iwarp() { Config::new() } else { Config::new().receive_buffers(0, 0) };
    let (client, server) = connect(&listen(fabric, &config), &Config::new());
    client.send(b"early").unwrap();
    thread::sleep(Duration::from_millis(200));
    let buffer = Buffer::new(server.protection_domain(), 64).unwrap();
    if fabric.is_iwarp() {
        assert_fails(server.start_recv(buffer), ErrorKind::InvalidState, "receive_buffers(0, 0)");
        assert_eq!(&*server.recv().unwrap(), b"early");
    } else {
        assert_fails(server.recv(), ErrorKind::InvalidState, "start_recv");
        assert_eq!(&*server.start_recv(buffer).unwrap().wait().unwrap().into_buffer().unwrap(), b"early");
    }
    client.flush().unwrap();
}

fn a_wait_that_times_out_leaves_the_connection_usable(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().io_timeout(Duration::from_millis(50)));
    assert_fails(client.recv(), ErrorKind::TimedOut, "timed out");
    testkit::eventually("it is sent", || server.send(b"late").is_ok());
    testkit::eventually("it arrives", || client.recv().is_ok_and(|message| &*message == b"late"));
}

fn a_message_larger_than_the_receive_buffer_says_so(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().protocol(Protocol::Plain).receive_buffers(4, 100));
    client.send(b"fits").unwrap();
    client.send(&[7; 101]).unwrap();
    assert_eq!(&*server.recv().unwrap(), b"fits");
    assert_fails(server.recv(), ErrorKind::TooLarge, "larger than the receive buffer of 100 bytes");
    assert!(client.recv().is_err());
}

fn a_sender_waits_for_a_slow_reader(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().receive_buffers(2, 256).queue_depth(2));
    let sender = thread::spawn(move || {
        (0..20).for_each(|index| client.send(&pattern(index, 200)).unwrap());
        client.flush()
    });
    for index in 0..20 {
        thread::sleep(Duration::from_millis(3));
        assert_eq!(*server.recv().unwrap(), *pattern(index, 200));
    }
    sender.join().unwrap().unwrap();
}

fn immediate_data_and_atomics_pass_through(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    let counter =
        Region::new(server.protection_domain(), 8, Access::REMOTE_WRITE | Access::REMOTE_ATOMIC).unwrap();
    client.start(Work::write(&5_u64.to_ne_bytes(), counter.remote()).immediate(9)).unwrap().wait().unwrap();
    let notice = server.recv().unwrap();
    assert_eq!((notice.len(), notice.immediate()), (0, Some(9)));

    let mut add = client.start(Work::fetch_add(
        Buffer::new(client.protection_domain(), 8).unwrap(),
        counter.remote(),
        1,
    ));
    assert_eq!(*add.as_mut().unwrap().wait().unwrap().into_buffer().unwrap(), 5_u64.to_ne_bytes());
}

fn a_read_that_the_peer_does_not_serve_is_refused(fabric: Fabric) {
    let serves_none = Config::new().read_depths(ucma::cm::ReadDepths::new(1, 0));
    let (client, server) = connect(&listen(fabric, &Config::new()), &serves_none);
    let source = Region::new(client.protection_domain(), 8, Access::REMOTE_READ).unwrap().remote();
    assert_fails(server.read(&mut [0; 8], source), ErrorKind::InvalidState, "read depth of 0");
    let sink = Buffer::new(server.protection_domain(), 8).unwrap();
    assert!(server.start(Work::read(sink, source)).unwrap_err().into_parts().1.is_some());
    exchange(&client, &server);
}
