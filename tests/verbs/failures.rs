//! Work that fails says why, and gives its buffer back.

use std::time::Duration;

use testkit::{Fabric, on_both, on_roce};
use ucma::cm::{Params, QpAttributes, QpState};
use ucma::verbs::{Access, Buffer, Opcode, Region, Work};
use ucma::{ErrorKind, Result};

use crate::pair::{Pair, assert_fails};

on_both!(a_flush_returns_every_buffer, a_message_larger_than_the_buffer);
on_roce!(access_is_refused, a_read_sink_is_closed_to_the_peer, no_receive_is_posted, the_peer_is_gone);
on_roce!(work_behind_a_refusal_is_only_flushed);

fn a_flush_returns_every_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    for (token, buffer) in (0..).zip(Buffer::many(&pair.client.pd, 16, 8)?) {
        pair.client_qp.post_receive(token, buffer)?;
    }
    pair.ids[0].disconnect(&pair.client_qp)?;
    for token in 0..16 {
        let flushed = pair.client.next();
        assert!(flushed.is_flushed());
        assert_fails(flushed.result(), ErrorKind::Disconnected, "flushed");
        assert_eq!((flushed.token(), flushed.opcode()), (token, Opcode::Receive));
        assert_eq!(flushed.into_buffer().unwrap().capacity(), 8);
    }
    let (error, buffer) =
        pair.client_qp.post(Work::send(pair.client.buffer(b"late")?)).unwrap_err().into_parts();
    assert_eq!((error.kind(), &*buffer.unwrap()), (ErrorKind::Disconnected, &b"late"[..]));
    Ok(())
}

fn a_message_larger_than_the_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let mut neighbours = Buffer::many(&pair.server.pd, 2, 64)?;
    pair.server_qp.post_receive(0, neighbours.remove(0))?;
    pair.client_qp.post(Work::send(pair.client.buffer(&[7; 100])?))?;

    let received = pair.server.next();
    assert_fails(received.result(), ErrorKind::TooLarge, "larger than the receive buffer of 64 bytes");
    assert!(received.into_buffer().unwrap().is_empty());
    neighbours[0].set_len(64)?;
    assert_eq!(*neighbours[0], [0; 64]);
    assert_fails(pair.server_qp.post(Work::send(())), ErrorKind::Disconnected, "has failed");
    // An iWARP send completes once TCP has it.
    if !fabric.is_iwarp() {
        let error = pair.client.next().result().unwrap_err();
        assert!(error.to_string().contains("receive buffer"), "{error}");
    }
    Ok(())
}

fn write_is_refused(fabric: Fabric, access: Access) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 8, access)?;
    pair.client_qp.post(Work::write(b"x", target.remote()).unsignalled().token(4))?;
    let failed = pair.client.next();
    assert_eq!((failed.token(), failed.opcode()), (4, Opcode::Write));
    assert_fails(failed.result(), ErrorKind::PermissionDenied, "refused access");
    Ok(())
}

fn access_is_refused(fabric: Fabric) -> Result<()> {
    write_is_refused(fabric, Access::REMOTE_READ)
}

fn a_read_sink_is_closed_to_the_peer(fabric: Fabric) -> Result<()> {
    write_is_refused(fabric, Access::READ_SINK)
}

fn no_receive_is_posted(fabric: Fabric) -> Result<()> {
    let pair = Pair::with(fabric, &Params::new().rnr_retry_count(0).rnr_delay(Duration::from_millis(1)))?;
    pair.client_qp.post(Work::send(pair.client.buffer(b"early")?))?;
    let failed = pair.client.next();
    assert_fails(failed.result(), ErrorKind::ConnectionReset, "no receive posted");
    assert_eq!(*failed.into_buffer().unwrap(), *b"early");
    Ok(())
}

fn the_peer_is_gone(fabric: Fabric) -> Result<()> {
    let pair = Pair::with(fabric, &Params::new().retry_count(0))?;
    pair.server_qp.modify(&QpAttributes::state_only(QpState::Error))?;
    pair.client_qp.post(Work::send(()))?;
    assert_fails(pair.client.next().result(), ErrorKind::ConnectionReset, "does not answer");
    Ok(())
}

fn work_behind_a_refusal_is_only_flushed(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let valid = Region::new(&pair.server.pd, 8, Access::REMOTE_READ)?;
    let stale = Region::new(&pair.server.pd, 8, Access::REMOTE_READ)?.remote();
    let mut sinks = Buffer::many(&pair.client.pd, 4, 8)?;
    // With no receive posted, this holds up the reads until all are in the queue.
    pair.client_qp.post(Work::send(()))?;
    for source in [valid.remote(), stale, valid.remote(), valid.remote()] {
        pair.client_qp.post(Work::read(sinks.remove(0), source))?;
    }
    pair.server_qp.post_receive(0, ())?;
    pair.client.next_ok();
    pair.client.next_ok();
    assert_fails(pair.client.next().result(), ErrorKind::PermissionDenied, "refused access");
    for _ in 0..2 {
        assert_fails(pair.client.next().result(), ErrorKind::Disconnected, "flushed");
    }
    Ok(())
}
