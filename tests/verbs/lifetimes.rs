//! Dropping, reusing and forking.

use std::ptr::NonNull;
use std::sync::Arc;

use testkit::{Fabric, PATIENCE, Resources, on_both, on_roce, open_descriptors};
use ucma::cm::Params;
use ucma::verbs::*;
use ucma::{ErrorKind, Result};

use crate::pair::{Host, Pair, connect};

on_both!(any_drop_order_frees_everything, posted_work_keeps_foreign_memory_alive);
on_both!(a_destroyed_queue_pairs_completion_is_not_reported, a_forked_child_leaves_the_parent_alone);
on_roce!(a_reset_queue_pair_serves_again);

#[test]
fn everything_can_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<(Device, ProtectionDomain, CompletionChannel, CompletionQueue, QueuePair, QueuePairBuilder)>();
    check::<(SharedReceiveQueue, AddressHandle, Buffer, Region, Completion, WorkError, Work<'_>, Batch)>();
}

#[test]
fn queues_can_cross_a_caught_panic() {
    fn check<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    check::<(CompletionQueue, QueuePair, QueuePairBuilder, SharedReceiveQueue)>();
}

fn any_drop_order_frees_everything(fabric: Fabric) -> Result<()> {
    let mut rng = testkit::rng();
    let descriptors = open_descriptors();
    for _ in 0..5 {
        let Pair { client_qp, server_qp, client, server, ids } = Pair::new(fabric)?;
        let region = Region::new(&server.pd, 8, Access::REMOTE_WRITE)?;
        server_qp.post_receive(0, region.slice(..)?)?;
        server_qp.post_receive(0, Buffer::new(&server.pd, 8)?)?;
        // One notification is fetched and one may not be. In C, the first would need an acknowledgement.
        server.cq.arm()?;
        client.cq.arm()?;
        client_qp.post(Work::send(client.buffer(b"x")?))?;
        server.channel().next_timeout(PATIENCE)?;

        let mut all: Vec<Box<dyn Send>> = vec![Box::new(client_qp), Box::new(server_qp), Box::new(ids)];
        all.extend([Box::new(region) as _, Box::new(server.channel().clone()) as _]);
        all.extend(
            [client, server].into_iter().flat_map(|host| [Box::new(host.pd) as _, Box::new(host.cq) as _]),
        );
        rng.shuffle(&mut all);
    }
    assert_eq!(open_descriptors(), descriptors);

    // Closing the device would hide a leak, so this time it stays open.
    let _device = Device::open_by_name(fabric.device)?;
    let idle = Resources::current();
    let pair = Pair::new(fabric)?;
    pair.server_qp.post_receive(0, Buffer::new(&pair.server.pd, 8)?)?;
    drop(pair);
    assert_eq!(Resources::current(), idle);
    Ok(())
}

fn posted_work_keeps_foreign_memory_alive(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let (mut memory, witness) = (vec![0u8; 8], Arc::new(()));
    let bytes = NonNull::from(&mut memory[..]);
    // SAFETY: the vector owns the bytes, and is not touched again.
    let region =
        unsafe { Region::from_raw_parts(&pair.server.pd, bytes, Access::NONE, (memory, witness.clone())) }?;
    pair.server_qp.post_receive(0, region.slice(..4)?)?;
    pair.server_qp.post_receive(0, region.slice(4..)?)?;
    pair.client_qp.post(Work::send(b"mine"))?;
    pair.server.next_ok();
    let mut copy = [0; 4];
    region.read_at(0, &mut copy)?;
    assert_eq!(&copy, b"mine");

    drop(region);
    assert_eq!(Arc::strong_count(&witness), 2);
    drop(pair.server_qp);
    assert_eq!(Arc::strong_count(&witness), 1);
    Ok(())
}

/// Leaves one receive completed but not polled, and one still posted.
fn leave_work_behind(pair: &Pair) -> Result<()> {
    for buffer in Buffer::many(&pair.server.pd, 2, 8)? {
        pair.server_qp.post_receive(1, buffer)?;
    }
    pair.server.cq.arm()?;
    pair.client_qp.post(Work::send(b"old"))?;
    pair.server.channel().next_timeout(PATIENCE)?;
    pair.client.next().result()
}

/// Shows that only the new connection's message is reported.
fn exchange_afresh(
    fabric: Fabric,
    server: &Host,
    server_qp: &QueuePair,
    client_qp: &QueuePair,
) -> Result<()> {
    let _ids = connect(fabric, client_qp, server_qp, &Params::new())?;
    server_qp.post_receive(2, Buffer::new(&server.pd, 8)?)?;
    assert!(server.cq.poll()?.is_none());
    client_qp.post(Work::send(b"new"))?;
    let received = server.next_ok();
    assert_eq!((received.token(), &**received.buffer().unwrap()), (2, &b"new"[..]));
    Ok(())
}

fn a_destroyed_queue_pairs_completion_is_not_reported(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    leave_work_behind(&pair)?;
    assert_eq!(pair.server_qp.into_buffers().len(), 2);
    // The successor takes over the pages of the ledger, here with the queues in their old roles.
    drop(pair.server.builder().build()?);
    let successor = pair.server.builder().build()?;
    exchange_afresh(fabric, &pair.server, &successor, &pair.client.builder().build()?)
}

fn a_reset_queue_pair_serves_again(fabric: Fabric) -> Result<()> {
    let mut pair = Pair::new(fabric)?;
    leave_work_behind(&pair)?;
    pair.server_qp.post(Work::send(pair.server.buffer(b"unheard")?))?;
    drop(pair.ids);

    let mut returned = pair.server_qp.reset()?;
    assert_eq!((returned.len(), pair.client_qp.reset()?.len()), (3, 0));
    assert_eq!((pair.server_qp.send_space(), pair.server_qp.receive_space()), (16, 16));
    assert_eq!(pair.server_qp.query()?.state, ucma::cm::QpState::Reset);
    for buffer in &mut returned {
        buffer.set_len(3)?;
        buffer.fill(9);
    }
    // A new client, because a number that was just disconnected has to rest.
    let client_qp = pair.client.builder().build()?;
    exchange_afresh(fabric, &pair.server, &pair.server_qp, &client_qp)?;
    assert!(returned.iter().all(|buffer| **buffer == [9; 3]));
    Ok(())
}

fn a_forked_child_leaves_the_parent_alone(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    pair.server_qp.post_receive(0, Buffer::new(&pair.server.pd, 8)?)?;
    let spare = Buffer::new(&pair.server.pd, 8)?;
    let page = spare.as_ptr().cast_mut().cast();
    // SAFETY: no other thread of this process is at work, and the child ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused =
            pair.client_qp.post(Work::send(())).is_err_and(|e| e.kind() == ErrorKind::ProcessChanged)
                && pair.server.cq.poll().is_err_and(|error| error.kind() == ErrorKind::ProcessChanged);
        let reopened = Host::new(fabric).is_ok_and(|host| host.pd.device() != pair.client.pd.device());
        drop((pair, spare));
        // After `ibv_fork_init` the child lacks the page, and may have put something else there.
        // SAFETY: the call only asks whether the page is mapped.
        let unmapped = unsafe { libc::msync(page, 1, libc::MS_ASYNC) } != 0;
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(i32::from(!refused) | i32::from(!reopened) << 1 | i32::from(unmapped) << 2) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to an int.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    pair.client_qp.post(Work::send(b"alive"))?;
    assert_eq!(*pair.server.next_ok().into_buffer().unwrap(), *b"alive");
    Ok(())
}

testkit::on_both!(hundreds_of_small_queues_can_be_made);

/// On Soft-iWARP, one of them would get the mapping offset that its provider takes for a failure.
fn hundreds_of_small_queues_can_be_made(fabric: testkit::Fabric) {
    let device = ucma::verbs::Device::open_by_name(fabric.device).unwrap();
    let queues: Result<Vec<_>, _> = (0..200).map(|_| ucma::verbs::CompletionQueue::new(&device, 1)).collect();
    assert_eq!(queues.unwrap().len(), 200);
}
