//! Work that the peer's device refuses, and waiting for operations.

use testkit::{Fabric, on_both, on_roce};
use ucma::ErrorKind;
use ucma::net::Config;
use ucma::verbs::{Access, Buffer, Region, Work};

use super::{Operation, connect, exchange, listen, pair};
use crate::support::{assert_fails, pattern};

on_both!(
    a_failure_that_nobody_waited_for_is_reported,
    both_ends_learn_of_an_access_to_a_region_that_is_gone,
    posted_sends_are_messages_like_any_other,
);
on_roce!(the_first_of_many_operations_can_be_awaited);

fn a_failure_that_nobody_waited_for_is_reported(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    for (is_stale, flushes) in [(false, true), (false, false), (true, true), (true, false)] {
        let (client, server) = connect(&listener, &Config::new());
        let region = Region::new(server.protection_domain(), 8, Access::REMOTE_READ).unwrap();
        let target = region.remote();
        let _kept = (!is_stale).then_some(region);
        drop(client.start(Work::write(b"refused", target)).unwrap());
        let error = if flushes { client.flush() } else { client.close() }.unwrap_err();
        assert!(error.to_string().contains("refused"), "{error}");
        assert!(server.next_message().is_err());
    }
}

fn both_ends_learn_of_an_access_to_a_region_that_is_gone(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new());
    let [evicted, valid] =
        [(); 2].map(|()| Region::new(server.protection_domain(), 8, Access::REMOTE_READ).unwrap());
    let sources = [evicted.remote(), valid.remote()];
    drop(evicted);
    let sinks = [(); 2].map(|()| Region::new(client.protection_domain(), 8, Access::READ_SINK).unwrap());
    let [first, second] =
        [0, 1].map(|index| client.start(Work::read(sinks[index].slice(..).unwrap(), sources[index])));

    // Soft-iWARP tells neither end which work it was.
    let kind = if fabric.is_iwarp() { ErrorKind::ConnectionReset } else { ErrorKind::PermissionDenied };
    assert_fails(first.unwrap().wait(), kind, "refused");
    // It may have come too late to be posted.
    if let Ok(mut second) = second {
        assert_fails(second.wait(), ErrorKind::ConnectionReset, "flushed");
    }
    assert_fails(server.next_message(), ErrorKind::ConnectionReset, "refused an access");
}

fn posted_sends_are_messages_like_any_other(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().queue_depth(1));
    let filled = |bytes: &[u8]| {
        let mut buffer = Buffer::new(client.protection_domain(), bytes.len().max(1)).unwrap();
        buffer.extend_from_slice(bytes).unwrap();
        buffer
    };
    // More than there are credits, and some look like frames of the protocol.
    let messages: Vec<_> = (0..30)
        .map(|index| [vec![], vec![0, 0, 0, 0, 0, 0, 0, 7], pattern(index, 4096)][index % 3].clone())
        .collect();
    for message in &messages {
        client.start(Work::send(filled(message))).unwrap().wait().unwrap();
        client.send(message).unwrap();
    }
    for message in &messages {
        assert!(*server.recv().unwrap() == **message && *server.recv().unwrap() == **message);
    }

    let (error, buffer) = client.start(Work::send(filled(&[0; 5000]))).unwrap_err().into_parts();
    assert_eq!((error.kind(), buffer.unwrap().len()), (ErrorKind::TooLarge, 5000));
    let foreign = Buffer::new(server.protection_domain(), 8).unwrap();
    assert_fails(client.start(Work::send(foreign)), ErrorKind::InvalidInput, "another protection domain");
    exchange(&client, &server);
}

fn the_first_of_many_operations_can_be_awaited(fabric: Fabric) {
    let listener = listen(fabric, &Config::new().receive_buffers(0, 0));
    let pairs = [(); 3].map(|()| connect(&listener, &Config::new()));
    let receive = |index: usize| {
        let server = &pairs[index].1;
        server.start_recv(Buffer::new(server.protection_domain(), 8).unwrap()).unwrap()
    };
    let mut receives = [0, 1, 1, 2].map(receive);
    for (client, expected) in [(2, 3), (1, 1), (0, 0), (1, 2)] {
        let index = std::thread::scope(|scope| {
            scope.spawn(|| pairs[client].0.send(&[expected]).unwrap());
            Operation::wait_any(&receives).unwrap()
        });
        assert_eq!((index as u8, receives[index].wait().unwrap().buffer().unwrap()[0]), (expected, expected));
    }
    assert_fails(Operation::wait_any(&receives), ErrorKind::InvalidState, "no operation");
}
