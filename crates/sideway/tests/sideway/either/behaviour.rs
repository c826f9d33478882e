//! What sideway's users rely on.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::fcntl::OFlag;
use testkit::{Fabric, PATIENCE, free_port, on_both, on_roce};

use super::sideway::ibverbs::device::DeviceInfo;
use super::sideway::ibverbs::queue_pair::QueuePairState;
use super::sideway::rdmacm::communication_manager::*;
use super::support::*;

on_both!(a_connection_has_these_events_and_reference_counts);
on_roce!(
    a_channel_blocks_until_told_not_to,
    binding_gives_a_shared_device_or_the_kernels_errno,
    an_id_keeps_its_channel_and_a_typed_context,
    each_parameter_offers_these_depths_and_retries,
    a_datagram_service_is_found,
);

fn a_connection_has_these_events_and_reference_counts(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    listener.id.setup_context("the listener's");
    let (_client_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();

    let request = expect(&listener.channel, EventType::ConnectRequest);
    let server = request.cm_id().unwrap();
    assert!(Arc::ptr_eq(&request.listener_id().unwrap(), &listener.id));
    let counts = || [Arc::strong_count(&server), Arc::strong_count(&listener.id)];
    assert_eq!((counts(), Arc::strong_count(&listener.channel)), ([2, 2], 3));
    request.ack().unwrap();
    assert_eq!(counts(), [1, 1]);
    assert!(server.get_context::<&str>().is_none());

    let (_server_qp, parameter) = queue_pair(&server, TO_READY);
    server.accept(parameter).unwrap();
    if fabric.is_iwarp() {
        expect(&client.channel, EventType::Established);
    } else {
        expect(&client.channel, EventType::ConnectResponse);
        client.id.establish().unwrap();
    }
    let established = expect(&listener.channel, EventType::Established);
    assert!(Arc::ptr_eq(&established.cm_id().unwrap(), &server));
    assert!(established.listener_id().is_none());
    assert_eq!((established.status(), counts()), (0, [2, 1]));
    drop(established);
    assert_eq!(counts(), [1, 1]);

    client.id.disconnect().unwrap();
    expect(&listener.channel, EventType::Disconnected);
    server.disconnect().unwrap();
    expect(&client.channel, EventType::Disconnected);
}

fn a_channel_blocks_until_told_not_to(_: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    // SAFETY: F_GETFL touches no memory.
    let flags = || OFlag::from_bits_retain(unsafe { libc::fcntl(channel.as_raw_fd(), libc::F_GETFL) });
    assert!(!flags().contains(OFlag::O_NONBLOCK) && !is_readable(&channel, Duration::ZERO));

    channel.set_nonblocking(true).unwrap();
    assert!(flags().contains(OFlag::O_NONBLOCK));
    assert_no_event(&channel);

    channel.set_nonblocking(false).unwrap();
    thread::scope(|scope| {
        let fetcher = scope.spawn(|| channel.get_cm_event().unwrap().event_type());
        thread::sleep(Duration::from_millis(50));
        assert!(!fetcher.is_finished());
        id.resolve_addr(None, (Ipv4Addr::LOCALHOST, 1).into(), PATIENCE).unwrap();
        assert_eq!(fetcher.join().unwrap(), EventType::AddressResolved);
    });
    assert!(id.get_device_context().is_some());
}

fn binding_gives_a_shared_device_or_the_kernels_errno(fabric: Fabric) {
    let channel = EventChannel::new().unwrap();
    let [first, second, third, fourth] = [(); 4].map(|()| channel.create_id(PortSpace::Tcp).unwrap());
    let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, free_port()));
    first.bind_addr(wildcard).unwrap();
    assert!(first.get_device_context().is_none() && second.get_device_context().is_none());
    assert_eq!((first.port(), second.port()), (0, 0));

    let error = second.bind_addr(wildcard).unwrap_err();
    assert_eq!(error.addr, wildcard);
    let cause = os_error!(BindAddressErrorKind, error.source);
    assert_eq!((cause.kind(), errno(cause)), (ErrorKind::AddrNotAvailable, libc::EADDRNOTAVAIL));

    third.bind_addr(fabric.v4(0)).unwrap();
    fourth.bind_addr(fabric.v4(0)).unwrap();
    let device = third.get_device_context().unwrap();
    assert!(Arc::ptr_eq(&device, &fourth.get_device_context().unwrap()));
    assert_eq!(device.name(), fabric.device);
    assert_ne!(third.port(), 0);

    third.listen(-1).unwrap();
    let error = third.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap_err();
    assert_eq!((error.src_addr, error.dst_addr), (None, fabric.v4(1)));
    assert_eq!(errno(os_error!(ResolveAddressErrorKind, error.source)), libc::EINVAL);
}

fn an_id_keeps_its_channel_and_a_typed_context(fabric: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    assert_eq!((Arc::strong_count(&channel), Arc::strong_count(&id)), (2, 1));
    assert!(id.get_context::<u32>().is_none());
    id.setup_context(7_u32);
    let number = id.get_context::<u32>().unwrap();
    id.setup_context(String::from("kept"));
    assert_eq!((*number, Arc::strong_count(&number), id.get_context::<u32>()), (7, 1, None));

    id.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
    let event = expect(&channel, EventType::AddressResolved);
    assert_eq!((Arc::strong_count(&channel), Arc::strong_count(&id)), (2, 2));
    let (weak_channel, weak_id) = (Arc::downgrade(&channel), Arc::downgrade(&id));
    drop((id, channel));
    let context = event.cm_id().unwrap().get_context::<String>().unwrap();
    assert_eq!((context.as_str(), weak_id.strong_count(), weak_channel.strong_count()), ("kept", 1, 1));
    drop(event);
    assert_eq!((Arc::strong_count(&context), weak_id.strong_count(), weak_channel.strong_count()), (1, 0, 0));
}

fn each_parameter_offers_these_depths_and_retries(fabric: Fabric) {
    for (mut parameter, depth, retries) in
        [(ConnectionParameter::default(), 1, 7), (ConnectionParameter::new(), 0, 0)]
    {
        let (listener, client) = End::listener_and_client(fabric);
        let number = 0x00ab_cd00 + u32::from(depth);
        parameter.setup_qp_number(number);
        client.id.connect(parameter).unwrap();
        let server = expect(&listener.channel, EventType::ConnectRequest).cm_id().unwrap();
        let receive = server.get_qp_attr(QueuePairState::ReadyToReceive).unwrap();
        let send = server.get_qp_attr(QueuePairState::ReadyToSend).unwrap();
        assert_eq!((receive.state(), receive.dest_qp_num()), (QueuePairState::ReadyToReceive, number));
        assert_eq!((receive.max_dest_read_atomic(), send.max_read_atomic()), (depth, depth));
        assert_eq!((send.retry_cnt(), send.rnr_retry()), (retries, retries));

        drop(server);
        assert_eq!(expect(&client.channel, EventType::Rejected).status(), 28);
    }
}

fn a_datagram_service_is_found(fabric: Fabric) {
    let (listener, client) = End::listener_and_client_in(fabric, || PortSpace::Udp);
    client.id.connect(ConnectionParameter::new()).unwrap();
    let server = expect(&listener.channel, EventType::ConnectRequest).cm_id().unwrap();
    server.accept(ConnectionParameter::new()).unwrap();
    assert_eq!(expect(&client.channel, EventType::Established).status(), 0);
}
