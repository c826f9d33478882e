//! Outcomes of `net` that take an exact order of events, which only a simulated link can give.

use std::thread;
use std::time::{Duration, Instant};

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener, Protocol};
use ucma::verbs::{Access, Region, RemoteRegion};
use ucma_sim::{Adapter, Fabric, Simulation};

use crate::support::{SERVER, echo_server, on_both, pattern, ping};

const MILLISECOND: Duration = Duration::from_millis(1);

fn on_iwarp(test: fn(&Fabric)) {
    Simulation::new().adapter(Adapter::IWARP).seeds(0..4).run(test);
}

fn delay(fabric: &Fabric, time: Duration) {
    fabric.delay(&fabric.host("test"), &fabric.host("server"), time);
}

#[test]
fn a_timeout_spares_a_long_message_that_keeps_coming() {
    const LEN: usize = 2 << 20;
    on_both(0..1, |fabric| {
        fabric.host("server").spawn(|| {
            let connection = Listener::bind(SERVER)?.accept()?;
            connection.recv().and_then(|_| connection.send(&pattern(0, LEN)))?;
            connection.closed()
        });
        let client = Connection::connect_with(SERVER, &Config::new().io_timeout(100 * MILLISECOND)).unwrap();
        delay(fabric, 40 * MILLISECOND);
        let start = Instant::now();
        client.send(b"go").unwrap();
        assert_eq!(client.recv().unwrap().len(), LEN);
        assert!(start.elapsed() > 200 * MILLISECOND);
        assert_eq!(client.recv().unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_flush_doubts_only_a_write_that_crossed_the_close() {
    on_iwarp(|fabric| {
        for is_answered in [true, false] {
            let server = fabric.host("server").spawn(move || {
                let connection = Listener::bind(SERVER)?.accept()?;
                let region = Region::new(connection.protection_domain(), 8, Access::REMOTE_WRITE)?;
                connection.recv().and_then(|_| connection.send(&region.remote().to_bytes()))?;
                if is_answered {
                    connection.recv()?;
                }
                connection.close()
            });
            let client = Connection::connect(SERVER).unwrap();
            delay(fabric, 5 * MILLISECOND);
            client.send(b"go").unwrap();
            let target = RemoteRegion::from_bytes(&client.recv().unwrap()).unwrap();
            let written = client.write(b"late", target);
            if is_answered {
                client.send(b"done").unwrap();
            }
            client.closed().unwrap();
            assert_eq!(written.and_then(|()| client.flush()).is_ok(), is_answered);
            server.join().unwrap();
        }
    });
}

#[test]
fn a_burst_that_may_have_ended_a_plain_connection_is_no_orderly_end() {
    on_iwarp(|fabric| {
        for (count, is_answered) in [(17, false), (16, true)] {
            fabric.host("server").spawn(move || {
                let connection = Listener::bind(SERVER)?.accept()?;
                connection.recv()?;
                (0..count).try_for_each(|_| connection.send(b"one of many"))?;
                connection.recv().map(drop)
            });
            let client = Connection::connect_with(SERVER, &Config::new().protocol(Protocol::Plain)).unwrap();
            client.send(b"go").unwrap();
            thread::sleep(5 * MILLISECOND);
            (0..16).for_each(|_| drop(client.recv().unwrap()));
            if is_answered {
                client.send(b"thanks").unwrap();
            }
            match client.next_message() {
                Ok(end) => assert!(end.is_none() && is_answered),
                Err(error) => {
                    assert!(error.to_string().contains("receive_buffers") && !is_answered, "{error}")
                }
            }
            drop(client);
            thread::sleep(Duration::from_secs(2));
        }
    });
}

#[test]
fn a_connection_that_was_only_polled_is_dropped_at_once_on_a_dead_link() {
    on_both(0..2, |fabric| {
        echo_server(fabric);
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        fabric.cut(&fabric.host("test"), &fabric.host("server"));
        (0..60).for_each(|_| drop(client.recv_timeout(5 * MILLISECOND).unwrap_err()));
        let start = Instant::now();
        drop(client);
        assert!(start.elapsed() < 50 * MILLISECOND, "it took {:?}", start.elapsed());
    });
}

#[test]
fn a_connection_that_stays_busy_frees_the_memory_of_a_burst() {
    on_both(0..1, |fabric| {
        echo_server(fabric);
        let client = Connection::connect(SERVER).unwrap();
        let before = client.stats().locked_bytes;
        client.send(&pattern(0, 1 << 20)).and_then(|()| client.recv()).unwrap();
        assert!(client.stats().locked_bytes > before + (512 << 10));
        for _ in 0..300 {
            client.send(&[0; 1000]).and_then(|()| client.recv()).unwrap();
            thread::sleep(5 * MILLISECOND);
        }
        assert!(client.stats().locked_bytes <= before + (128 << 10));
    });
}

#[test]
fn peers_that_stall_in_mid_message_leave_memory_for_others() {
    const LIMIT: u64 = 2 << 20;
    Simulation::new().run(|fabric| {
        let (server, stallers) = (fabric.host("server"), fabric.host("stallers"));
        server.limit_locked_memory(LIMIT);
        server.spawn(|| {
            let listener = Listener::bind_with(SERVER, &Config::new().shared_queues(true)).unwrap();
            loop {
                let connection = listener.accept().unwrap();
                let locked = listener.stats().connections.locked_bytes;
                thread::spawn(move || connection.recv().and_then(|_| connection.send(&locked.to_le_bytes())));
            }
        });
        fabric.delay(&server, &stallers, 10 * MILLISECOND);
        let (other, hosts) = (fabric.clone(), (server, stallers.clone()));
        stallers.spawn(move || {
            let clients: Vec<_> = (0..20).map(|_| Connection::connect(SERVER).unwrap()).collect();
            clients.iter().for_each(|client| client.try_send(&[1; 1 << 20]).unwrap());
            thread::scope(|scope| {
                clients.iter().for_each(|client| drop(scope.spawn(|| client.flush())));
                thread::sleep(55 * MILLISECOND);
                other.hold(&hosts.0, &hosts.1);
            });
        });
        thread::sleep(Duration::from_secs(4));

        let client = Connection::connect(SERVER).unwrap();
        client.send(&pattern(0, 100_000)).unwrap();
        let locked = u64::from_le_bytes(client.recv().unwrap()[..].try_into().unwrap());
        assert_eq!(locked, LIMIT / 8 + 21 * 4096);
    });
}

#[test]
fn a_shared_queue_hides_no_cause_from_a_later_post() {
    Simulation::new().seeds(0..30).run(|fabric| {
        echo_server(fabric);
        let client = Connection::connect_with(SERVER, &Config::new().shared_queues(true)).unwrap();
        let (source, nowhere) =
            (Region::new(client.protection_domain(), 1, Access::NONE).unwrap(), RemoteRegion::new(8, 1, 9));
        let error = client.write_ranges(&source, &vec![(0..1, nowhere); 100], Duration::MAX).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
    });
}

#[test]
fn a_close_that_gave_up_is_the_cause_of_the_end() {
    on_both(0..1, |fabric| {
        echo_server(fabric);
        let client =
            Connection::connect_with(SERVER, &Config::new().close_timeout(100 * MILLISECOND)).unwrap();
        ping(&client).unwrap();
        fabric.hold(&fabric.host("test"), &fabric.host("server"));
        client.send(b"held").unwrap();
        assert_eq!(
            [client.close(), client.closed()].map(|end| end.unwrap_err().kind()),
            [ErrorKind::TimedOut; 2]
        );
    });
}
