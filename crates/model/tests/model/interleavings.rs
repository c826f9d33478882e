//! Races between threads, checked on the library's own table and channels.

use std::cell::Cell;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use shuttle::thread::spawn;
use ucma::cm::EventKind::*;
use ucma::cm::PortSpace::{Tcp, Udp};
use ucma::cm::{Event, EventChannel, Events, Identifier, Membership, Params};
use ucma::{Address, ErrorKind, internal};
use ucma_model::{Model, PaperQp, handle};

use crate::checker::{in_every_order, in_many_orders};
use crate::world::*;

/// An id with an event queued, and `name` for a context.
fn resolving(channel: &EventChannel, name: usize) -> Identifier {
    let builder = channel.id_builder(Tcp).context(Arc::new(name));
    builder.resolve_addr(None, Model::address(0, 1), RESOLVE_TIMEOUT).unwrap()
}

fn drain(channel: &EventChannel) -> Vec<Event> {
    iter::from_fn(|| channel.try_next().unwrap()).collect()
}

fn names(events: &[Event]) -> Vec<usize> {
    events.iter().map(|event| *event.context().unwrap()).collect()
}

/// Runs `first` on a task of its own and `second` on this one.
fn race<A: Send + 'static, B>(
    first: impl FnOnce() -> A + Send + 'static,
    second: impl FnOnce() -> B,
) -> (A, B) {
    let first = spawn(first);
    let second = second();
    (first.join().unwrap(), second)
}

/// Runs `fetch` on a task of its own, while this one does `meanwhile`.
fn while_fetching<A: Send + 'static, B>(
    channel: &Arc<EventChannel>,
    fetch: fn(&EventChannel) -> A,
    meanwhile: impl FnOnce() -> B,
) -> (A, B) {
    let channel = Arc::clone(channel);
    race(move || fetch(&channel), meanwhile)
}

fn try_next(channel: &EventChannel) -> Option<Event> {
    channel.try_next().unwrap()
}

fn next(channel: &EventChannel) -> Event {
    channel.next().unwrap()
}

#[test]
fn a_fetch_against_a_drop_never_reaches_the_heir_of_the_handle() {
    thread_local!(static OUTCOMES: Cell<[bool; 2]> = const { Cell::new([false; 2]) });
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let old = resolving(&channel, 1);
        let (old_key, old_handle) = (old.key(), handle(&old));
        let (event, heir) = while_fetching(&channel, try_next, || {
            drop(old);
            channel.id_builder(Tcp).context(Arc::new(2_usize)).create().unwrap()
        });
        assert_eq!(handle(&heir), old_handle);
        if let Some(event) = &event {
            assert_eq!((event.key(), event.context()), (old_key, Some(&1_usize)));
            assert_ne!(event.key(), heir.key());
        }
        let mut outcomes = OUTCOMES.get();
        outcomes[usize::from(event.is_some())] = true;
        OUTCOMES.set(outcomes);
    });
    assert_eq!(OUTCOMES.get(), [true; 2], "each side must win sometimes");
}

#[test]
fn a_batch_read_after_a_drop_has_nothing_for_that_id() {
    in_every_order(|world| {
        let (channel, is_dropped) = (world.channel(), Arc::new(AtomicBool::new(false)));
        let (doomed, _kept, mut batch) = (resolving(&channel, 1), resolving(&channel, 2), Events::new());
        let seen = Arc::clone(&is_dropped);
        let drop_it = move || {
            drop(doomed);
            is_dropped.store(true, Ordering::SeqCst);
        };
        let ((), (was_dropped, events)) = race(drop_it, || {
            channel.fetch(&mut batch, None).unwrap();
            (seen.load(Ordering::SeqCst), batch.collect::<Vec<_>>())
        });
        assert!(names(&events) == [2] || names(&events) == [1, 2] && !was_dropped);
    });
}

#[test]
fn a_drop_does_not_wait_for_a_sleeping_fetcher() {
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let id = channel.create_id(Tcp).unwrap();
        let fetch = |channel: &EventChannel| channel.next().unwrap_err().kind();
        let (kind, ()) = while_fetching(&channel, fetch, || {
            drop(id);
            channel.shutdown();
        });
        assert_eq!(kind, ErrorKind::Shutdown);
    });
}

#[test]
fn a_context_may_drop_another_id_on_whichever_thread_frees_it() {
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let id = resolving(&channel, 1);
        id.set_context(Arc::new(channel.create_id(Tcp).unwrap()));
        while_fetching(&channel, |channel| drop(try_next(channel)), || drop(id));
    });
}

#[test]
fn a_replaced_context_may_use_its_own_id_as_it_is_freed() {
    struct AsksForHeir(Weak<Identifier>);

    impl Drop for AsksForHeir {
        fn drop(&mut self) {
            assert_eq!(self.0.upgrade().unwrap().context::<usize>().as_deref(), Some(&2));
        }
    }

    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let id = Arc::new(resolving(&channel, 1));
        id.set_context(Arc::new(AsksForHeir(Arc::downgrade(&id))));
        while_fetching(&channel, |channel| drop(try_next(channel)), || id.set_context(Arc::new(2_usize)));
    });
}

#[test]
fn a_request_against_the_drop_of_its_listener_is_always_answered() {
    in_every_order(|world| {
        let (server, client) = world.call(Tcp);
        let (event, ()) = while_fetching(&Arc::new(server.channel), try_next, || drop(server.id));
        match event.and_then(Event::into_request).map(accept) {
            Some(_child) => expect(&client.channel, ConnectResponse),
            None => expect(&client.channel, Rejected),
        };
    });
}

#[test]
fn a_fetch_against_a_migration_loses_and_repeats_nothing() {
    in_every_order(|world| {
        let (old, new) = (Arc::new(world.channel()), world.channel());
        let mut id = resolving(&old, 1);
        id.resolve_route(RESOLVE_TIMEOUT).unwrap();
        let (before, after) = while_fetching(&old, drain, || {
            id.migrate(&new).unwrap();
            drain(&new)
        });
        let events: Vec<_> = before.iter().chain(&after).map(|event| (event.key(), event.kind())).collect();
        assert_eq!(events, [(id.key(), AddressResolved), (id.key(), RouteResolved)]);
    });
}

#[test]
fn a_request_against_the_migration_of_its_listener_can_be_accepted() {
    in_every_order(|world| {
        let ((mut server, client), new) = (world.call(Tcp), Arc::new(world.channel()));
        let (early, ()) = while_fetching(&new, try_next, || internal::migrate(&mut server.id, &new).unwrap());
        drop(server);
        let child = early.and_then(Event::into_request).map(accept);
        assert_eq!(next(&client.channel).kind(), if child.is_some() { ConnectResponse } else { Rejected });
    });
}

#[test]
fn the_first_event_of_a_child_may_overtake_its_accept() {
    in_many_orders(|world| {
        let (server, client) = world.call(Tcp);
        let (request, channel) = (request(&server.channel), Arc::new(server.channel));
        request.id().set_context(Arc::new(1_usize));
        let client = spawn(move || {
            expect(&client.channel, ConnectResponse);
            client.id.establish(PaperQp::unique()).unwrap();
            client
        });
        let (event, child) = while_fetching(&channel, next, || accept(request));
        assert_eq!((event.kind(), event.key(), event.context()), (Established, child.key(), Some(&1_usize)));
        assert!(format!("{child:?}").contains("Connected"), "{child:?}");
        client.join().unwrap();
    });
}

#[test]
fn an_accept_against_a_client_that_leaves_fails_or_hears_of_it() {
    in_every_order(|world| {
        let (server, client) = world.call(Tcp);
        let request = request(&server.channel);
        match race(move || drop(client), || request.accept(PaperQp::unique(), &Params::new())).1 {
            Ok(child) => assert_eq!(expect(&server.channel, Rejected).key(), child.key()),
            Err(failure) => assert_eq!(failure.error().kind(), ErrorKind::ConnectionAborted),
        }
    });
}

#[test]
fn the_event_of_a_join_may_overtake_it() {
    in_every_order(|world| {
        let (channel, group) = (Arc::new(world.channel()), Address::from(([239, 0, 0, 1], 0)));
        let id = channel.create_id(Udp).unwrap();
        id.bind(world.address(0)).unwrap();
        let (event, ()) =
            while_fetching(&channel, next, || id.join_multicast(group, Membership::Full).unwrap());
        assert_eq!((event.key(), event.group()), (id.key(), Some(group)));
    });
}

#[test]
fn a_failure_that_overtakes_its_resolve_leaves_the_id_ready_for_another() {
    fn retry(channel: &EventChannel, id: &Identifier) {
        let second = Address::from(([127, 1, 0, 9], 2));
        id.resolve_addr(None, second, RESOLVE_TIMEOUT).unwrap();
        assert_eq!(expect(channel, AddressError).error().unwrap().peer_addr(), Some(second));
    }
    const FIRST: ([u8; 4], u16) = ([127, 1, 0, 8], 1);
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let id = channel.create_id(Tcp).unwrap();
        while_fetching(&channel, next, || id.resolve_addr(None, FIRST, RESOLVE_TIMEOUT).unwrap());
        retry(&channel, &id);
    });
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let resolve = || channel.id_builder(Tcp).resolve_addr(None, FIRST, RESOLVE_TIMEOUT).unwrap();
        retry(&channel, &while_fetching(&channel, next, resolve).1);
    });
}

#[test]
fn a_shutdown_ends_every_waiter() {
    in_every_order(|world| {
        let channel = Arc::new(world.channel());
        let fetch = |channel: &EventChannel| channel.fetch(&mut Events::new(), None).unwrap_err().kind();
        let (in_batch, (singly, ())) = while_fetching(&channel, fetch, || {
            while_fetching(&channel, |channel| channel.next().unwrap_err().kind(), || channel.shutdown())
        });
        assert_eq!([in_batch, singly], [ErrorKind::Shutdown; 2]);
    });
}

#[test]
fn several_fetchers_share_the_events_and_miss_none() {
    in_many_orders(|world| {
        let channel = Arc::new(world.channel());
        let fetchers = [(); 3].map(|()| {
            let channel = Arc::clone(&channel);
            spawn(move || next(&channel))
        });
        let _ids = [0, 1, 2].map(|name| resolving(&channel, name));
        let mut names = names(&fetchers.map(|fetcher| fetcher.join().unwrap()));
        names.sort_unstable();
        assert_eq!(names, [0, 1, 2]);
    });
}

#[test]
fn everything_at_once_leaves_nothing_behind() {
    in_many_orders(|world| {
        let World::Model(model) = world else { unreachable!() };
        let ((server, mut client), model) = (world.call(Tcp), Arc::clone(model));
        let (channel, listener) = (Arc::new(server.channel), server.id.key());
        client.id.migrate(&channel).unwrap();
        let fetchers = [(); 2].map(|()| {
            let (channel, client) = (Arc::clone(&channel), client.id.key());
            spawn(move || {
                let mut children = Vec::new();
                while let Ok(event) = channel.next() {
                    assert_eq!(
                        event.kind() == ConnectRequest,
                        event.key() == listener && event.kind() != DeviceRemoved
                    );
                    assert!(event.kind() != ConnectResponse || event.key() == client);
                    let accepted =
                        event.into_request().map(|it| it.accept(PaperQp::unique(), &Params::new()));
                    children.extend(accepted.and_then(Result::ok));
                }
            })
        });
        let others = [spawn(move || drop(server.id)), spawn(move || model.remove_device(0))];
        let _ = client.id.migrate(&client.channel);
        drop(client);
        others.into_iter().for_each(|task| task.join().unwrap());
        channel.shutdown();
        fetchers.into_iter().for_each(|task| task.join().unwrap());
    });
}
