//! What is particular to tokio, and tracing.

use std::fmt::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use testkit::{Fabric, on_both, on_iwarp, on_roce};
use tracing::{Event, Metadata, Subscriber, span};
use ucma::net::tokio::{Connection, Listener};

use crate::support::assert_nothing_is_left;

on_iwarp!(dropping_an_unanswered_connect_does_not_block_the_runtime);
on_both!(a_cancelled_accept_hands_its_client_to_the_next);
on_roce!(
    tracing_shows_every_command_and_event,
    tracing_names_the_peer_and_the_cause_of_a_failure,
    a_panic_on_the_librarys_threads_stops_no_later_connect
);

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// The kernel holds such a destroy until the server answers, or for 10 s. The server is on this thread.
fn dropping_an_unanswered_connect_does_not_block_the_runtime(fabric: Fabric) {
    runtime().block_on(async {
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let mut connect = Box::pin(Connection::connect(listener.local_addr()));
        let incoming = tokio::select! {
            incoming = listener.next() => incoming.unwrap(),
            outcome = &mut connect => panic!("{outcome:?}"),
        };
        assert!(tokio::time::timeout(Duration::from_millis(100), &mut connect).await.is_err());
        let start = Instant::now();
        drop(connect);
        assert!(start.elapsed() < Duration::from_secs(5));
        drop(incoming);
    });
    assert_nothing_is_left();
}

fn a_cancelled_accept_hands_its_client_to_the_next(fabric: Fabric) {
    runtime().block_on(async {
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let accept_in_single_polls = async {
            loop {
                tokio::select! {
                    biased;
                    server = listener.accept() => break server.unwrap(),
                    () = std::future::ready(()) => tokio::time::sleep(Duration::from_millis(1)).await,
                }
            }
        };
        let (client, server) =
            tokio::join!(Connection::connect(listener.local_addr()), accept_in_single_polls);
        assert_eq!(client.unwrap().local_addr(), server.peer_addr());
    });
}

pub static LOG: Mutex<String> = Mutex::new(String::new());

static PANICS_ON: Mutex<Option<&str>> = Mutex::new(None);

pub struct Recorder;

impl Subscriber for Recorder {
    fn event(&self, event: &Event<'_>) {
        let name = std::thread::current().name().map(String::from);
        if PANICS_ON.lock().unwrap().take_if(|thread| name.as_deref() == Some(thread)).is_some() {
            std::panic::resume_unwind(Box::new(()));
        }
        let mut log = LOG.lock().unwrap();
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            write!(log, "{value:?} ").unwrap()
        });
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "ucma"
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn tracing_shows_every_command_and_event(fabric: Fabric) {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    runtime().block_on(async {
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let (client, server) = tokio::join!(Connection::connect(listener.local_addr()), listener.accept());
        client.unwrap().close().await.unwrap();
        server.unwrap().close().await.unwrap();
    });
    let log = LOG.lock().unwrap().clone();
    let commands = "CreateId Bind Listen ResolveAddr ResolveRoute QueryRoute InitQpAttr Connect Accept Disconnect DestroyId";
    let events =
        ["address resolved", "route resolved", "connect request", "connect response", "disconnected"];
    for name in commands.split(' ').chain(events) {
        assert!(log.contains(name), "{name} is not in {log}");
    }
    assert!(!log.contains("failed"), "{log}");
}

fn tracing_names_the_peer_and_the_cause_of_a_failure(fabric: Fabric) {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    runtime().block_on(async {
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let (client, server) = tokio::join!(Connection::connect(listener.local_addr()), listener.accept());
        let (client, _server) = (client.unwrap(), server.unwrap());
        client.read(&mut [0], ucma::verbs::RemoteRegion::new(4096, 1, 0xBAD)).await.unwrap_err();
        let expected =
            format!("a connection failed {} PermissionDenied the peer refused access", client.peer_addr());
        let log = LOG.lock().unwrap().clone();
        assert!(log.contains(&expected), "{expected} is not in {log}");
    });
}

/// A subscriber is the application's code, and runs on our threads.
fn a_panic_on_the_librarys_threads_stops_no_later_connect(fabric: Fabric) {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    runtime().block_on(async {
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let address = listener.local_addr();
        tokio::spawn(async move {
            loop {
                drop(listener.accept().await);
            }
        });
        for thread in ["ucma-events", "ucma-worker"] {
            *PANICS_ON.lock().unwrap() = Some(thread);
            let config = ucma::net::Config::new().connect_timeout(Duration::from_secs(1));
            while PANICS_ON.lock().unwrap().is_some() {
                let config = config.clone();
                let _ = tokio::spawn(async move { Connection::connect_with(address, &config).await }).await;
            }
            Connection::connect(address).await.unwrap();
        }
    });
}

mod long {
    use super::*;

    on_iwarp!(a_connect_outlasts_the_drivers_own_timeout);
    on_iwarp!(guest: a_server_that_has_fallen_behind_gets_the_live_request_first, a_dead_request_makes_room_for_a_live_one);

    fn a_server_that_has_fallen_behind_gets_the_live_request_first(fabric: Fabric) {
        let listener = ucma::net::Listener::bind(fabric.v4(0)).unwrap();
        let address = listener.local_addr();
        let client = std::thread::spawn(move || ucma::net::Connection::connect(address).unwrap());
        testkit::eventually("the client has asked again", || listener.stats().pending == 2);
        let server = listener.next().unwrap().accept().unwrap();
        assert_eq!(client.join().unwrap().local_addr(), server.peer_addr());
    }

    fn a_dead_request_makes_room_for_a_live_one(fabric: Fabric) {
        let config = ucma::net::Config::new().max_pending(1);
        let listener = ucma::net::Listener::bind_with(fabric.v4(0), &config).unwrap();
        let address = listener.local_addr();
        let client = std::thread::spawn(move || ucma::net::Connection::connect(address).unwrap());
        testkit::eventually("the client has asked again", || listener.stats().requests == 2);
        // The dead one may not have left the queue yet.
        let server =
            (0..2).find_map(|_| listener.next_timeout(testkit::PATIENCE).unwrap().accept().ok()).unwrap();
        assert_eq!(client.join().unwrap().local_addr(), server.peer_addr());
    }

    fn a_connect_outlasts_the_drivers_own_timeout(fabric: Fabric) {
        runtime().block_on(async {
            let listener = Listener::bind(fabric.v4(0)).await.unwrap();
            let accept_late = async {
                tokio::time::sleep(Duration::from_secs(13)).await;
                listener.accept().await.unwrap()
            };
            let (client, server) = tokio::join!(Connection::connect(listener.local_addr()), accept_late);
            assert_eq!(client.unwrap().local_addr(), server.peer_addr());
        });
    }
}
