//! What sideway lacks.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::sync::Arc;

use testkit::{Fabric, PATIENCE, example, on_both, on_roce, run};
use ucma_sideway::ibverbs::queue_pair::QueuePairState;
use ucma_sideway::rdmacm::communication_manager::*;

use crate::on_ucma::support::*;

on_both!(private_data_and_addresses_reach_both_ends, a_rejection_carries_its_reason, the_example_runs);
on_both!(a_request_moves_to_a_channel_of_its_own, a_parameter_can_carry_the_rejection);
on_both!(the_listed_context_is_that_of_the_ids);
on_roce!(a_listener_moves_with_its_queued_request);
on_roce!(depths_and_retries_reach_the_peer, the_ucma_id_shares_events_and_context);

const _: () = {
    const fn is_shared_and_printable<T: Debug + Send + Sync>() {}
    const fn lends_its_descriptor<T: AsFd>() {}
    is_shared_and_printable::<(EventChannel, Identifier, Event, ConnectionParameter, EventType, PortSpace)>();
    lends_its_descriptor::<EventChannel>();
};

#[track_caller]
fn assert_carries(event: &Event, expected: &[u8]) {
    let (data, padding) = event.private_data().split_at(expected.len());
    assert_eq!(data, expected);
    assert!(padding.iter().all(|&byte| byte == 0), "{padding:?}");
}

fn with_data(parameter: &ConnectionParameter, data: &[u8]) -> ConnectionParameter {
    parameter.clone().setup_private_data(data).clone()
}

fn private_data_and_addresses_reach_both_ends(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    let (_client_qp, parameter) = queue_pair(&client.id, TO_INIT);
    let error = client.id.connect(with_data(&parameter, &[1; 300])).unwrap_err();
    assert!(error.to_string().contains("the private data is 300 bytes"), "{error}");
    client.id.connect(with_data(&parameter, b"request")).unwrap();

    let request = expect(&listener.channel, EventType::ConnectRequest);
    assert_carries(&request, b"request");
    let server = request.cm_id().unwrap();
    let address = listener.id.local_addr().unwrap();
    assert_eq!(address.ip(), fabric.v4(0).ip());
    assert_eq!([server.local_addr(), client.id.peer_addr()], [Some(address); 2]);
    assert_eq!(server.peer_addr().unwrap(), client.id.local_addr().unwrap());
    assert_eq!(listener.id.peer_addr(), None);
    assert_eq!([server.get_local_addr(), client.id.get_peer_addr()], [Some(address); 2]);
    assert_eq!([server.get_src_port(), client.id.get_dst_port()], [address.port(); 2]);
    assert_eq!(listener.id.get_dst_port(), 0);

    let (_server_qp, parameter) = queue_pair(&server, TO_READY);
    let error = server.accept(with_data(&parameter, &[1; 252])).unwrap_err();
    assert_eq!(errno(os_error!(AcceptErrorKind, error.0)), libc::EINVAL);
    server.accept(with_data(&parameter, b"response")).unwrap();
    let answer = if fabric.is_iwarp() { EventType::Established } else { EventType::ConnectResponse };
    assert_carries(&expect(&client.channel, answer), b"response");
    client.id.establish().unwrap();
    expect(&listener.channel, EventType::Established);
}

fn a_rejection_carries_its_reason(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    let (_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();
    let server = expect(&listener.channel, EventType::ConnectRequest).cm_id().unwrap();
    server.reject(b"busy").unwrap();
    assert_carries(&expect(&client.channel, EventType::Rejected), b"busy");
    assert!(server.accept(ConnectionParameter::default()).is_err());
}

fn a_parameter_can_carry_the_rejection(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    let (_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();
    let server = expect(&listener.channel, EventType::ConnectRequest).cm_id().unwrap();
    server.reject(with_data(&ConnectionParameter::new(), b"full")).unwrap();
    assert_carries(&expect(&client.channel, EventType::Rejected), b"full");
}

/// The request's event is still held, for which librdmacm would wait.
fn a_request_moves_to_a_channel_of_its_own(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    let (_client_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();
    let request = expect(&listener.channel, EventType::ConnectRequest);
    let server = request.cm_id().unwrap();
    let channel = EventChannel::new().unwrap();
    server.migrate(&channel).unwrap();
    assert_eq!([&listener.channel, &channel].map(Arc::strong_count), [2, 2]);
    drop((request, listener));

    let (_server_qp, parameter) = queue_pair(&server, TO_READY);
    server.accept(parameter).unwrap();
    expect(
        &client.channel,
        if fabric.is_iwarp() { EventType::Established } else { EventType::ConnectResponse },
    );
    client.id.establish().unwrap();
    assert!(Arc::ptr_eq(&expect(&channel, EventType::Established).cm_id().unwrap(), &server));
}

fn a_listener_moves_with_its_queued_request(fabric: Fabric) {
    let (End { id, channel: old }, client) = End::listener_and_client(fabric);
    let (_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();
    assert!(is_readable(&old, PATIENCE));
    let new = EventChannel::new().unwrap();
    id.migrate(&new).unwrap();
    drop(old);

    let request = expect(&new, EventType::ConnectRequest);
    assert!(Arc::ptr_eq(&request.listener_id().unwrap(), &id));
    request.cm_id().unwrap().reject(b"moved").unwrap();
    assert_carries(&expect(&client.channel, EventType::Rejected), b"moved");
}

fn the_listed_context_is_that_of_the_ids(fabric: Fabric) {
    let listed = get_devices().unwrap();
    let End { id, .. } = End::new(PortSpace::Tcp);
    id.bind_addr(fabric.v4(0)).unwrap();
    let context = id.get_device_context().unwrap();
    assert_eq!(listed.iter().filter(|listed| Arc::ptr_eq(listed, &context)).count(), 1);
}

fn depths_and_retries_reach_the_peer(fabric: Fabric) {
    let (listener, client) = End::listener_and_client(fabric);
    let (_qp, mut parameter) = queue_pair(&client.id, TO_INIT);
    parameter.setup_initiator_depth(u8::MAX).setup_responder_resources(3);
    parameter.setup_retry_count(5).setup_rnr_retry_count(2);
    client.id.connect(parameter).unwrap();

    let server = expect(&listener.channel, EventType::ConnectRequest).cm_id().unwrap();
    let limit = client.id.get_device_context().unwrap().query_device().unwrap().max_qp_init_rd_atom();
    let receive = server.get_qp_attr(QueuePairState::ReadyToReceive).unwrap();
    let send = server.get_qp_attr(QueuePairState::ReadyToSend).unwrap();
    assert_eq!(i32::from(receive.max_dest_read_atomic()), limit.min(255));
    assert_eq!((send.max_read_atomic(), send.retry_cnt(), send.rnr_retry()), (3, 5, 2));
}

fn the_ucma_id_shares_events_and_context(fabric: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    assert_eq!((id.local_addr(), id.peer_addr()), (None, None));
    id.as_ucma().set_context(Arc::new(7_u32));
    id.as_ucma().resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
    let event = expect(&channel, EventType::AddressResolved);
    assert_eq!(event.cm_id().unwrap().get_context::<u32>().as_deref(), Some(&7));
}

fn the_example_runs(fabric: Fabric) {
    let output = run(example("cm_with_sideway").arg(fabric.v4(0).ip().to_string())).success();
    assert!(output.stdout.contains("sent: hello from a sideway queue pair"), "{}", output.stdout);
}
