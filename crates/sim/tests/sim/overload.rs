//! Peers cannot make a process hold the heap without bound.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener};
use ucma_sim::Fabric;

use crate::support::{SERVER, ping};

const LEN: usize = 60 << 20;
const CLIENTS: usize = 10;
static MESSAGE: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; LEN]);

/// Counts the long messages that arrive, and the clients that it gives up on.
fn serve(fabric: &Fabric) -> Arc<[AtomicUsize; 2]> {
    let counts = Arc::<[AtomicUsize; 2]>::default();
    let shared = Arc::clone(&counts);
    fabric.host("server").spawn(move || {
        let listener = Listener::bind(SERVER).unwrap();
        loop {
            let (server, counts) = (listener.accept().unwrap(), Arc::clone(&shared));
            thread::spawn(move || match server.recv() {
                Ok(message) if message.len() == LEN => _ = counts[0].fetch_add(1, SeqCst),
                Ok(message) => server.send(&message).unwrap(),
                Err(error) => {
                    _ = counts[1].fetch_add((error.kind() == ErrorKind::ResourceExhausted).into(), SeqCst)
                }
            });
        }
    });
    thread::sleep(Duration::from_millis(1));
    counts
}

#[test]
fn unfinished_messages_beyond_the_bound_finish_one_by_one() {
    ucma_sim::run(|fabric| {
        let (counts, server) = (serve(fabric), fabric.host("server"));
        let send = || {
            Connection::connect(SERVER).and_then(|client| client.send(&MESSAGE).and_then(|()| client.close()))
        };
        let hosts: Vec<_> = (0..CLIENTS).map(|number| fabric.host(&format!("client{number}"))).collect();
        // Each window takes 10 ms, so a message takes about 0.7 s if nothing holds it back.
        hosts.iter().for_each(|host| fabric.delay(host, &server, Duration::from_millis(5)));
        let clients: Vec<_> = hosts.iter().map(|host| host.spawn(send)).collect();
        while counts[0].load(SeqCst) == 0 {
            thread::sleep(Duration::from_millis(10));
        }
        thread::sleep(Duration::from_millis(50));
        assert_eq!(counts[0].load(SeqCst), 1, "they were all held at once");
        ping(&Connection::connect(SERVER).unwrap()).unwrap();
        clients.into_iter().for_each(|client| client.join().unwrap());
        thread::sleep(Duration::from_millis(10));
        assert_eq!(counts.each_ref().map(|count| count.load(SeqCst)), [CLIENTS, 0]);
    });
}

#[test]
fn peers_that_stall_in_the_way_of_others_are_given_up() {
    ucma_sim::run(|fabric| {
        let (counts, server) = (serve(fabric), fabric.host("server"));
        let host = fabric.host("stallers");
        fabric.delay(&host, &server, Duration::from_millis(5));
        let stallers = host.spawn(|| {
            thread::scope(|scope| {
                (0..CLIENTS).for_each(|_| _ = scope.spawn(|| Connection::connect(SERVER)?.send(&MESSAGE)))
            })
        });
        thread::sleep(Duration::from_millis(650));
        stallers.freeze();
        assert_eq!(counts[0].load(SeqCst), 0);

        let client = Connection::connect(SERVER).unwrap();
        client.send(&MESSAGE).and_then(|()| client.close()).unwrap();
        thread::sleep(Duration::from_millis(10));
        assert!(counts[0].load(SeqCst) == 1 && counts[1].load(SeqCst) > 0);
    });
}

#[test]
fn empty_messages_are_held_back_like_any_others() {
    ucma_sim::run(|fabric| {
        let config = Config::new().max_unread(256 << 10).io_timeout(Duration::from_secs(1));
        let for_server = config.clone();
        fabric.host("server").spawn(move || {
            let _server = Listener::bind_with(SERVER, &for_server).unwrap().accept().unwrap();
            thread::sleep(Duration::from_secs(60));
        });
        thread::sleep(Duration::from_millis(1));
        let client = Connection::connect_with(SERVER, &config).unwrap();
        let sent = (0..400_000).take_while(|_| client.send(&[]).is_ok()).count();
        assert!((50_000..200_000).contains(&sent), "{sent}");
    });
}

#[test]
fn a_connection_that_has_ended_stands_in_nobodys_way_though_its_handle_is_kept() {
    ucma_sim::run(|fabric| {
        let (server, host) = (fabric.host("server"), fabric.host("killed"));
        let receiver = server.spawn(|| {
            let listener = Listener::bind(SERVER).unwrap();
            let kept: Vec<_> = (0..CLIENTS).map(|_| listener.accept().unwrap()).collect();
            thread::scope(|scope| {
                kept.iter().for_each(|end| _ = scope.spawn(|| assert!(end.recv().is_err())))
            });
            let (first, second) = (listener.accept().unwrap(), listener.accept().unwrap());
            thread::scope(|scope| {
                [&first, &second]
                    .map(|end| scope.spawn(|| end.recv().unwrap().len()))
                    .map(|it| it.join().unwrap())
            })
        });
        thread::sleep(Duration::from_millis(1));
        fabric.delay(&host, &server, Duration::from_millis(5));
        let send = |count| {
            thread::scope(|scope| {
                (0..count).for_each(|_| _ = scope.spawn(|| Connection::connect(SERVER)?.send(&MESSAGE)))
            })
        };
        let killed = host.spawn(move || send(CLIENTS));
        thread::sleep(Duration::from_millis(650));
        killed.kill();
        thread::sleep(Duration::from_secs(1));
        send(2);
        assert_eq!(receiver.join(), [LEN; 2]);
    });
}
