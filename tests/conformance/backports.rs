//! What only a recent kernel shows. Its Soft-RoCE is removed from under its users, as hardware is.

use std::io::{Read, Write};
use std::thread;

use testkit::{
    Fabric, KernelLog, PATIENCE, Resources, ScratchDevice, eventually_eq, on_roce, open_descriptors,
};
use ucma::ErrorKind;
use ucma::cm::{EventKind, PortSpace, Service};
use ucma::net::{Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Buffer, Device};

use crate::pair::Pair;
use crate::support::*;

on_roce!(guest: verbs_objects_outlive_their_device, connections_and_streams_outlive_their_device);
on_roce!(written_events_arrive_in_order, a_service_needs_a_subnet_administrator);

fn verbs_objects_outlive_their_device(fabric: Fabric) {
    let mut log = KernelLog::mark();
    let scratch = ScratchDevice::new(fabric.transport);
    let descriptors = open_descriptors();
    let (server, pair) = Pair::on(scratch.fabric());
    pair.exchange();
    let queues = &pair.client.queues;
    let mut kept = queues.buffer(b"kept");

    let idle = Pair::to(&server);
    let notifications = idle.server.queues.qp.send_cq().channel().unwrap();
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| notifications.next_timeout(PATIENCE));
        scratch.delete();
        assert_fails(sleeper.join().unwrap(), ErrorKind::DeviceRemoved, &["removed"]);
    });

    assert_fails(queues.qp.receive_cq().arm(), ErrorKind::DeviceRemoved, &["removed"]);
    assert_fails(queues.qp.query(), ErrorKind::DeviceRemoved, &["removed"]);
    assert_fails(Buffer::new(queues.pd(), 8), ErrorKind::DeviceRemoved, &["removed"]);
    // The kernel has taken back the rings that the provider maps, and touching them must not fault.
    match queues.qp.receive_cq().poll() {
        Ok(completion) => assert!(completion.is_none_or(|completion| completion.result().is_err())),
        Err(error) => assert_says(&error, ErrorKind::DeviceRemoved, &["removed"]),
    }
    assert_eq!(&*kept, b"kept");
    kept.fill(0);

    // A device of the same name is another device, even while the old one is open.
    scratch.add();
    let reopened = Device::open_by_name(scratch.fabric().device).unwrap();
    assert_ne!(reopened.info().index(), queues.qp.device().info().index());
    Pair::on(scratch.fabric()).1.exchange();

    drop((kept, pair, idle, server, reopened));
    assert_eq!(open_descriptors(), descriptors);
    assert_eq!(Resources::current(), Resources::default());
    log.assert_clean();
}

fn connections_and_streams_outlive_their_device(fabric: Fabric) {
    let scratch = ScratchDevice::new(fabric.transport);
    let address = scratch.fabric().v4(0);
    let connect = || {
        let listener = Listener::bind(address).unwrap();
        thread::scope(|scope| {
            let client = scope.spawn(|| Connection::connect(listener.local_addr()).unwrap());
            let server = listener.accept().unwrap();
            (client.join().unwrap(), server)
        })
    };
    let (client, server) = connect();
    client.send(b"before").unwrap();
    let message = server.recv().unwrap();
    let listener = StreamListener::bind(address).unwrap();
    let (mut writer, mut reader) = thread::scope(|scope| {
        let writer = scope.spawn(|| Stream::connect(listener.local_addr()).unwrap());
        let reader = listener.accept_timeout(PATIENCE).unwrap();
        (writer.join().unwrap(), reader)
    });

    thread::scope(|scope| {
        scope.spawn(|| server.recv().unwrap_err());
        scope.spawn(|| reader.read(&mut [0]).unwrap_err());
        scratch.delete();
    });
    assert!(client.recv().is_err() && client.send(b"after").is_err());
    assert!(writer.read(&mut [0]).is_err() && writer.write_all(b"after").is_err());
    assert_eq!(&*message, b"before");

    scratch.add();
    let (new_client, new_server) = connect();
    new_client.send(b"again").unwrap();
    assert_eq!(&*new_server.recv().unwrap(), b"again");

    drop((message, client, server, writer, reader, listener, new_client, new_server));
    eventually_eq(Resources::current, Resources::default());
}

fn written_events_arrive_in_order(_: Fabric) {
    let channel = channel();
    let id = channel.create_id(PortSpace::Tcp).unwrap();
    let written = [(0, 0), (-5, 42), (i32::MAX, u64::MAX)];
    for (status, argument) in written {
        id.write_event(status, argument).unwrap();
    }
    for (status, argument) in written {
        let event = channel.next_timeout(PATIENCE).unwrap();
        assert_eq!((event.kind(), event.key()), (EventKind::User, id.key()));
        assert_eq!((event.status(), event.user_argument()), (status, Some(argument)));
    }
}

/// Only InfiniBand has one. These errnos show that the kernel understood each command.
fn a_service_needs_a_subnet_administrator(fabric: Fabric) {
    let channel = channel();
    let id = channel.create_id(PortSpace::InfiniBand).unwrap();
    let unbound = id.resolve_service(Service::Id(1)).unwrap_err();
    assert_says(&unbound, ErrorKind::InvalidState, &["bound to an InfiniBand port"]);

    id.bind(fabric.v4(0)).unwrap();
    for service in [Service::Id(1), Service::Name("storage")] {
        let error = id.resolve_service(service).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Unsupported, Some(libc::EOPNOTSUPP)));
    }
    let error = id.services().unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ENODATA));
}
