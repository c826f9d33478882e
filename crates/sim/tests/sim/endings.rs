//! Connections end in every way with work in flight, and no byte is late.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ucma::net::{self, Config, Connection, Listener};
use ucma::verbs::{Access, ProtectionDomain, Region, RemoteRegion, Work};
use ucma_sim::Fabric;

use crate::support::{SERVER, block_on, on_both, pause};

const LEN: usize = 20_000;
/// What the peer writes, what it stores in its source after a call has returned, and what the owner stores after the
/// end.
const DUE: u8 = 1;
const LATE: u8 = 2;
const SECRET: u8 = 3;

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn offer(pd: &ProtectionDomain) -> Region {
    Region::new(pd, LEN, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap()
}

/// Writes, reads and sends until the connection fails or it has had enough. Gives how many messages came before an
/// orderly end, if there was one.
fn be_peer(fabric: &Fabric) -> ucma::Result<Option<u64>> {
    let peer = Connection::connect_with(SERVER, &Config::new().io_timeout(Duration::from_secs(100)))?;
    let remote = RemoteRegion::from_bytes(&peer.recv()?)?;
    let source = Region::new(peer.protection_domain(), LEN, Access::NONE)?;
    let sink = Region::new(peer.protection_domain(), LEN, Access::READ_SINK)?;
    // Soft-iWARP answers a longer read from the very pages, which nothing can take back.
    let (read, mut reads) = (remote.slice(..4000)?, Vec::new());
    for _ in 0..fabric.random(1..40) {
        let (len, timeout) =
            (fabric.random(1..LEN as u64) as usize, Duration::from_micros(1 << fabric.random(0..16)));
        let outcome = match fabric.random(0..4) {
            0 => {
                peer.start(Work::read(sink.slice(..)?, read)).map(|read| reads.push(read)).map_err(Into::into)
            }
            1 => peer.send(&[DUE; 10]),
            _ if source.write_at(0, &[DUE; LEN]).is_ok() => {
                peer.write_ranges(&source, &[(0..len, remote)], timeout)
            }
            _ => Ok(()),
        };
        let _ = source.write_at(fabric.random(0..LEN as u64) as usize / 2, &[LATE; LEN / 2]);
        pause(fabric, 12);
        if outcome.is_err_and(|error| error.kind() != ucma::ErrorKind::TimedOut) {
            break;
        }
    }
    let mut count = 0;
    let end = match fabric.random(0..4) {
        0 => peer.close().map(|()| None),
        _ => std::iter::from_fn(|| peer.next_message().transpose())
            .try_for_each(|message| message.map(|_| count += 1))
            .map(|()| Some(count)),
    };
    reads.iter_mut().for_each(|read| drop(read.wait()));
    assert!(!contents(&sink).contains(&SECRET), "the peer has read after the end");
    end
}

/// Gives the region once the connection has ended, and whether an orderly end would be true.
fn end_on_a_thread(fabric: &Fabric, config: &Config, sent: &AtomicU64) -> ucma::Result<(Region, bool)> {
    let owner = Listener::bind_with(SERVER, config)?.accept()?;
    let region = offer(owner.protection_domain());
    owner.send(&region.remote().to_bytes())?;
    for _ in 0..fabric.random(0..6) {
        pause(fabric, 14);
        assert!(!contents(&region).contains(&LATE), "a byte that was stored after the call has arrived");
        (0..fabric.random(0..30)).for_each(|_| _ = owner.send(b"news").map(|()| sent.fetch_add(1, SeqCst)));
    }
    let ending = fabric.random(0..6);
    let kept = match ending {
        0 => Some((owner.close(), owner).1),
        1 => Some((owner.abort(), owner).1),
        2 => Some((std::iter::from_fn(|| owner.next_message().transpose()).find(Result::is_err), owner).1),
        3 => Some((owner.closed(), owner).1),
        4 => {
            let panics = move || std::panic::resume_unwind(Box::new(Some(&owner).is_some()));
            thread::spawn::<_, ()>(panics).join().err().and(None)
        }
        _ => (drop(owner), None).1,
    };
    Ok((outlast(region, kept), ![1, 4].contains(&ending)))
}

async fn end_in_a_task(fabric: &Fabric, config: &Config, sent: &AtomicU64) -> ucma::Result<(Region, bool)> {
    let owner = net::tokio::Listener::bind_with(SERVER, config).await?.accept().await?;
    let region = offer(owner.protection_domain());
    owner.send(&region.remote().to_bytes()).await?;
    pause(fabric, 16);
    for _ in 0..fabric.random(0..30) {
        sent.fetch_add(owner.send(b"news").await.is_ok().into(), SeqCst);
    }
    if fabric.random(0..2) == 0 {
        let _ = tokio::time::timeout(Duration::from_millis(fabric.random(0..5)), owner.close()).await;
    }
    drop(owner);
    Ok((outlast(region, None), true))
}

/// Reuses the region, and waits for all that may be on its way.
fn outlast(region: Region, _kept: Option<Connection>) -> Region {
    assert!(!contents(&region).contains(&LATE), "a byte that was stored after the call has arrived");
    region.write_at(0, &[SECRET; LEN]).unwrap();
    thread::sleep(Duration::from_secs(30));
    region
}

#[test]
fn no_byte_is_late_however_a_connection_ends() {
    on_both(0..100, |fabric| {
        let (owner_host, peer_host, sent) =
            (fabric.host("server"), fabric.host("peer"), Arc::<AtomicU64>::default());
        fabric.delay(&owner_host, &peer_host, Duration::from_micros(1 << fabric.random(0..18)));
        let config = Config::new().close_timeout(Duration::from_millis(1 << fabric.random(0..14)));
        let (for_owner, for_peer, count) = (fabric.clone(), fabric.clone(), Arc::clone(&sent));
        let owner = owner_host.spawn(move || {
            let outcome = match for_owner.random(0..3) {
                0 => block_on(end_in_a_task(&for_owner, &config, &count)),
                _ => end_on_a_thread(&for_owner, &config, &count),
            };
            outcome.ok().map(|(region, may_be_orderly)| {
                assert!(contents(&region) == [SECRET; LEN], "a write has landed after the end");
                may_be_orderly
            })
        });
        thread::sleep(Duration::from_millis(1));
        let mut peer = Some(peer_host.spawn(move || be_peer(&for_peer)));

        pause(fabric, 19);
        match fabric.random(0..8) {
            0 => peer.take().unwrap().kill(),
            1 => fabric.cut(&owner_host, &peer_host),
            2 => fabric.hold(&owner_host, &peer_host),
            _ => {}
        }
        pause(fabric, 23);
        fabric.heal(&owner_host, &peer_host);

        let received = peer.and_then(|peer| peer.join().ok()?);
        // An owner whose client never came is still listening.
        thread::sleep(Duration::from_secs(200));
        let may_be_orderly = if owner.is_finished() { owner.join() } else { None };
        if let Some(received) = received {
            assert_eq!((may_be_orderly, received), (Some(true), sent.load(SeqCst)), "a false end");
        }
    });
}

/// A message that crosses the peer's close is received, or its sender is told.
#[test]
fn no_message_is_lost_in_silence_to_a_close() {
    on_both(0..100, |fabric| {
        let (host, for_server) = (fabric.host("server"), fabric.clone());
        let server = host.spawn(move || {
            let server = Listener::bind(SERVER).unwrap().accept().unwrap();
            server.send(&server.recv().unwrap()).unwrap();
            pause(&for_server, 10);
            let _ = server.close();
            std::iter::from_fn(|| server.recv().ok()).count()
        });
        let (client_host, for_client) = (fabric.host("client"), fabric.clone());
        fabric.delay(&host, &client_host, Duration::from_micros(1 << fabric.random(0..9)));
        thread::sleep(Duration::from_millis(1));
        let client = client_host.spawn(move || {
            let client = Connection::connect(SERVER).unwrap();
            crate::support::ping(&client).unwrap();
            pause(&for_client, 10);
            let flushes = for_client.random(0..2) == 0;
            client.send(b"crossing").and_then(|()| if flushes { client.flush() } else { client.close() })
        });
        let (outcome, received) = (client.join(), server.join());
        assert!(outcome.is_err() || received == 1);
    });
}
