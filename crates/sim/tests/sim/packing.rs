//! Messages that share frames: their tail, cancelling, closing, and full windows.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ucma::net::{self, Config, Connection, Listener, Stream, StreamListener};
use ucma::verbs::{Access, Region, RemoteRegion};
use ucma::{ErrorKind, Result};
use ucma_sim::Fabric;

use crate::support::{SERVER, block_on, on_both, pattern, pause};

const DELAY: Duration = Duration::from_micros(100);

/// The number first, so that the reader knows what to expect.
fn numbered(number: usize, len: usize) -> Vec<u8> {
    [&(number as u32).to_le_bytes()[..], &pattern(number, len)].concat()
}

fn number_of(message: &[u8]) -> usize {
    let number = u32::from_le_bytes(*message.first_chunk().unwrap()) as usize;
    assert!(message == numbered(number, message.len() - 4));
    number
}

fn random_len(fabric: &Fabric) -> usize {
    let bits = match fabric.random(0..100) {
        0 => 18,
        1..6 => 14,
        _ => 8,
    };
    fabric.random(0..1 << fabric.random(1..bits)) as usize
}

fn random_config(fabric: &Fabric) -> Config {
    match fabric.random(0..6) {
        0 => Config::new().shared_queues(true),
        1 => Config::new().receive_buffers(1, 60).queue_depth(1),
        2 => Config::new().max_inline(0),
        _ => Config::new(),
    }
}

/// Runs a server and a client, on hosts with a slow link between them.
fn between<S: Send + 'static, C: Send + 'static>(
    fabric: &Fabric,
    server: impl FnOnce(&Fabric) -> S + Send + 'static,
    client: impl FnOnce(&Fabric) -> C + Send + 'static,
) -> (S, C) {
    let ([near, far], [for_client, for_server]) =
        (["client", "server"].map(|name| fabric.host(name)), [(); 2].map(|()| fabric.clone()));
    fabric.delay(&near, &far, DELAY);
    let server = far.spawn(move || server(&for_server));
    thread::sleep(Duration::from_millis(1));
    let client = near.spawn(move || client(&for_client));
    (server.join(), client.join())
}

/// The reactor's tick is 100 ms, so only a completion can bring the tail this soon.
#[test]
fn the_tail_of_a_burst_follows_without_its_sender() {
    on_both(0..20, |fabric| {
        let count = fabric.random(100..1500) as usize;
        let server = move |fabric: &Fabric| {
            let server = Listener::bind_with(SERVER, &random_config(fabric)).unwrap().accept().unwrap();
            (0..count).for_each(|number| assert_eq!(number_of(&server.recv().unwrap()), number));
            Instant::now()
        };
        let client = move |fabric: &Fabric| {
            let client = Connection::connect_with(SERVER, &random_config(fabric)).unwrap();
            (0..count).for_each(|number| client.send(&numbered(number, 8)).unwrap());
            let (left, stats) = (Instant::now(), client.stats());
            thread::sleep(Duration::from_secs(1));
            assert!((stats.credit_waits as usize) < count / 20, "nothing was packed");
            left
        };
        let (arrived, left) = between(fabric, server, client);
        assert!(arrived - left < Duration::from_millis(90), "{:?}", arrived - left);
    });
}

#[test]
fn so_does_that_of_a_stream() {
    on_both(0..20, |fabric| {
        let len = 48 * fabric.random(40..2000) as usize;
        let server = move |_: &Fabric| {
            let (mut server, mut bytes) =
                (StreamListener::bind(SERVER).unwrap().accept().unwrap(), vec![0; len]);
            server.read_exact(&mut bytes).unwrap();
            assert!(bytes == pattern(1, len));
            Instant::now()
        };
        let client = move |_: &Fabric| {
            let mut client = Stream::connect(SERVER).unwrap();
            pattern(1, len).chunks(48).for_each(|piece| client.write_all(piece).unwrap());
            (Instant::now(), thread::sleep(Duration::from_secs(1))).0
        };
        let (arrived, left) = between(fabric, server, client);
        assert!(arrived - left < 50 * DELAY, "{:?}", arrived - left);
    });
}

/// Receives so many messages in order, and gives the time from the first to the last.
fn time_flood(server: &Connection, count: usize) -> Duration {
    assert_eq!(number_of(&server.recv().unwrap()), 0);
    let start = Instant::now();
    (1..count).for_each(|number| assert_eq!(number_of(&server.recv().unwrap()), number));
    start.elapsed()
}

/// A window of the small buffers holds three of these messages.
#[test]
fn a_flood_of_messages_longer_than_the_buffers_takes_few_round_trips() {
    on_both(0..5, |fabric| {
        const COUNT: usize = 1500;
        let server = |_: &Fabric| {
            let config = Config::new().shared_queues(true);
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            time_flood(&server, COUNT)
        };
        let client = |_: &Fabric| {
            let client = Connection::connect(SERVER).unwrap();
            (0..COUNT).for_each(|number| client.send(&numbered(number, 600)).unwrap());
            client.close().unwrap();
        };
        let (elapsed, ()) = between(fabric, server, client);
        assert!(elapsed < 2 * DELAY * COUNT as u32 / 10, "{elapsed:?}");
    });
}

/// With the usual buffers alone, about ten of these messages cross in a round trip.
#[test]
fn a_flood_gets_a_large_receive_and_leaves_none_behind() {
    on_both(0..20, |fabric| {
        let count = fabric.random(1000..1100) as usize;
        let server = move |_: &Fabric| {
            let server = Listener::bind(SERVER).unwrap().accept().unwrap();
            let idle = server.stats().locked_bytes;
            let elapsed = time_flood(&server, count);
            thread::sleep(Duration::from_secs(2));
            assert_eq!(server.stats().locked_bytes, idle);
            elapsed
        };
        let client = move |_: &Fabric| {
            let client = Connection::connect(SERVER).unwrap();
            (0..count).for_each(|number| client.send(&numbered(number, 4000)).unwrap());
            client.closed().unwrap();
        };
        let (elapsed, ()) = between(fabric, server, client);
        assert!(elapsed < 2 * DELAY * count as u32 / 12, "{elapsed:?}");
    });
}

/// The flood is polled first, so it finds all room first.
#[test]
fn a_flood_does_not_keep_another_sender_out() {
    on_both(0..30, |fabric| {
        const COUNT: usize = 2000;
        let pick = || [100, 4000, 8000, 20_000][fabric.random(0..4) as usize];
        let (flood_len, other_len) = (pick(), pick());
        let server = |fabric: &Fabric| {
            let config = random_config(fabric).max_unread(1 << fabric.random(16..24));
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            let messages = std::iter::from_fn(|| server.next_message().unwrap());
            messages.filter(|message| number_of(message) == COUNT).count()
        };
        let send = async move || {
            let client = net::tokio::Connection::connect(SERVER).await?;
            let ((tell, told), is_over, waits) =
                (tokio::sync::oneshot::channel(), Cell::new(false), Cell::new(0));
            let flood = async {
                let mut tell = Some(tell);
                for number in (0..COUNT).take_while(|_| !is_over.get()) {
                    tell.take_if(|_| number * flood_len >= 100_000).map(|tell| tell.send(()));
                    let message = numbered(number, flood_len);
                    let (mut send, mut polls) = (pin!(client.send(&message)), 0);
                    poll_fn(|cx| {
                        polls += 1;
                        send.as_mut().poll(cx)
                    })
                    .await?;
                    waits.set(waits.get() + usize::from(polls > 1));
                }
                Ok(())
            };
            let other = async {
                told.await.unwrap();
                let before = waits.get();
                let sent = client.send(&numbered(COUNT, other_len)).await;
                is_over.set(true);
                sent.map(|()| waits.get() - before)
            };
            let ((), passes) = tokio::try_join!(biased; flood, other)?;
            client.close().await.map(|()| passes)
        };
        // Else the flood would use up tokio's budget, and the other would never be polled with any left.
        let client = move |_: &Fabric| block_on(tokio::task::unconstrained(send())).unwrap();
        let (received, passes) = between(fabric, server, client);
        // Once as it was in line before, and once as there is room for both.
        assert!(received == 1 && passes <= 2, "the flood was served first {passes} times");
    });
}

#[test]
fn every_one_of_many_senders_gets_through_while_others_give_up() {
    on_both(0..20, |fabric| {
        const EACH: usize = 40;
        let server = |fabric: &Fabric| {
            let config = random_config(fabric).max_unread(1 << fabric.random(10..23));
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            let messages = std::iter::from_fn(|| server.next_message().unwrap());
            let pause = |_: &usize| pause(fabric, if fabric.random(0..50) == 0 { 14 } else { 1 });
            messages.map(|message| number_of(&message)).inspect(pause).collect::<Vec<_>>()
        };
        let send = async |fabric: &Fabric| {
            let client =
                Arc::new(net::tokio::Connection::connect_with(SERVER, &random_config(fabric)).await?);
            let sender = async |client: Arc<net::tokio::Connection>, fabric: Fabric, first: usize| {
                let mut taken = Vec::new();
                for number in first..first + EACH {
                    let message = numbered(number, random_len(&fabric) << fabric.random(0..4));
                    let patience = Duration::from_millis(fabric.random(0..3).pow(16));
                    let outcome = tokio::time::timeout(patience, client.send(&message)).await;
                    assert!(outcome.is_ok() || patience < Duration::from_secs(1), "a sender was never woken");
                    taken.extend(outcome.ok().map(|sent| sent.map(|()| number).unwrap()));
                }
                taken
            };
            let senders = (0..8).map(|index| sender(Arc::clone(&client), fabric.clone(), index * EACH));
            let taken = senders.collect::<tokio::task::JoinSet<_>>().join_all().await;
            client.close().await.map(|()| taken)
        };
        let (mut received, mut taken) =
            between(fabric, server, move |fabric| block_on(send(fabric)).unwrap());
        // The sort is stable, so each sender's order stays.
        received.sort_by_key(|number| number / EACH);
        taken.sort();
        assert_eq!(received, taken.concat());
    });
}

/// Gives the numbers of the messages that were taken. Before some it writes the number to the peer's region.
async fn send_impatiently(fabric: &Fabric) -> Result<Vec<usize>> {
    let client = net::tokio::Connection::connect_with(SERVER, &random_config(fabric)).await?;
    let (remote, mut taken) = (RemoteRegion::from_bytes(&client.recv().await?)?, Vec::new());
    for number in 0..fabric.random(1..1200) as usize {
        let message = numbered(number, random_len(fabric));
        let is_taken = match fabric.random(0..200) {
            0 => client.flush().await.map(|()| false)?,
            1 => client.write(&(taken.len() as u64).to_le_bytes(), remote).await.map(|()| false)?,
            2..20 => client
                .try_send(&message)
                .map(|()| true)
                .or_else(|error| (error.kind() == ErrorKind::QueueFull).then_some(false).ok_or(error))?,
            _ => {
                let patience = Duration::from_millis(fabric.random(0..3).pow(8));
                tokio::time::timeout(patience, client.send(&message)).await.ok().transpose()?.is_some()
            }
        };
        taken.extend(is_taken.then_some(number));
    }
    match fabric.random(0..3) {
        0 => client.close().await?,
        1 => client.flush().await.and_then(|()| client.shutdown())?,
        _ => {}
    }
    drop(client);
    // The process stays for as long as its connection needs it.
    tokio::time::sleep(Duration::from_secs(6)).await;
    Ok(taken)
}

#[test]
fn exactly_what_was_taken_arrives_in_order_however_slow_the_reader() {
    on_both(0..40, |fabric| {
        let server = |fabric: &Fabric| {
            let config = random_config(fabric).max_unread(1 << fabric.random(10..23));
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            let region = Region::new(server.protection_domain(), 8, Access::REMOTE_WRITE).unwrap();
            server.send(&region.remote().to_bytes()).unwrap();
            let (mut numbers, mut written) = (Vec::new(), [0; 8]);
            while let Some(message) = server.next_message().unwrap() {
                numbers.push(number_of(&message));
                if fabric.random(0..300) == 0 {
                    pause(fabric, 18);
                }
                // A write passes no message, so those before it have at least reached this end's device.
                region.read_at(0, &mut written).unwrap();
                if u64::from_le_bytes(written) > numbers.len() as u64 && fabric.random(0..20) == 0 {
                    numbers
                        .push(number_of(&server.try_recv().unwrap().expect("a write has passed a message")));
                }
            }
            numbers
        };
        let (received, taken) = between(fabric, server, |fabric| block_on(send_impatiently(fabric)).unwrap());
        assert_eq!(received, taken);
    });
}

/// What a send has taken must not depend on the peer's program, or a close could lose it.
#[test]
fn a_close_delivers_all_to_a_peer_that_never_reads() {
    on_both(0..10, |fabric| {
        let server = |fabric: &Fabric| {
            let config = Config::new().max_unread(fabric.random(0..400_000) as usize);
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            server.closed().unwrap();
            std::iter::from_fn(|| server.next_message().unwrap()).count()
        };
        let client = |_: &Fabric| {
            let client =
                Connection::connect_with(SERVER, &Config::new().io_timeout(Duration::from_secs(1))).unwrap();
            let count = (0..).take_while(|_| client.send(&[7; 200]).is_ok()).count();
            client.close().map(|()| count).unwrap()
        };
        let (received, sent) = between(fabric, server, client);
        assert!(received == sent && sent * 200 < 500_000, "{received} of {sent}");
    });
}

#[test]
fn a_write_that_passes_a_message_does_not_vouch_for_it() {
    on_both(0..4, |fabric| {
        const LEN: usize = 1 << 20;
        let server = |_: &Fabric| {
            let config = Config::new().max_unread(1024);
            let server = Listener::bind_with(SERVER, &config).unwrap().accept().unwrap();
            let region = Region::new(server.protection_domain(), 2 * LEN, Access::REMOTE_WRITE).unwrap();
            server.send(&region.remote().to_bytes()).unwrap();
            thread::sleep(Duration::from_secs(1));
            server.close().unwrap();
        };
        let client = |_: &Fabric| {
            let client = Connection::connect(SERVER).unwrap();
            let remote = RemoteRegion::from_bytes(&client.recv().unwrap()).unwrap();
            client.try_send(&vec![1; LEN]).unwrap();
            thread::scope(|scope| {
                let flush = scope.spawn(|| client.flush());
                thread::sleep(Duration::from_millis(10));
                client.write(&vec![2; 2 * LEN], remote).unwrap();
                assert_eq!(flush.join().unwrap().unwrap_err().kind(), ErrorKind::Disconnected);
            });
            assert_eq!(client.close().unwrap_err().kind(), ErrorKind::Disconnected);
        };
        between(fabric, server, client);
    });
}
