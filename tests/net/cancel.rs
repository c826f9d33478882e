//! Futures dropped at random points.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use testkit::{CountingAllocator, Fabric, Rng, eventually, eventually_eq, on_both, open_descriptors, rng};
use ucma::net::Config;
use ucma::net::tokio::{Connection, Listener};

use crate::runtime::runtime;
use crate::support::{assert_nothing_is_left, pattern};

on_both!(cancelling_loses_tears_and_leaks_nothing);

fn cancelling_loses_tears_and_leaks_nothing(fabric: Fabric) {
    cancel(fabric, 60, 300);
}

mod long {
    testkit::on_both!(ten_thousand_cancels);

    fn ten_thousand_cancels(fabric: testkit::Fabric) {
        super::cancel(fabric, 2_000, 8_000);
    }
}

/// Drops the future after up to `most_polls` polls, at once or after its next wake-up.
async fn interrupted<F: Future>(rng: &mut Rng, most_polls: u32, future: F) -> Option<F::Output> {
    let (mut future, mut polls, lingers) = (pin!(future), rng.u32(1..=most_polls), rng.bool());
    let limited = std::future::poll_fn(|cx| {
        if polls == 0 {
            return Poll::Ready(None);
        }
        polls -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if polls == 0 && !lingers => Poll::Ready(None),
            poll => poll.map(Some),
        }
    });
    tokio::time::timeout(Duration::from_millis(rng.u64(1..40)), limited).await.ok().flatten()
}

fn cancel(fabric: Fabric, handshakes: usize, transfers: usize) {
    let (mut rng, descriptors) = (rng(), open_descriptors());
    let mut round = |handshakes, transfers| {
        runtime().block_on(async {
            cancel_handshakes(fabric, &mut rng, handshakes).await;
            cancel_transfers(fabric, &mut rng, transfers).await;
        });
        assert_nothing_is_left();
        eventually_eq(open_descriptors, descriptors);
    };
    round(handshakes / 10, transfers / 10);
    let heap = CountingAllocator::live_bytes();
    round(handshakes, transfers);
    // Tables keep the capacity of their busiest moment.
    eventually("the heap shrinks back", || CountingAllocator::live_bytes() < heap + 128 * 1024);
}

async fn cancel_handshakes(fabric: Fabric, rng: &mut Rng, wanted: usize) {
    let config = Config::new().receive_buffers(1, 64);
    let listener = Listener::bind_with(fabric.v4(0), &config).await.unwrap();
    let mut cancels = 0;
    while cancels < wanted {
        let mut forked = rng.fork();
        let accept = async {
            if forked.bool() {
                return interrupted(&mut forked, 3, listener.accept()).await.is_none();
            }
            let Some(incoming) = interrupted(&mut forked, 3, listener.next()).await else { return true };
            interrupted(&mut forked, 2, incoming.unwrap().accept()).await.is_none()
        };
        let connect = interrupted(rng, 7, Connection::connect_with(listener.local_addr(), &config));
        let (accept_was_cancelled, connected) = tokio::join!(accept, connect);
        cancels += usize::from(accept_was_cancelled) + usize::from(connected.is_none());
    }
}

async fn cancel_transfers(fabric: Fabric, rng: &mut Rng, wanted: usize) {
    // On RoCE the queues are short, so that sends have to wait too. iWARP may never overrun its receives.
    let (receives, most_ahead) = if fabric.is_iwarp() { (8, 8) } else { (2, 5) };
    let config = Config::new().receive_buffers(receives, 3000).queue_depth(1);
    let listener = Listener::bind_with(fabric.v4(0), &config).await.unwrap();
    let (client, server) =
        tokio::join!(Connection::connect_with(listener.local_addr(), &config), listener.accept());
    let (client, server) = (client.unwrap(), server.unwrap());

    let message = |number: usize| pattern(number, number * 37 % 3000);
    let (mut sent, mut received, mut cancels) = (0, 0, 0);
    while cancels < wanted {
        if rng.bool() && sent - received < most_ahead {
            match interrupted(rng, 1, client.send(&message(sent))).await {
                Some(outcome) => sent += outcome.map(|()| 1).unwrap(),
                None => cancels += 1,
            }
        } else if sent > received || rng.u8(..4) == 0 {
            match interrupted(rng, 1, server.recv()).await {
                Some(outcome) => {
                    assert_eq!(*outcome.unwrap(), *message(received));
                    received += 1;
                }
                None => cancels += 1,
            }
        }
    }
    for number in received..sent {
        assert_eq!(*server.recv().await.unwrap(), *message(number));
    }
    client.close().await.unwrap();
    assert!(server.recv().await.is_err(), "a cancelled send arrived");
    assert!(sent > 0);
}

testkit::on_both!(guest: a_cancelled_close_and_a_drop_shut_the_peer_out_without_waiting);

fn a_cancelled_close_and_a_drop_shut_the_peer_out_without_waiting(fabric: testkit::Fabric) {
    use ucma::verbs::{Access, Region, Work};
    const DELAY: Duration = Duration::from_secs(2);

    runtime().block_on(async {
        let link = testkit::Impairment::new(fabric, "");
        let listener = Listener::bind(fabric.v4(0)).await.unwrap();
        let (peer, owner) = tokio::join!(Connection::connect(listener.local_addr()), listener.accept());
        let (peer, owner) = (peer.unwrap(), owner.unwrap());
        peer.try_send(b"hello").unwrap();
        owner.recv().await.unwrap();
        assert!(owner.try_recv().unwrap().is_none());
        let region = Region::new(owner.protection_domain(), 4, Access::REMOTE_WRITE).unwrap();

        link.change(&format!("delay {}s", DELAY.as_secs()));
        let (_write, start) =
            (peer.start(Work::write(b"late", region.remote())).await.unwrap(), std::time::Instant::now());
        owner.send(b"last words").await.unwrap();
        assert!(tokio::time::timeout(DELAY / 20, owner.close()).await.is_err());
        drop(owner);
        assert!(start.elapsed() < 2 * DELAY, "the drop has waited for the network");
        region.write_at(0, b"mine").unwrap();

        assert_eq!(&*peer.recv().await.unwrap(), b"last words");
        tokio::time::sleep(DELAY / 4).await;
        let mut bytes = [0; 4];
        region.read_at(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"mine");
        peer.abort();
    });
}
