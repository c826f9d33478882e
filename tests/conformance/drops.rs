//! Dropping an id never waits for the application, and leaves nothing in the kernel.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use testkit::{Fabric, PATIENCE, Resources, eventually_eq, on_both, on_roce, open_descriptors};
use ucma::ErrorKind;
use ucma::cm::{EventKind, Events, Identifier, Key, Params, PortSpace};

use crate::pair::{Dialling, Pair};
use crate::support::*;

on_both!(
    an_id_drops_while_its_events_are_held,
    an_id_drops_while_another_thread_fetches,
    an_id_drops_under_the_lock_that_the_fetcher_needs,
    a_listener_drops_with_requests_pending,
    a_request_outlives_its_listener_and_channel,
);
on_roce!(a_batch_forgets_ids_dropped_meanwhile, a_context_may_drop_another_id);

fn an_id_drops_while_its_events_are_held(fabric: Fabric) {
    let channel = channel();
    let id = channel.id_builder(PortSpace::Tcp).context(Arc::new("mine")).create().unwrap();
    id.resolve_addr(Some(fabric.v4(0).into()), fabric.v4(7), PATIENCE).unwrap();
    let held = expect(&channel, EventKind::AddressResolved);
    let (key, local) = (id.key(), id.local_addr().unwrap());
    id.resolve_route(PATIENCE).unwrap();
    wait_readable(&channel);
    assert_eq!(Resources::cm_ids(), 1);

    drop(id);
    assert_eq!(Resources::cm_ids(), 0);
    assert_no_event(&channel);
    channel.create_id(PortSpace::Tcp).unwrap().bind(local).unwrap();
    assert_eq!((held.key(), held.context()), (key, Some(&"mine")));
}

/// The kernel reuses each handle at once, so a stale event would land on the next id.
fn an_id_drops_while_another_thread_fetches(fabric: Fabric) {
    let channel = channel();
    let (sender, fetched) = mpsc::channel();
    thread::scope(|scope| {
        for sender in [sender.clone(), sender] {
            let channel = &channel;
            scope.spawn(move || {
                while let Ok(event) = channel.next() {
                    sender.send(event).unwrap();
                }
            });
        }
        let mut rounds = HashMap::new();
        let mut held = Vec::new();
        for round in 0..300_u32 {
            let builder = channel.id_builder(PortSpace::Tcp).context(Arc::new(round));
            let id = builder.resolve_addr(None, fabric.v4(7), PATIENCE).unwrap();
            assert_eq!(rounds.insert(id.key(), round), None);
            match round % 10 {
                0 => {
                    while held.last().map(ucma::cm::Event::key) != Some(id.key()) {
                        held.push(fetched.recv_timeout(PATIENCE).unwrap());
                    }
                }
                pauses => (1..pauses).for_each(|_| thread::yield_now()),
            }
        }
        channel.shutdown();
        held.extend(fetched);
        assert!(held.len() >= 30);
        for event in held {
            assert_eq!(event.context().copied(), Some(rounds.remove(&event.key()).unwrap()));
        }
    });
    assert_eq!(Resources::cm_ids(), 0);
}

/// With librdmacm this is a deadlock: the destroy waits for an acknowledgement that needs the lock.
fn an_id_drops_under_the_lock_that_the_fetcher_needs(fabric: Fabric) {
    let channel = channel();
    let ids = Mutex::new(HashMap::<Key, Identifier>::new());
    let (sender, has_fetched) = mpsc::channel();
    thread::scope(|scope| {
        let mut locked = ids.lock().unwrap();
        let fetcher = scope.spawn(|| {
            let event = expect(&channel, EventKind::AddressResolved);
            sender.send(event.key()).unwrap();
            ids.lock().unwrap().contains_key(&event.key())
        });
        let id = channel.id_builder(PortSpace::Tcp).resolve_addr(None, fabric.v4(7), PATIENCE).unwrap();
        locked.insert(id.key(), id);

        drop(locked.remove(&has_fetched.recv_timeout(PATIENCE).unwrap()).unwrap());
        assert_eq!(Resources::cm_ids(), 0);
        drop(locked);
        assert!(!fetcher.join().unwrap());
    });
}

/// A request can be in four places: the kernel's queue, a batch, an event, or a `Request`.
fn a_listener_drops_with_requests_pending(fabric: Fabric) {
    let server = Server::new(fabric.v4(0));
    let dial = || Dialling::new(Client::new(server.address), Params::new());
    let mut clients = vec![dial()];
    let request = server.request();
    clients.push(dial());
    let event = expect(&server.channel, EventKind::ConnectRequest);
    let mut batches = [Events::new(), Events::new()];
    for batch in &mut batches {
        clients.push(dial());
        server.channel.fetch(batch, Some(PATIENCE)).unwrap();
    }
    clients.push(dial());
    wait_readable(&server.channel);

    let Server { channel, listener, address } = server;
    drop(listener);
    let [mut read, unread] = batches;
    assert!(read.next().is_none());
    drop((request, event, unread));

    for client in clients {
        assert_says(&client.failure(), ErrorKind::Rejected, &["rejected by the peer"]);
    }
    // The channel is still open, so it is not its closing that cleans up.
    eventually_eq(Resources::cm_ids, 0);
    assert_no_event(&channel);
    channel.create_id(PortSpace::Tcp).unwrap().bind(address).unwrap();
}

fn a_request_outlives_its_listener_and_channel(fabric: Fabric) {
    let descriptors = open_descriptors();
    let server = Server::new(fabric.v4(0));
    let client = Dialling::new(Client::new(server.address), Params::new());
    let mut request = server.request();
    drop(server);

    let channel = channel();
    request.migrate(&channel).unwrap();
    Pair::accept(&channel, request, client, Params::new()).exchange();
    drop(channel);
    assert_eq!(open_descriptors(), descriptors);
}

fn a_batch_forgets_ids_dropped_meanwhile(fabric: Fabric) {
    let (channel, last_channel) = (channel(), channel());
    let [first, second, third] = [(); 3].map(|()| resolved(&channel, PortSpace::Tcp, fabric.v4(7)));
    let last = resolved(&last_channel, PortSpace::Tcp, fabric.v4(7));
    [&first, &second, &third].iter().for_each(|id| id.resolve_route(PATIENCE).unwrap());
    route(&last_channel, &last);

    let mut events = Events::new();
    channel.fetch(&mut events, Some(PATIENCE)).unwrap();
    assert_eq!(events.next().unwrap().key(), first.key());
    drop(second);
    let _takes_its_handle = channel.create_id(PortSpace::Tcp).unwrap();
    assert_eq!(events.map(|event| event.key()).collect::<Vec<_>>(), [third.key()]);
}

/// No lock of the library may be held while a user's destructor runs.
fn a_context_may_drop_another_id(fabric: Fabric) {
    let channel = channel();
    let owned_id = || Arc::new(resolved(&channel, PortSpace::Tcp, fabric.v4(7)));
    let id = channel.id_builder(PortSpace::Tcp).context(owned_id()).create().unwrap();
    id.set_context(owned_id());
    assert_eq!(Resources::cm_ids(), 1);
    drop(id);
    assert_eq!(Resources::cm_ids(), 0);
}
