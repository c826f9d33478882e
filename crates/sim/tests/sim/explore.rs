//! `net` under many orders of events. Each seed is another; `UCMA_SIM_SEED=0..500` tries more.

use std::future::poll_fn;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::pin::pin;
use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use ucma::net::{Config, Connection, Listener, Pool, Stream, StreamListener};
use ucma::{ErrorKind, Result};
use ucma_sim::{Fabric, Host};

use crate::support::{SERVER, block_on, echo, on_both, pattern, pause, ping};

const SEEDS: std::ops::Range<u64> = 0..12;
const COUNT: usize = 24;

/// Few and small buffers, so that credits run out and messages are cut up.
fn tight(fabric: &Fabric) -> Config {
    let count = fabric.random(4..9) as u32;
    let config = Config::new().shared_queues(fabric.random(0..2) == 1);
    config.receive_buffers(count, 1024).queue_depth(fabric.random(4..17) as u32)
}

fn message(number: usize) -> Vec<u8> {
    pattern(number, [1, 700, 0, 900, 3000, 40, 800][number % 7])
}

fn send_all(connection: &Connection) -> Result<()> {
    (0..COUNT).try_for_each(|number| connection.send(&message(number)))
}

/// What arrives must be what was sent, in order, and an orderly end must come after all of it.
fn receive_to_end(connection: &Connection) -> Result<()> {
    let mut count = 0;
    while let Some(received) = connection.next_message()? {
        assert!(*received == *message(count), "message {count} is wrong");
        count += 1;
    }
    assert_eq!(count, COUNT);
    Ok(())
}

/// The server's process has one connection.
#[track_caller]
fn serve<T: Send + 'static>(
    fabric: &Fabric,
    config: &Config,
    work: impl FnOnce(Connection) -> Result<T> + Send + 'static,
) -> ucma_sim::Process<Result<T>> {
    let config = config.clone();
    fabric.host("server").spawn(move || work(Listener::bind_with(SERVER, &config)?.accept()?))
}

/// A wake-up that is lost would be made up for by a timer, so this looks at the clock.
#[test]
fn threads_send_and_receive_both_ways_and_never_stall() {
    fn both_ways(connection: Connection) -> Result<()> {
        let start = Instant::now();
        thread::scope(|scope| {
            let sender = scope.spawn(|| send_all(&connection).and_then(|()| connection.flush()));
            for number in 0..COUNT {
                assert!(*connection.recv()? == *message(number), "message {number} is wrong");
            }
            sender.join().unwrap()
        })?;
        assert!(start.elapsed() < Duration::from_millis(19), "it took {:?}", start.elapsed());
        connection.close()
    }
    on_both(SEEDS, |fabric| {
        let config = tight(fabric);
        let server =
            serve(fabric, &config, |connection| connection.recv().and_then(|_| both_ways(connection)));
        let client = Connection::connect_with(SERVER, &config).unwrap();
        client.send(b"go").unwrap();
        both_ways(client).unwrap();
        server.join().unwrap();
    });
}

#[test]
fn a_drop_delivers_all_to_a_slow_reader() {
    on_both(SEEDS, |fabric| {
        let (config, other) = (tight(fabric), fabric.clone());
        let server = serve(fabric, &config, move |connection| {
            pause(&other, 17);
            receive_to_end(&connection)
        });
        send_all(&Connection::connect_with(SERVER, &config).unwrap()).unwrap();
        server.join().unwrap();
    });
}

#[test]
fn a_close_ends_the_calls_of_other_threads() {
    fn close_amid_calls(fabric: &Fabric, connection: &Connection) {
        thread::scope(|scope| {
            scope.spawn(|| send_all(connection));
            scope.spawn(|| {
                for (number, received) in std::iter::from_fn(|| connection.recv().ok()).enumerate() {
                    assert!(*received == *message(number), "message {number} is wrong");
                }
            });
            pause(fabric, 10);
            let _ = connection.close();
        });
    }
    on_both(SEEDS, |fabric| {
        let (config, other, start) = (tight(fabric), fabric.clone(), Instant::now());
        let server = serve(fabric, &config, move |connection| {
            close_amid_calls(&other, &connection);
            Ok(())
        });
        close_amid_calls(fabric, &Connection::connect_with(SERVER, &config).unwrap());
        server.join().unwrap();
        assert!(start.elapsed() < Duration::from_secs(1), "it took {:?}", start.elapsed());
    });
}

#[test]
fn both_ends_close_at_once() {
    on_both(0..30, |fabric| {
        let (config, other) = (Config::new(), fabric.clone());
        let server = serve(fabric, &config, move |connection| {
            connection.send(&connection.recv()?)?;
            pause(&other, 4);
            connection.close()
        });
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).and_then(|()| client.close()).unwrap();
        server.join().unwrap();

        let server = fabric.host("server").spawn(|| {
            let mut stream = StreamListener::bind(SERVER)?.accept()?;
            stream.read_exact(&mut [0]).and_then(|()| stream.write_all(&[2])).unwrap();
            stream.close()
        });
        let mut client = Stream::connect(SERVER).unwrap();
        client.write_all(&[1]).and_then(|()| client.read_exact(&mut [0])).unwrap();
        client.close().and(server.join()).unwrap();
    });
}

/// The server may be done before the client's confirmation has reached it.
#[test]
fn a_quick_answer_ends_in_order() {
    on_both(0..30, |fabric| {
        let server = serve(fabric, &Config::new(), |connection| connection.send(&connection.recv()?));
        let client = Connection::connect(SERVER).unwrap();
        ping(&client).unwrap();
        assert!(client.next_message().unwrap().is_none());
        server.join().unwrap();
    });
}

/// Drops the future once it has been pending that often.
async fn cancel_after<F: Future>(mut polls: u64, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if polls == 0 => Poll::Ready(None),
        Poll::Pending => {
            polls -= 1;
            Poll::Pending
        }
    })
    .await
}

#[test]
fn cancelled_calls_lose_nothing_and_leave_nothing() {
    use ucma::net::tokio::Connection;
    on_both(SEEDS, |fabric| {
        let config = tight(fabric);
        let (host, for_server) = (fabric.host("server"), config.clone());
        host.spawn(move || {
            let listener = Listener::bind_with(SERVER, &for_server).unwrap();
            while let Ok(connection) = listener.accept() {
                thread::spawn(move || echo(&connection));
            }
        });
        block_on(async {
            for polls in 0..7 {
                cancel_after(polls, Connection::connect_with(SERVER, &config)).await.transpose().unwrap();
            }
            let connection = Connection::connect_with(SERVER, &config).await.unwrap();
            let send = async {
                for bytes in (0..COUNT).map(message) {
                    while cancel_after(fabric.random(0..3), connection.send(&bytes)).await.is_none() {}
                }
            };
            let receive = async {
                let mut count = 0;
                while count < COUNT {
                    if let Some(received) = cancel_after(fabric.random(0..3), connection.recv()).await {
                        assert!(*received.unwrap() == *message(count), "message {count} is wrong");
                        count += 1;
                    }
                }
            };
            tokio::join!(send, receive);
            cancel_after(fabric.random(0..3), connection.close()).await.transpose().unwrap();
        });
    });
}

#[test]
fn a_listener_goes_while_clients_connect() {
    on_both(SEEDS, |fabric| {
        let (other, start) = (fabric.clone(), Instant::now());
        let server = fabric.host("server").spawn(move || {
            let listener = Listener::bind(SERVER).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    while let Ok(connection) = listener.accept() {
                        scope.spawn(move || echo(&connection));
                    }
                });
                thread::sleep(Duration::from_micros(other.random(100..1500)));
                listener.shutdown();
            });
        });
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    pause(fabric, 10);
                    let _ = Connection::connect(SERVER).and_then(|connection| ping(&connection));
                });
            }
        });
        server.join();
        assert!(start.elapsed() < Duration::from_secs(1), "it took {:?}", start.elapsed());
    });
}

#[test]
fn pooled_queues_carry_nothing_over() {
    on_both(0..4, |fabric| {
        let server = fabric.host("server").spawn(|| {
            let listener = Listener::bind_with(SERVER, &Config::new().pool(&Pool::new(2)))?;
            (0..5).try_for_each(|_| receive_to_end(&listener.accept()?))
        });
        let config = Config::new().pool(&Pool::new(2));
        for _ in 0..5 {
            send_all(&Connection::connect_with(SERVER, &config).unwrap()).unwrap();
            thread::sleep(Duration::from_millis(fabric.random(0..2) * 1500));
        }
        server.join().unwrap();
    });
}

/// Does one bad thing to either host, at some moment of a short conversation.
fn strike(fabric: &Fabric, hosts: [Host; 2]) {
    thread::sleep(Duration::from_micros(fabric.random(0..1200)));
    let victim = &hosts[fabric.random(0..2) as usize];
    match fabric.random(0..5) {
        0 => victim.remove_device(),
        1 => victim.fail_call(fabric.random(0..8) as u32),
        2 => fabric.delay(&hosts[0], &hosts[1], Duration::from_millis(fabric.random(0..300))),
        _ => {
            fabric.cut(&hosts[0], &hosts[1]);
            thread::sleep(Duration::from_millis(1 << fabric.random(4..19)));
            fabric.heal(&hosts[0], &hosts[1]);
        }
    }
}

/// Runs a sender and a receiver under a fault. Both must end, and a sender's success must be true.
fn under_a_fault(fabric: &Fabric, receive: fn(&Fabric) -> Result<()>, send: fn(&Fabric) -> Result<()>) {
    let (hosts, [a, b]) =
        (["client", "server"].map(|name| fabric.host(name)), [(); 2].map(|()| fabric.clone()));
    let server = hosts[1].spawn(move || receive(&a));
    let client = hosts[0].spawn(move || send(&b));
    strike(fabric, hosts);
    let (sent, received) = (client.join(), server.join());
    // Only its own device can take from a receiver what has arrived.
    if let (Ok(()), Err(error)) = (&sent, &received) {
        assert_eq!(error.kind(), ErrorKind::DeviceRemoved, "{error}");
    }
}

#[test]
fn messages_are_never_wrong_under_a_fault() {
    on_both(0..40, |fabric| {
        let receive = |fabric: &Fabric| {
            let listener = Listener::bind_with(SERVER, &tight(fabric))?;
            let connection = listener.next_timeout(Duration::from_secs(600))?.accept()?;
            for number in 0..COUNT {
                assert!(*connection.recv()? == *message(number), "message {number} is wrong");
            }
            Ok(())
        };
        under_a_fault(fabric, receive, |fabric| {
            let connection = Connection::connect_with(SERVER, &tight(fabric))?;
            send_all(&connection).and_then(|()| connection.close())
        });
    });
}

#[test]
fn a_stream_is_never_cut_short_in_silence_under_a_fault() {
    const LEN: usize = 60_000;
    fn config(fabric: &Fabric) -> Config {
        let config = Config::new().shared_queues(fabric.random(0..2) == 1);
        config.stream_buffers(8192, 8192).keep_alive(Duration::from_secs(10))
    }
    on_both(0..30, |fabric| {
        let receive = |fabric: &Fabric| {
            let mut stream = StreamListener::bind_with(SERVER, &config(fabric))?
                .accept_timeout(Duration::from_secs(600))?;
            let mut bytes = Vec::new();
            let outcome = stream.read_to_end(&mut bytes);
            assert!(pattern(1, LEN).starts_with(&bytes));
            assert!(outcome.is_err() || bytes.len() == LEN, "it ended well after {} bytes", bytes.len());
            if bytes.len() == LEN { Ok(()) } else { Err(stream.error().unwrap()) }
        };
        under_a_fault(fabric, receive, |fabric| {
            let mut stream = Stream::connect_with(SERVER, &config(fabric))?;
            stream.write_all(&pattern(1, LEN)).map_err(|_| stream.error().unwrap())?;
            stream.shutdown(Shutdown::Write).and_then(|()| stream.close())
        });
    });
}

#[test]
fn any_one_call_may_fail() {
    on_both(0..1, |fabric| {
        fabric.host("server").spawn(|| {
            let listener = Listener::bind(SERVER).unwrap();
            loop {
                let _ = echo(&listener.accept().unwrap());
            }
        });
        let talk =
            || Connection::connect(SERVER).and_then(|client| ping(&client).and_then(|()| client.close()));
        for host in ["test", "server"].map(|name| fabric.host(name)) {
            for skipped in 0.. {
                host.fail_call(skipped);
                let _ = talk();
                thread::sleep(Duration::from_secs(2));
                let has_run_out = host.is_failure_pending();
                host.fail_call(u32::MAX);
                talk().unwrap();
                if has_run_out {
                    assert!(skipped > 10);
                    break;
                }
            }
        }
    });
}
