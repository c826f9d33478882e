//! What crashes, panics or misleads in sideway, and does not here.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use testkit::{Fabric, PATIENCE, Resources, on_both, on_roce};
use ucma_sideway::ibverbs::queue_pair::QueuePairState;
use ucma_sideway::rdmacm::communication_manager::*;

use crate::on_ucma::support::*;

on_both!(the_longest_timeout_works, a_listener_dropped_with_a_queued_request_rejects_it);
on_roce!(
    calls_on_a_fresh_id_fail_and_say_why,
    a_dropped_id_gets_no_event,
    ids_are_dropped_while_threads_fetch
);

#[test]
fn an_unknown_event_number_converts() {
    assert_eq!([16, u32::MAX].map(EventType::from), [EventType::ConnectError; 2]);
}

fn calls_on_a_fresh_id_fail_and_say_why(fabric: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    macro_rules! assert_invalid {
        ($call:expr, $kind:ident) => {
            let error = $call.map(drop).unwrap_err();
            assert!(error.to_string().contains("the id is neither bound nor resolved"), "{error}");
            assert!(error.source().unwrap().is::<$kind>());
            assert_eq!(errno(os_error!($kind, error.0)), libc::EINVAL);
        };
    }
    let mut deep = ConnectionParameter::default();
    deep.setup_initiator_depth(16);
    assert_invalid!(id.connect(ConnectionParameter::default()), ConnectErrorKind);
    assert_invalid!(id.accept(deep), AcceptErrorKind);
    assert_invalid!(id.resolve_route(PATIENCE), ResolveRouteErrorKind);
    assert_invalid!(id.establish(), EstablishErrorKind);
    assert_invalid!(id.disconnect(), DisconnectErrorKind);
    assert_invalid!(id.reject(b""), RejectErrorKind);
    assert_invalid!(id.get_qp_attr(QueuePairState::Init), GetQueuePairAttributeErrorKind);
    let error = id.get_qp_attr(QueuePairState::Unknown).map(drop).unwrap_err();
    assert_eq!(errno(os_error!(GetQueuePairAttributeErrorKind, error.0)), libc::EINVAL);

    id.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
    expect(&channel, EventType::AddressResolved);
}

fn the_longest_timeout_works(fabric: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    id.resolve_addr(None, fabric.v4(1), Duration::MAX).unwrap();
    expect(&channel, EventType::AddressResolved);
    id.resolve_route(Duration::MAX).unwrap();
    expect(&channel, EventType::RouteResolved);
}

fn a_dropped_id_gets_no_event(fabric: Fabric) {
    let End { id, channel } = End::new(PortSpace::Tcp);
    channel.set_nonblocking(true).unwrap();
    id.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
    assert!(is_readable(&channel, PATIENCE));
    drop(id);
    assert_no_event(&channel);
}

fn a_listener_dropped_with_a_queued_request_rejects_it(fabric: Fabric) {
    let (End { id: listener, channel }, client) = End::listener_and_client(fabric);
    let (_qp, parameter) = queue_pair(&client.id, TO_INIT);
    client.id.connect(parameter).unwrap();
    assert!(is_readable(&channel, PATIENCE));
    drop(listener);
    expect(&client.channel, EventType::Rejected);
    channel.set_nonblocking(true).unwrap();
    assert_no_event(&channel);
}

fn ids_are_dropped_while_threads_fetch(fabric: Fabric) {
    const IDS: usize = 300;
    const FETCHERS: usize = 2;
    struct Last;

    let channel = EventChannel::new().unwrap();
    let (alive, kept_events) = (Arc::new(()), AtomicUsize::new(0));
    let resolve = |id: &Identifier| id.resolve_addr(None, fabric.v4(1), PATIENCE).unwrap();
    let mut kept = Vec::new();
    thread::scope(|scope| {
        for _ in 0..FETCHERS {
            scope.spawn(|| {
                loop {
                    let id = channel.get_cm_event().unwrap().cm_id().unwrap();
                    if id.get_context::<Last>().is_some() {
                        break;
                    }
                    let is_kept = id.get_context::<(bool, Arc<()>)>().unwrap().0;
                    kept_events.fetch_add(is_kept.into(), Ordering::Relaxed);
                }
            });
        }
        for index in 0..IDS {
            let (id, is_kept) = (channel.create_id(PortSpace::Tcp).unwrap(), index % 3 == 0);
            id.setup_context((is_kept, Arc::clone(&alive)));
            resolve(&id);
            thread::yield_now();
            kept.extend(is_kept.then_some(id));
        }
        testkit::eventually_eq(|| kept_events.load(Ordering::Relaxed), IDS / 3);
        for _ in 0..FETCHERS {
            let id = channel.create_id(PortSpace::Tcp).unwrap();
            id.setup_context(Last);
            resolve(&id);
            kept.push(id);
        }
    });
    drop(kept);
    assert_eq!((Arc::strong_count(&alive), Arc::strong_count(&channel), Resources::cm_ids()), (1, 1, 0));
}
