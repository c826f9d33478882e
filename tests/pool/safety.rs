//! Nothing of one connection reaches the next.

use std::time::Duration;

use testkit::{Fabric, Resources, eventually, eventually_eq, on_both, on_roce};
use ucma::cm::EventKind;
use ucma::net::{Connection, Listener, Pool};
use ucma::verbs::{Access, Buffer, Device, Region, Work};
use ucma::{ErrorKind, Result};

use crate::setup::{ManualServer, config, connect, until_reused};

on_both!(
    no_old_completion_or_byte_is_seen,
    a_callers_buffer_goes_back_to_the_caller,
    a_client_reaches_anothers_region_only_in_a_domain_that_was_asked_for,
);
on_roce!(
    a_queue_pair_number_rests_until_timewait_ends,
    a_server_with_a_short_timeout_rests_for_the_clients,
    no_old_packet_is_delivered,
    a_disconnected_peer_stops_resending,
);

const SIZE: usize = 256;

/// With this, timewait lasts 16 ms.
const SHORT_ACK_TIMEOUT: u8 = 12;

fn assert_silent(connection: &Connection) {
    assert_eq!(connection.recv_timeout(Duration::from_millis(100)).unwrap_err().kind(), ErrorKind::TimedOut);
}

fn no_old_completion_or_byte_is_seen(fabric: Fabric) -> Result<()> {
    let (pool, listener) = (Pool::new(1), Listener::bind_with(fabric.v4(0), &config(fabric))?);
    let config = config(fabric).pool(&pool).receive_buffers(4, SIZE);
    let (client, server) = connect(&listener, &config)?;
    let old_number = server.peer_params().qp_number;
    // The secret is in buffers that were sent, that were read, and that were never polled for.
    for _ in 0..8 {
        client.send(&[0xAA; SIZE])?;
        server.send(&server.recv()?)?;
        assert_eq!(*client.recv()?, [0xAA; SIZE]);
    }
    assert_silent(&client);
    server.send(&[0xAA; SIZE])?;
    server.close()?;
    drop(client);

    let (client, server) = until_reused(&pool, || connect(&listener, &config))?;
    assert!(fabric.is_iwarp() || server.peer_params().qp_number == old_number);
    assert_silent(&client);
    // Holding each buffer makes the connection post every one that it has.
    let mut held = Vec::new();
    for byte in 1..=8 {
        server.send(&[byte])?;
        let mut buffer = client.recv()?.into_buffer();
        assert_eq!(*buffer, [byte]);
        buffer.set_len(SIZE)?;
        assert_eq!(buffer[1..], [0; SIZE - 1]);
        held.push(buffer);
    }
    Ok(())
}

fn a_callers_buffer_goes_back_to_the_caller(fabric: Fabric) -> Result<()> {
    let (pool, listener) = (Pool::new(1), Listener::bind_with(fabric.v4(0), &config(fabric))?);
    let config = config(fabric)
        .pool(&pool)
        .receive_buffers(0, SIZE)
        .ack_timeout(testkit::ack_timeout(SHORT_ACK_TIMEOUT + 2));
    let (client, _server) = connect(&listener, &config)?;
    let mut buffer = Buffer::new(client.protection_domain(), SIZE)?;
    buffer.extend_from_slice(b"old")?;
    let mut old = client.start_recv(buffer)?;
    client.close()?;

    let (client, server) = until_reused(&pool, || connect(&listener, &config))?;
    let mut new = client.start_recv(Buffer::new(client.protection_domain(), SIZE)?)?;
    server.send(b"new")?;
    assert_eq!(&**new.wait()?.buffer().unwrap(), b"new");
    let mut buffer = old.wait().unwrap_err().into_parts().1.unwrap();
    buffer.set_len(3)?;
    assert_eq!(&*buffer, b"old");
    Ok(())
}

fn a_queue_pair_number_rests_until_timewait_ends(fabric: Fabric) -> Result<()> {
    let (pool, mut server) = (Pool::new(1), ManualServer::new(fabric)?);
    let config = config(fabric).pool(&pool);
    let old = server.connect(&config)?;
    let old_number = old.client_qp_number;
    let _in_timewait = server.disconnect(old)?;

    let new = until_reused(&pool, || server.connect(&config))?;
    assert_eq!(new.client_qp_number, old_number);
    assert!(server.seen.contains(&EventKind::TimewaitExit), "{:?}", server.seen);
    Ok(())
}

/// Timewait follows the client's path, whatever timeout the server gives its own queue pair.
fn a_server_with_a_short_timeout_rests_for_the_clients(fabric: Fabric) -> Result<()> {
    let pool = Pool::new(1);
    let pooled = config(fabric).pool(&pool).ack_timeout(testkit::ack_timeout(SHORT_ACK_TIMEOUT));
    let listener = Listener::bind_with(fabric.v4(0), &pooled)?;
    // More than an hour.
    let (client, server) = connect(&listener, &config(fabric).ack_timeout(testkit::ack_timeout(30)))?;
    server.close()?;
    assert_eq!(pool.len(), 1);
    std::thread::sleep(Duration::from_millis(500));
    let (next, _server) = connect(&listener, &config(fabric))?;
    assert_ne!(next.peer_params().qp_number, client.peer_params().qp_number);
    Ok(())
}

fn no_old_packet_is_delivered(fabric: Fabric) -> Result<()> {
    let (pool, mut server) = (Pool::new(1), ManualServer::new(fabric)?);
    let config = config(fabric).pool(&pool).ack_timeout(testkit::ack_timeout(SHORT_ACK_TIMEOUT + 2));
    // With the default count, Soft-RoCE never gives up.
    let old = server.connect(&config.clone().retry_count(2))?;
    let old_number = old.client_qp_number;
    let (_old_id, old_qp) = server.disconnect(old)?;

    let new = until_reused(&pool, || server.connect(&config))?;
    assert_eq!(new.client_qp_number, old_number);
    old_qp.post(Work::send(&b"old"[..]))?;
    let mut outcome = None;
    eventually("the old queue pair gives up", || {
        outcome = old_qp.send_cq().poll().unwrap();
        outcome.is_some()
    });
    assert!(!outcome.unwrap().is_success());
    new.qp.post(Work::send(&b"new"[..]))?;
    assert_eq!(&*new.client.recv()?, b"new");
    assert_silent(&new.client);
    Ok(())
}

/// Even if its program never looks at the connection again.
fn a_disconnected_peer_stops_resending(fabric: Fabric) -> Result<()> {
    let listener = Listener::bind_with(fabric.v4(0), &config(fabric))?;
    let (client, server) = connect(&listener, &config(fabric).receive_buffers(0, 0))?;
    server.send(b"no receive is posted for this")?;
    client.close()?;
    eventually_eq(|| Resources::current().qps, 0);
    assert!(server.flush().is_err());
    Ok(())
}

fn a_client_reaches_anothers_region_only_in_a_domain_that_was_asked_for(fabric: Fabric) -> Result<()> {
    let (pool, plain) =
        (Pool::new(1), config(fabric).ack_timeout(testkit::ack_timeout(SHORT_ACK_TIMEOUT + 2)));
    let listener = Listener::bind_with(fabric.v4(0), &plain.clone().pool(&pool))?;
    let offer = |server: &Connection| Region::new(server.protection_domain(), 8, Access::REMOTE_READ);
    let (first, first_server) = connect(&listener, &plain)?;
    let secret = offer(&first_server)?;
    first.read(&mut [0; 8], secret.remote())?;

    let (together, _server) = connect(&listener, &plain)?;
    assert!(together.read(&mut [0; 8], secret.remote()).is_err());
    drop((first, first_server));
    let (in_turn, _server) = until_reused(&pool, || connect(&listener, &plain))?;
    assert!(in_turn.read(&mut [0; 8], secret.remote()).is_err());

    let shared = pool.protection_domain(&Device::open_by_name(fabric.device)?)?;
    let ((_, one), (other, _server)) = (connect(&listener, &plain)?, connect(&listener, &plain)?);
    assert_eq!(*one.protection_domain(), shared);
    let common = offer(&one)?;
    other.read(&mut [0; 8], common.remote())
}
