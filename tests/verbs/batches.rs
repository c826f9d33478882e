//! Scatter lists, chains of receives, and batches.

use testkit::{CountingAllocator, Fabric, on_both, on_iwarp, on_roce};
use ucma::ErrorKind::{Disconnected, InvalidInput, InvalidState, PermissionDenied, QueueFull, TooLarge};
use ucma::Result;
use ucma::cm::{Params, QpAttributes, QpState};
use ucma::verbs::{Access, Batch, Buffer, Local, Opcode, Region, Work};

use crate::pair::{Host, Pair, assert_fails, connect};

on_both!(a_list_is_gathered_and_scattered, a_bad_list_gives_its_buffers_back);
on_both!(a_chain_of_receives_keeps_what_does_not_fit, a_batch_completes_once_with_every_outcome);
on_both!(a_refused_batch_can_be_posted_again, a_reused_batch_allocates_nothing);
on_both!(a_destroyed_queue_pair_gives_up_the_buffers_of_a_batch);
on_roce!(a_batch_that_fails_part_way_returns_every_buffer, a_flushed_batch_returns_every_buffer);
on_roce!(a_read_is_scattered);
on_iwarp!(a_split_read_fits_the_last_place_of_the_queue);

fn with_ranges(fabric: Fabric, count: u32) -> Result<Pair> {
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let build = |host: &Host| host.builder().send_ranges(count).receive_ranges(count).build();
    let (client_qp, server_qp) = (build(&client)?, build(&server)?);
    let ids = connect(fabric, &client_qp, &server_qp, &Params::new())?;
    Ok(Pair { client_qp, server_qp, client, server, ids })
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

fn texts(buffers: &[Buffer]) -> Vec<&str> {
    buffers.iter().map(|buffer| str::from_utf8(buffer).unwrap()).collect()
}

fn a_list_is_gathered_and_scattered(fabric: Fabric) -> Result<()> {
    let pair = with_ranges(fabric, 4)?;
    let middle = Region::new(&pair.server.pd, 3, Access::NONE)?;
    let mut sinks = Buffer::many(&pair.server.pd, 3, 4)?;
    let parts = [sinks.remove(0).into(), middle.slice(..)?, Local::list(sinks)];
    pair.server_qp.post_receive(0, Local::list(parts))?;
    assert_fails(middle.write_at(0, b"x"), InvalidState, "will land");

    let body = Region::register_read_only(&pair.client.pd, "--body--", Access::NONE)?;
    let parts =
        [pair.client.buffer(b"hd:")?.into(), ().into(), body.slice(2..6)?, pair.client.buffer(b"!!")?.into()];
    pair.client_qp.post(Work::send(Local::list(parts)))?;

    let (mut sent, mut received) = (pair.client.next_ok(), pair.server.next_ok());
    assert_eq!((sent.byte_len(), received.byte_len(), contents(&middle)), (9, 9, b"ody".into()));
    middle.write_at(0, b"x")?;
    assert_eq!(texts(&sent.take_buffers()), ["hd:", "!!"]);
    assert_eq!(texts(&received.take_buffers()), ["hd:b", "!!", ""]);
    Ok(())
}

fn a_read_is_scattered(fabric: Fabric) -> Result<()> {
    let pair = with_ranges(fabric, 2)?;
    let source = Region::register_read_only(&pair.server.pd, "scatter", Access::REMOTE_READ)?;
    pair.client_qp.post(Work::read(Local::list(Buffer::many(&pair.client.pd, 3, 4)?), source.remote()))?;
    assert_eq!(texts(&pair.client.next_ok().take_buffers()), ["scat", "ter", ""]);
    Ok(())
}

fn a_bad_list_gives_its_buffers_back(fabric: Fabric) -> Result<()> {
    let pair = with_ranges(fabric, 2)?;
    let own = |text: &[u8]| pair.client.buffer(text).map(Local::from);
    for (last, kind, words) in [
        (own(b"c")?, TooLarge, "the list has 3 ranges, and the queue pair's `send_ranges` is 2"),
        (pair.server.buffer(b"c")?.into(), InvalidInput, "another protection domain"),
        (b"c".into(), InvalidInput, "not borrowed bytes"),
    ] {
        let mut error =
            pair.client_qp.post(Work::send(Local::list([own(b"a")?, own(b"b")?, last]))).unwrap_err();
        assert_eq!(texts(&error.take_buffers())[..2], ["a", "b"]);
        assert_fails(Err::<(), _>(error), kind, words);
    }
    let unsignalled = Work::send(Local::list([own(b"a")?])).unsignalled();
    assert_fails(pair.client_qp.post(unsignalled), InvalidInput, "unsignalled");
    assert_fails(pair.client.builder().send_ranges(1000).build(), InvalidInput, "send ranges");
    Ok(())
}

fn a_chain_of_receives_keeps_what_does_not_fit(fabric: Fabric) -> Result<()> {
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let (client_qp, server_qp) = (client.builder().build()?, server.builder().receive_depth(20).build()?);
    let _ids = connect(fabric, &client_qp, &server_qp, &Params::new())?;
    let mut buffers = Buffer::register(&server.pd, (0..22).collect::<Vec<u8>>(), 1)?;
    let first = buffers[0].as_ptr();
    assert_fails(client_qp.post_receives(0, &mut buffers), InvalidInput, "another protection domain");
    assert_fails(server_qp.post_receives(0, &mut buffers), QueueFull, "depth of 20");
    assert_eq!(buffers.iter().map(|buffer| buffer[0]).collect::<Vec<_>>(), [20, 21]);
    for index in 0..20 {
        client_qp.post(Work::send(&[100 + index]))?;
        client.next_ok();
        let received = server.next_ok().into_buffer().unwrap();
        assert_eq!((received.as_ptr(), received[0]), (first.wrapping_add(index.into()), 100 + index));
    }
    Ok(())
}

fn a_batch_completes_once_with_every_outcome(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let far = Region::new(&pair.server.pd, 1 << 18, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let (near, remote) = (Region::new(&pair.client.pd, 1 << 18, Access::READ_SINK)?, far.remote());
    far.write_at(0, &vec![7; far.len()])?;
    pair.server_qp.post_receive(0, Buffer::new(&pair.server.pd, 8)?)?;

    let mut batch = Batch::new(&pair.client_qp, 6)?;
    batch.push(Work::write(pair.client.buffer(b"owned")?, remote.slice(4090..)?).token(1))?;
    batch.push(Work::write(&String::from("lent").into_bytes()[..], remote.slice(4095..)?).token(2))?;
    batch.push(Work::read(near.slice(..9)?, remote.slice(4090..4099)?).token(3))?;
    batch.push(Work::read(near.slice(8192..)?, remote.slice(8192..)?).token(4))?;
    batch.push(Work::send(b"done").token(5))?;
    pair.client_qp.post_batch(9, batch)?;

    let mut completion = pair.client.next_ok();
    assert_eq!((completion.token(), pair.client_qp.send_space()), (9, 16));
    let arrived = contents(&near);
    assert!(arrived.starts_with(b"ownedlent") && arrived[8192..].iter().all(|&byte| byte == 7));
    near.write_at(0, b"free again")?;
    assert_eq!(*pair.server.next_ok().into_buffer().unwrap(), *b"done");
    assert!(pair.client.cq.poll()?.is_none());

    let mut batch = completion.take_batch().unwrap();
    assert_fails(batch.push(Work::send(())), InvalidState, "drain it first");
    let outcomes: Vec<_> = batch.drain().collect();
    let summary: Vec<_> =
        outcomes.iter().map(|done| (done.token(), done.opcode(), done.byte_len())).collect();
    let (write, read) = (Opcode::Write, Opcode::Read);
    assert_eq!(
        summary,
        [(1, write, 5), (2, write, 4), (3, read, 9), (4, read, 253_952), (5, Opcode::Send, 4)]
    );
    assert_eq!(**outcomes[0].buffer().unwrap(), *b"owned");
    Ok(())
}

fn a_refused_batch_can_be_posted_again(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let (qp, target) = (&pair.client_qp, Region::new(&pair.server.pd, 16, Access::REMOTE_WRITE)?);
    assert_fails(Batch::new(qp, 17), InvalidInput, "allows 1 to 16");
    assert_fails(qp.post_batch(0, Batch::new(qp, 1)?), InvalidInput, "empty");
    let mut batch = Batch::new(qp, 16)?;
    for at in 0..16 {
        batch.push(Work::write(&[at], target.remote().slice(usize::from(at)..)?))?;
    }
    let (error, buffer) = batch.push(Work::send(pair.client.buffer(b"17")?)).unwrap_err().into_parts();
    assert_eq!((error.kind(), &*buffer.unwrap()), (QueueFull, &b"17"[..]));

    let mut error = pair.server_qp.post_batch(0, batch).unwrap_err();
    assert_eq!(error.kind(), InvalidInput);
    qp.post(Work::write((), target.remote()))?;
    let mut error = qp.post_batch(0, error.take_batch().unwrap()).unwrap_err();
    assert_eq!(error.kind(), QueueFull);
    pair.client.next_ok();
    qp.post_batch(0, error.take_batch().unwrap())?;
    pair.client.next_ok();
    testkit::eventually_eq(|| contents(&target), (0..16).collect::<Vec<u8>>());
    Ok(())
}

fn a_reused_batch_allocates_nothing(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 8, Access::REMOTE_WRITE)?;
    let mut idle = Buffer::register(&pair.client.pd, [1; 64], 8)?;
    let mut batch = Batch::new(&pair.client_qp, 8)?;
    let (outcome, allocations) = CountingAllocator::measure(|| -> Result<()> {
        for _ in 0..20 {
            idle.drain(..).try_for_each(|buffer| batch.push(Work::write(buffer, target.remote())))?;
            pair.client_qp.post_batch(0, batch)?;
            batch = pair.client.next_ok().take_batch().unwrap();
            idle.extend(batch.drain().filter_map(|done| done.into_buffer()));
        }
        Ok(())
    });
    assert_eq!((allocations.count, idle.len()), (0, 8));
    outcome
}

fn a_batch_that_fails_part_way_returns_every_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let open = Region::new(&pair.server.pd, 8, Access::REMOTE_WRITE)?;
    let closed = Region::new(&pair.server.pd, 8, Access::NONE)?;
    let mut batch = Batch::new(&pair.client_qp, 5)?;
    for (at, buffer) in Buffer::register(&pair.client.pd, *b"abcde", 1)?.into_iter().enumerate() {
        let target = if at == 2 { &closed } else { &open };
        batch.push(Work::write(buffer, target.remote().slice(at..)?))?;
    }
    pair.client_qp.post_batch(0, batch)?;

    let mut completion = pair.client.next();
    assert_fails(completion.result(), PermissionDenied, "refused access");
    let mut batch = completion.take_batch().unwrap();
    let outcomes: Vec<_> = batch
        .drain()
        .map(|done| (done.result().map_err(|error| error.kind()), done.buffer().unwrap()[0]))
        .collect();
    let (denied, flushed) = (Err(PermissionDenied), Err(Disconnected));
    assert_eq!(outcomes, [(Ok(()), b'a'), (Ok(()), b'b'), (denied, b'c'), (flushed, b'd'), (flushed, b'e')]);
    assert_eq!((&contents(&open)[..5], pair.client_qp.send_space()), (&b"ab\0\0\0"[..], 16));
    assert!(pair.client.cq.poll()?.is_none());
    Ok(())
}

/// Posts three sends for which the peer has no receives.
fn post_stalled_batch(pair: &Pair) -> Result<()> {
    let mut batch = Batch::new(&pair.client_qp, 3)?;
    for buffer in Buffer::register(&pair.client.pd, *b"abc", 1)? {
        batch.push(Work::send(buffer))?;
    }
    Ok(pair.client_qp.post_batch(0, batch)?)
}

fn a_flushed_batch_returns_every_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    post_stalled_batch(&pair)?;
    pair.client_qp.modify(&QpAttributes::state_only(QpState::Error))?;
    let mut completion = pair.client.next();
    assert!(completion.is_flushed());
    assert_eq!(texts(&completion.take_buffers()), ["a", "b", "c"]);
    Ok(())
}

fn a_destroyed_queue_pair_gives_up_the_buffers_of_a_batch(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    post_stalled_batch(&pair)?;
    assert_eq!(texts(&pair.client_qp.into_buffers()), ["a", "b", "c"]);
    Ok(())
}

fn a_split_read_fits_the_last_place_of_the_queue(fabric: Fabric) -> Result<()> {
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let (client_qp, server_qp) = (client.builder().send_depth(1).build()?, server.builder().build()?);
    let _ids = connect(fabric, &client_qp, &server_qp, &Params::new())?;
    let source = Region::new(&server.pd, 8192, Access::REMOTE_READ)?;
    let sink = Region::new(&client.pd, 4, Access::READ_SINK)?;
    source.write_at(4094, b"both")?;
    client_qp.post(Work::read(sink.slice(..)?, source.remote().slice(4094..4098)?))?;
    assert_fails(client_qp.post(Work::send(())), QueueFull, "depth of 1");
    assert_eq!(
        (client.next_ok().byte_len(), client_qp.send_space(), contents(&sink)),
        (4, 1, b"both".into())
    );
    Ok(())
}
