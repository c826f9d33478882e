//! After an end no memory changes, and half a job never passes for the whole.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use testkit::{Child, Fabric, Impairment, PATIENCE, assert_offsets, offsets, on_both, rerun, role};
use ucma::ErrorKind;
use ucma::net::Config;
use ucma::verbs::{Access, Buffer, Region, Work};

use super::{Connection, connect, exchange, listen, pair};
use crate::support::{assert_fails, assert_nothing_is_left};

on_both!(
    an_abort_gives_all_back_and_resets_the_peer,
    the_half_that_sends_says_how_it_ended,
    a_panicking_main_is_no_orderly_end,
    an_owner_of_memory_may_use_the_connection_as_it_is_dropped,
);
on_both!(guest: a_late_write_changes_nothing, a_source_is_frozen_while_it_may_be_resent);

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn a_late_write_changes_nothing(fabric: Fabric) {
    const DELAY: Duration = Duration::from_secs(1);
    let listener = listen(fabric, &Config::new().close_timeout(PATIENCE));
    let link = Impairment::new(fabric, "");
    let ends = ["drop", "close", "abort"].map(|ending| {
        let (peer, owner) = connect(&listener, &Config::new().close_timeout(PATIENCE));
        exchange(&peer, &owner);
        (ending, peer, owner)
    });
    link.change(&format!("delay {}ms", DELAY.as_millis()));
    thread::scope(|scope| {
        for (ending, peer, owner) in ends {
            scope.spawn(move || {
                let region = Region::new(owner.protection_domain(), 4096, Access::REMOTE_WRITE).unwrap();
                let mut old = Buffer::new(peer.protection_domain(), 4096).unwrap();
                old.extend_from_slice(&offsets(1, 0..4096)).unwrap();
                let _write = peer.start(Work::write(old, region.remote())).unwrap();
                thread::sleep(DELAY / 10);
                owner.send(b"last words").unwrap();
                match ending {
                    "close" => owner.close().unwrap(),
                    "abort" => owner.abort(),
                    _ => {}
                }
                let _kept = (ending != "drop").then_some(owner);
                region.write_at(0, &offsets(2, 0..4096)).unwrap();
                thread::sleep(2 * DELAY);
                assert_offsets(2, 0, &contents(&region));
                if ending != "abort" {
                    assert_eq!(&*peer.recv().unwrap(), b"last words", "{ending}");
                }
                peer.abort();
            });
        }
    });
}

fn a_source_is_frozen_while_it_may_be_resent(fabric: Fabric) {
    // More than Soft-iWARP's socket takes at once.
    let len = if fabric.is_iwarp() { 16 << 20 } else { 64 << 10 };
    let link = Impairment::new(fabric, "");
    let (client, server) = pair(fabric, &Config::new());
    let source = Region::new(client.protection_domain(), len, Access::NONE).unwrap();
    let target = Region::new(server.protection_domain(), len, Access::REMOTE_WRITE).unwrap();
    source.write_at(0, &offsets(1, 0..len)).unwrap();
    exchange(&client, &server);

    link.change("loss 100%");
    let outcome = client.write_ranges(&source, &[(0..len, target.remote())], Duration::from_millis(500));
    assert_fails(outcome, ErrorKind::TimedOut, "timed out");
    assert_fails(source.write_at(0, &offsets(2, 0..len)), ErrorKind::InvalidState, "may still send");
    link.change("");
    client.flush().unwrap();
    source.write_at(0, &offsets(2, 0..len)).unwrap();
    exchange(&client, &server);
    assert_offsets(1, 0, &contents(&target)[..len / 2]);
}

fn an_abort_gives_all_back_and_resets_the_peer(fabric: Fabric) {
    let (client, server) = pair(fabric, &Config::new().close_timeout(PATIENCE));
    exchange(&client, &server);
    let (send, recv) = client.into_split();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| recv.recv());
        thread::sleep(Duration::from_millis(50));
        send.abort();
        assert_fails(waiter.join().unwrap(), ErrorKind::ConnectionAborted, "aborted at this end");
    });
    assert_fails(send.send(b"more"), ErrorKind::ConnectionAborted, "aborted at this end");
    assert_fails(server.next_message(), ErrorKind::ConnectionReset, "before the peer had finished");
    drop((send, recv, server));

    let (client, server) = pair(fabric, &Config::new().receive_buffers(0, 0).close_timeout(PATIENCE));
    let mut receive = client.start_recv(Buffer::new(client.protection_domain(), 7).unwrap()).unwrap();
    let start = Instant::now();
    client.abort();
    client.close().unwrap();
    assert_eq!(receive.wait().unwrap_err().into_parts().1.unwrap().capacity(), 7);
    assert!(start.elapsed() < PATIENCE);
    drop((client, server, receive));
    assert_nothing_is_left();
}

fn the_half_that_sends_says_how_it_ended(fabric: Fabric) {
    let listener = listen(fabric, &Config::new());
    for (panics, keeps_receiving) in [(true, false), (true, true), (false, true)] {
        let (client, server) = connect(&listener, &Config::new());
        let (send, recv) = client.into_split();
        let recv = keeps_receiving.then_some(recv);
        let work = move || {
            (0..100_u8).for_each(|index| send.send(&[index]).unwrap());
            if panics {
                panic::resume_unwind(Box::new(()));
            }
        };
        assert_eq!(thread::spawn(work).join().is_err(), panics);
        (0..100_u8).for_each(|index| assert_eq!(*server.recv().unwrap(), [index]));
        if panics {
            assert_fails(server.next_message(), ErrorKind::ConnectionReset, "before the peer had finished");
            recv.inspect(|recv| drop(assert_fails(recv.recv(), ErrorKind::ConnectionAborted, "panicked")));
        } else {
            assert!(server.next_message().unwrap().is_none());
            server.send(b"answer").unwrap();
            assert_eq!(&*recv.unwrap().recv().unwrap(), b"answer");
        }
    }
}

fn a_panicking_main_is_no_orderly_end(fabric: Fabric) {
    if role().is_some() {
        let client = Connection::connect_with(env::var("SERVER").unwrap(), &Config::new()).unwrap();
        client.send(b"first of two").unwrap();
        thread::spawn(move || client.recv());
        panic::resume_unwind(Box::new(()));
    }
    let listener = listen(fabric, &Config::new());
    let client = Child::spawn(rerun("client").env("SERVER", listener.local_addr().to_string()));
    let server = listener.accept().unwrap();
    assert_eq!(&*server.recv().unwrap(), b"first of two");
    assert_fails(server.next_message(), ErrorKind::ConnectionReset, "before the peer had finished");
    assert_eq!(client.wait().status.code(), Some(101));
}

fn an_owner_of_memory_may_use_the_connection_as_it_is_dropped(fabric: Fabric) {
    struct Owner([u8; 8], Arc<Connection>, mpsc::Sender<u64>);
    impl AsMut<[u8]> for Owner {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            self.2.send(self.1.stats().bytes_written).unwrap();
        }
    }

    let (client, server) = pair(fabric, &Config::new());
    let (client, (sender, dropped)) = (Arc::new(client), mpsc::channel());
    let target = Region::new(server.protection_domain(), 8, Access::REMOTE_WRITE).unwrap();
    let owner = Owner([7; 8], Arc::clone(&client), sender);
    let source =
        Region::register(client.protection_domain(), owner, Access::NONE).map_err(ucma::Error::from).unwrap();
    let write = Work::write(source.slice(..).unwrap(), target.remote());
    drop(source);
    drop(client.start(write).unwrap());
    client.flush().unwrap();
    assert_eq!(dropped.recv_timeout(PATIENCE), Ok(8));
}
