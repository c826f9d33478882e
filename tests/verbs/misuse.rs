//! Bad input is refused before it reaches the device, and nothing is lost.

use testkit::{Fabric, in_guest, on_both, on_iwarp, on_roce};
use ucma::ErrorKind::{InvalidInput, InvalidState, QueueFull, ResourceExhausted, TooLarge, Unsupported};
use ucma::Result;
use ucma::cm::{Destination, Ece, QpAttributes, QpState};
use ucma::verbs::{
    Access, Buffer, CompletionQueue, QueuePair, Region, RemoteRegion, SharedReceiveQueue, Work,
};

use crate::pair::{Host, Pair, assert_fails};

on_both!(bad_work_is_refused, bad_sizes_are_refused, a_full_queue_returns_the_buffer);
on_roce!(states_and_atomics_are_checked, a_collection_that_takes_nothing_does_not_jam_the_queue);
on_iwarp!(what_iwarp_lacks_is_named);
in_guest!(devices_cannot_be_mixed);

fn bad_work_is_refused(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let (qp, remote) = (&pair.client_qp, RemoteRegion::new(0, 4, 0));
    let own = Region::new(&pair.client.pd, 2, Access::READ_SINK)?;
    let foreign = Region::new(&pair.server.pd, 8, Access::NONE)?;

    let (error, buffer) = qp.post(Work::send(pair.server.buffer(b"foreign")?)).unwrap_err().into_parts();
    assert!(error.to_string().contains("another protection domain"), "{error}");
    let (error, buffer) = qp.post_receive(0, buffer.unwrap()).unwrap_err().into_parts();
    assert_eq!((error.kind(), &*buffer.unwrap()), (InvalidInput, &b"foreign"[..]));
    assert_fails(qp.post(Work::send(foreign.slice(..)?)), InvalidInput, "another protection domain");
    assert_fails(qp.post_receive(0, b"static"), InvalidInput, "borrowed bytes");
    assert_fails(qp.post(Work::read(b"borrowed", remote)), InvalidInput, "borrowed bytes");
    assert_fails(qp.post(Work::send(&[0; 65])), TooLarge, "65 bytes exceed the 64");
    assert_fails(qp.post(Work::write(b"12345", remote)), TooLarge, "remote region");
    assert_fails(qp.post(Work::read(own.slice(..)?, remote)), TooLarge, "local memory");
    assert_fails(qp.post(Work::send(pair.client.buffer(b"x")?).unsignalled()), InvalidInput, "unsignalled");
    assert_fails(qp.post(Work::read(own.slice(..)?, remote).unsignalled()), InvalidInput, "unsignalled");
    assert_fails(qp.post(Work::read(own.slice(..)?, remote).immediate(1)), InvalidInput, "immediate");
    assert_fails(qp.attach_multicast(&Destination::default()), InvalidInput, "datagram");
    assert_fails(qp.modify(&QpAttributes::state_only(QpState::Reset)), InvalidInput, "QueuePair::reset");

    pair.server_qp.post_receive(0, ())?;
    qp.post(Work::send(()))?;
    pair.server.next().result()
}

fn bad_sizes_are_refused(fabric: Fabric) -> Result<()> {
    let host = Host::new(fabric)?;
    let (pd, device) = (&host.pd, host.pd.device());
    assert_fails(Buffer::new(pd, 0), InvalidInput, "not 0");
    assert_fails(Buffer::new(pd, usize::MAX), InvalidInput, "a buffer holds");
    assert_fails(Buffer::many(pd, usize::MAX, 64), InvalidInput, "length");
    assert_fails(Region::new(pd, 0, Access::NONE), InvalidInput, "length");
    assert_fails(Region::new(pd, isize::MAX as usize, Access::NONE), ResourceExhausted, "memory");
    assert_fails(CompletionQueue::new(device, 0), InvalidInput, "capacity is 0");
    assert_fails(CompletionQueue::new(device, u32::MAX), InvalidInput, "allows 1 to");
    assert_fails(CompletionQueue::new(device, 1)?.arm(), InvalidState, "no channel");
    assert_fails(SharedReceiveQueue::new(pd, u32::MAX), InvalidInput, "depth");
    assert_fails(host.builder().send_depth(u32::MAX).build(), InvalidInput, "send depth");
    assert_fails(host.builder().max_inline(1 << 20).build(), InvalidInput, "inline size");
    assert_fails(host.builder().max_inline(u32::MAX).build(), InvalidInput, "inline size");
    assert_fails(device.port(0), InvalidInput, "ports 1 to");

    let mut buffer = host.buffer(b"full")?;
    assert_fails(buffer.extend_from_slice(b"!"), TooLarge, "5 bytes");
    assert_eq!(*buffer, *b"full");
    let region = Region::new(pd, 8, Access::NONE)?;
    assert_fails(region.write_at(8, b"x"), InvalidInput, "8..9");
    assert_fails(region.read_at(usize::MAX, &mut [0]), InvalidInput, "not within");
    assert_fails(region.slice(4..9), InvalidInput, "not within");
    Ok(())
}

fn a_full_queue_returns_the_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    for _ in 0..16 {
        pair.server_qp.post_receive(0, ())?;
    }
    assert_fails(pair.server_qp.post_receive(0, ()), QueueFull, "depth of 16");
    for _ in 0..16 {
        pair.client_qp.post(Work::send(()))?;
    }
    let (error, buffer) =
        pair.client_qp.post(Work::send(pair.client.buffer(b"17")?)).unwrap_err().into_parts();
    assert_eq!((error.kind(), &*buffer.unwrap()), (QueueFull, &b"17"[..]));
    pair.client.next_ok();
    assert_eq!(pair.client_qp.send_space(), 1);
    Ok(())
}

fn a_collection_that_takes_nothing_does_not_jam_the_queue(fabric: Fabric) -> Result<()> {
    struct Full;
    impl<T> Extend<T> for Full {
        fn extend<I: IntoIterator<Item = T>>(&mut self, _: I) {}
    }
    let pair = Pair::new(fabric)?;
    pair.server_qp.post_receive(0, ())?;
    pair.client_qp.post(Work::send(()))?;
    testkit::eventually("the send is polled", || pair.client.cq.poll_into(&mut Full, 4).unwrap() == 1);
    assert_eq!(pair.client_qp.send_space(), 16);
    Ok(())
}

fn states_and_atomics_are_checked(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let fresh = pair.client.builder().build()?;
    assert_fails(fresh.post(Work::send(())), InvalidState, "not connected");
    assert_fails(fresh.post_receive(0, ()), InvalidState, "Init");
    assert_fails(fresh.modify(&QpAttributes::state_only(QpState::ReadyToSend)), InvalidState, "ReadyToSend");
    if fresh.ece().is_none() {
        assert_fails(fresh.set_ece(Ece::new(1, 1)), Unsupported, "vendor options");
    }
    let shared = SharedReceiveQueue::new(&pair.client.pd, 1)?;
    let sharing = pair.client.builder().shared_receive_queue(&shared).build()?;
    assert_fails(sharing.post_receive(0, ()), InvalidState, "shared receive queue");
    assert_fails(pair.server.builder().shared_receive_queue(&shared).build(), InvalidInput, "another");

    let add = |sink_len, address| {
        let sink = Buffer::new(&pair.client.pd, sink_len).unwrap();
        pair.client_qp.post(Work::fetch_add(sink, RemoteRegion::new(address, 8, 0), 1))
    };
    assert_fails(add(7, 8), TooLarge, "local memory");
    assert_fails(add(8, 4), InvalidInput, "multiple of 8");
    Ok(())
}

fn what_iwarp_lacks_is_named(fabric: Fabric) -> Result<()> {
    let mut pair = Pair::new(fabric)?;
    let (qp, remote) = (&pair.client_qp, RemoteRegion::new(0, 8, 0));
    let closed = Region::new(&pair.client.pd, 8, Access::NONE)?;
    assert_fails(qp.post(Work::send(()).immediate(1)), Unsupported, "no immediate data");
    assert_fails(qp.post(Work::read(Buffer::new(&pair.client.pd, 8)?, remote)), Unsupported, "READ_SINK");
    assert_fails(qp.post(Work::read(closed.slice(..)?, remote)), Unsupported, "READ_SINK");
    assert_fails(qp.post(Work::read((), remote).fenced()), Unsupported, "fenced");
    assert_fails(pair.client.builder().datagram().build(), Unsupported, "no datagrams");
    assert_fails(pair.client_qp.reset(), Unsupported, "one connection");
    Ok(())
}

fn devices_cannot_be_mixed() -> Result<()> {
    let (roce, iwarp) = (Host::new(Fabric::roce())?, Host::new(Fabric::iwarp())?);
    assert_fails(QueuePair::builder(&roce.pd, &iwarp.cq).build(), InvalidInput, "another device");
    Ok(())
}
