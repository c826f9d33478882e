//! Fetching: blocking, with a timeout, without blocking, in batches, and across channels.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Fabric, PATIENCE, Resources, kernel_version, on_both, on_roce, open_descriptors};
use ucma::ErrorKind;
use ucma::cm::{EventChannel, EventKind, Events, Identifier, Params, PortSpace, Service};
use ucma::internal::abi::{Device, Mode};
use ucma::internal::open_channel;

use crate::support::*;

on_both!(each_way_of_waiting_gets_its_event);
on_roce!(
    shutdown_ends_every_wait,
    a_signal_does_not_end_a_wait,
    events_hand_back_the_context,
    batches_deliver_each_event_once,
    the_unbatched_fallback_does_the_same,
    migration_carries_queued_events_in_order,
    the_newest_commands_work_or_say_unsupported,
);

fn resolving(channel: &EventChannel, fabric: Fabric) -> Identifier {
    channel.id_builder(PortSpace::Tcp).resolve_addr(None, fabric.v4(7), PATIENCE).unwrap()
}

fn each_way_of_waiting_gets_its_event(fabric: Fabric) {
    let channel = channel();
    let mut events = Events::new();
    let short = Duration::from_millis(30);

    assert_no_event(&channel);
    assert!(!is_readable(&channel, 0));
    for timeout in [Duration::ZERO, short] {
        let start = Instant::now();
        assert_fails(channel.next_timeout(timeout), ErrorKind::TimedOut, &["none came"]);
        channel.fetch(&mut events, Some(timeout)).unwrap();
        assert!(events.next().is_none() && start.elapsed() >= 2 * timeout);
    }

    let waits: [fn(&EventChannel) -> ucma::cm::Event; 5] = [
        |channel| channel.next().unwrap(),
        |channel| channel.next_timeout(Duration::MAX).unwrap(),
        |channel| first_of_batch(channel, None),
        |channel| first_of_batch(channel, Some(Duration::MAX)),
        |channel| {
            wait_readable(channel);
            channel.try_next().unwrap().unwrap()
        },
    ];
    for wait in waits {
        thread::scope(|scope| {
            let waiter = scope.spawn(|| wait(&channel));
            thread::sleep(short);
            let id = channel.create_id(PortSpace::Tcp).unwrap();
            id.resolve_addr(None, fabric.v4(7), Duration::MAX).unwrap();
            let event = waiter.join().unwrap();
            assert_eq!((event.key(), event.kind()), (id.key(), EventKind::AddressResolved));

            id.resolve_route(Duration::MAX).unwrap();
            expect(&channel, EventKind::RouteResolved);
        });
    }
}

fn first_of_batch(channel: &EventChannel, timeout: Option<Duration>) -> ucma::cm::Event {
    let mut events = Events::new();
    channel.fetch(&mut events, timeout).unwrap();
    events.next().unwrap()
}

fn shutdown_ends_every_wait(fabric: Fabric) {
    let channel = channel();
    thread::scope(|scope| {
        let waiters = [
            scope.spawn(|| channel.next().map(drop)),
            scope.spawn(|| channel.next_timeout(Duration::MAX).map(drop)),
            scope.spawn(|| channel.fetch(&mut Events::new(), None)),
        ];
        thread::sleep(Duration::from_millis(100));
        channel.shutdown();
        for waiter in waiters {
            assert_fails(waiter.join().unwrap(), ErrorKind::Shutdown, &["shut down"]);
        }
    });

    let mut id = resolving(&channel, fabric);
    wait_readable(&channel);
    assert_fails(channel.try_next(), ErrorKind::Shutdown, &[]);
    let other = self::channel();
    id.migrate(&other).unwrap();
    expect(&other, EventKind::AddressResolved);
}

fn a_signal_does_not_end_a_wait(fabric: Fabric) {
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
    use std::os::unix::thread::JoinHandleExt;

    extern "C" fn ignore(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();

    let channel = Arc::new(channel());
    let waiter = thread::spawn({
        let channel = Arc::clone(&channel);
        move || channel.next()
    });
    for _ in 0..5 {
        thread::sleep(Duration::from_millis(10));
        // SAFETY: the thread has not been joined.
        assert_eq!(unsafe { libc::pthread_kill(waiter.as_pthread_t(), libc::SIGUSR1) }, 0);
    }
    let id = resolving(&channel, fabric);
    assert_eq!(waiter.join().unwrap().unwrap().key(), id.key());
}

fn events_hand_back_the_context(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    server.listener.set_context(Arc::new("listener"));
    let client = Client::phantom(server.address);

    let event = expect(&server.channel, EventKind::ConnectRequest);
    assert_eq!((event.context::<&str>(), event.context::<u32>()), (Some(&"listener"), None));
    let request = event.into_request().unwrap();
    assert_eq!(request.listener(), server.listener.key());
    assert_eq!(request.id().context::<&str>(), None);

    let context = Arc::new(7_u32);
    request.id().set_context(context.clone());
    let child = request.accept_manual(phantom_qp(), &Params::new()).unwrap();
    expect(&client.channel, EventKind::ConnectResponse);
    client.id.establish_manual().unwrap();

    let event = expect(&server.channel, EventKind::Established);
    assert_eq!(event.key(), child.key());
    drop(child);
    assert_eq!(event.shared_context::<u32>(), Some(context.clone()));
    drop(event);
    assert_eq!(Arc::strong_count(&context), 1);
}

fn batches_deliver_each_event_once(fabric: Fabric) {
    assert!(Device::open(Mode::Nonblocking).unwrap().batches());
    exercise_batches(fabric, Mode::Nonblocking);
}

fn the_unbatched_fallback_does_the_same(fabric: Fabric) {
    assert!(!Device::open(Mode::Unbatched).unwrap().batches());
    exercise_batches(fabric, Mode::Unbatched);
}

/// Runs every path of the library that sends several commands at once.
fn exercise_batches(fabric: Fabric, mode: Mode) {
    const COUNT: usize = 150;
    let descriptors = open_descriptors();
    let channel = open_channel(mode).unwrap();
    let mut ids: Vec<_> = (0..COUNT).map(|_| resolving(&channel, fabric)).collect();

    let mut waiting: HashSet<_> = ids.iter().map(Identifier::key).collect();
    let mut events = Events::new();
    while !waiting.is_empty() {
        channel.fetch(&mut events, Some(PATIENCE)).unwrap();
        let batch: Vec<_> = events.by_ref().collect();
        assert!((1..=64).contains(&batch.len()), "{batch:?}");
        for event in batch {
            assert!(event.kind() == EventKind::AddressResolved && waiting.remove(&event.key()), "{event:?}");
        }
    }

    // Route events come from one serial queue, so this id's arrives after all the others.
    let last_channel = open_channel(mode).unwrap();
    let last = resolved(&last_channel, PortSpace::Tcp, fabric.v4(7));
    ids.iter().for_each(|id| id.resolve_route(PATIENCE).unwrap());
    route(&last_channel, &last);

    let survivors: Vec<_> = (0..5).map(|at| ids.remove(at * 20)).collect();
    let left_over: Vec<_> = channel.destroy_all(ids).iter().map(|event| event.key()).collect();
    assert_eq!(left_over, survivors.iter().map(Identifier::key).collect::<Vec<_>>());
    assert_no_event(&channel);
    drop((survivors, last, last_channel));
    assert_eq!(Resources::cm_ids(), 0);

    // A batch reports the errno of its first command only.
    let unroutable = "[2001:db8:ffff::1]:7".parse::<ucma::Address>().unwrap();
    let source = Some(fabric.v4(0).into());
    let outcome = channel.id_builder(PortSpace::Tcp).resolve_addr(source, unroutable, PATIENCE);
    assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EINVAL));

    let listener = channel.create_id(PortSpace::Tcp).unwrap();
    let server = Server::listening(channel, listener, fabric.v4(0));
    let channel = open_channel(mode).unwrap();
    let id = resolved(&channel, PortSpace::Tcp, server.address);
    route(&channel, &id);
    crate::pair::Pair::join(&server, Client { channel, id }, Params::new(), Params::new()).exchange();
    drop(server);
    assert_eq!(open_descriptors(), descriptors);
}

fn migration_carries_queued_events_in_order(fabric: Fabric) {
    let mut server = Server::new(fabric.v4(0));
    let (second, third) = (channel(), channel());
    assert_fails(server.listener.migrate(&second), ErrorKind::InvalidState, &["is listening"]);

    let client = Client::phantom(server.address);
    let mut request = server.request();
    request.migrate(&second).unwrap();
    let mut child = request.accept_manual(phantom_qp(), &Params::new()).unwrap();
    expect(&client.channel, EventKind::ConnectResponse);
    client.id.establish_manual().unwrap();
    wait_readable(&second);
    client.id.disconnect_manual().unwrap();

    child.migrate(&second).unwrap();
    child.migrate(&third).unwrap();
    assert_no_event(&second);
    drop(second);
    assert_eq!(expect(&third, EventKind::Established).key(), child.key());
    assert_eq!(expect(&third, EventKind::Disconnected).key(), child.key());
    assert_no_event(&server.channel);

    child.disconnect_manual().unwrap();
    expect(&client.channel, EventKind::Disconnected);
}

fn the_newest_commands_work_or_say_unsupported(fabric: Fabric) {
    let channel = channel();
    let id = channel.create_id(PortSpace::InfiniBand).unwrap();
    id.bind(fabric.v4(0)).unwrap();
    let long_name = "x".repeat(64);
    assert_fails(id.resolve_service(Service::Name(&long_name)), ErrorKind::TooLarge, &["64", "63"]);
    if kernel_version() >= (6, 18) {
        id.write_event(-5, 42).unwrap();
        let event = expect(&channel, EventKind::User);
        return assert_eq!((event.status(), event.user_argument()), (-5, Some(42)));
    }
    let outcomes = [
        id.write_event(0, 42),
        id.resolve_service(Service::Id(1)),
        id.resolve_service(Service::Name("storage")),
        id.services().map(drop),
    ];
    for outcome in outcomes {
        assert_fails(outcome, ErrorKind::Unsupported, &["Linux 6.18"]);
    }
}
