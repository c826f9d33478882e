//! Each operation moves the right bytes.

use std::time::Duration;
use std::{array, thread};

use testkit::{CountingAllocator, Fabric, PATIENCE, eventually, on_both, on_roce};
use ucma::cm::Params;
use ucma::verbs::{
    Access, AsyncEventKind, Buffer, CompletionQueue, Opcode, Region, RemoteRegion, SharedReceiveQueue, Work,
};
use ucma::{ErrorKind, Result};

use crate::pair::{Host, Pair, connect};

on_both!(messages_arrive_from_every_kind_of_memory, regions_are_written_and_read);
on_both!(unsignalled_work_never_jams_the_queue, posting_and_polling_allocate_nothing);
on_both!(a_solicited_message_wakes_the_queue_by_its_key, queue_pairs_share_receives, threads_post_at_once);
on_roce!(immediate_data_arrives, atomics_give_the_old_value, a_read_fills_a_buffer);

fn messages_arrive_from_every_kind_of_memory(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    for (token, buffer) in (0..).zip(Buffer::many(&pair.server.pd, 3, 20_001)?) {
        pair.server_qp.post_receive(token, buffer)?;
    }
    pair.server_qp.post_receive(3, ())?;

    let long: Vec<u8> = (0..20_000).map(|at| (at % 251) as u8).collect();
    let region = Region::new(&pair.client.pd, 100, Access::NONE)?;
    region.write_at(10, b"region")?;
    pair.client_qp.post(Work::send(pair.client.buffer(&long)?).token(10))?;
    pair.client_qp.post(Work::send(region.slice(10..16)?).token(11))?;
    drop(region);
    let mut borrowed = *b"inline";
    pair.client_qp.post(Work::send(&borrowed).token(12))?;
    borrowed.fill(0);
    pair.client_qp.post(Work::send(()).token(13))?;

    // Buffers of one registration are compared only once all are filled, to show that none overlap.
    let received: [_; 4] = array::from_fn(|_| pair.server.next_ok());
    for (token, (message, received)) in (0..).zip([&long[..], b"region", b"inline", b""].iter().zip(received))
    {
        assert_eq!((received.token(), received.opcode()), (token, Opcode::Receive));
        assert_eq!((received.byte_len(), received.immediate()), (message.len(), None));
        assert_eq!(received.qp_number(), pair.server_qp.number());
        assert_eq!(received.buffer().map_or(&[][..], |buffer| buffer), *message);
        let sent = pair.client.next_ok();
        assert_eq!((sent.token(), sent.opcode(), sent.byte_len()), (10 + token, Opcode::Send, message.len()));
        assert_eq!(sent.into_buffer().as_deref(), (token == 0).then_some(&long[..]));
    }
    Ok(())
}

fn regions_are_written_and_read(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 8192, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    let remote = RemoteRegion::from_bytes(&target.remote().to_bytes())?;
    let sink = Region::new(&pair.client.pd, 64, Access::READ_SINK)?;

    pair.client_qp.post(Work::write(pair.client.buffer(b"across")?, remote.slice(4093..)?))?;
    pair.client_qp
        .post(Work::write(b" pages, and too long for a header", remote.slice(4099..)?).unsignalled())?;
    pair.client_qp.post(Work::read(sink.slice(2..)?, remote.slice(4093..4132)?))?;
    pair.client_qp.post(Work::write((), remote).fenced())?;
    assert_eq!(pair.client.next_ok().opcode(), Opcode::Write);
    let read = pair.client.next_ok();
    assert_eq!((read.opcode(), read.byte_len()), (Opcode::Read, 39));
    assert_eq!(pair.client.next_ok().opcode(), Opcode::Write);

    let mut bytes = [1; 43];
    sink.read_at(0, &mut bytes)?;
    assert_eq!(&bytes, b"\0\0across pages, and too long for a header\0\0");
    target.read_at(4091, &mut bytes)?;
    assert_eq!(&bytes, b"\0\0across pages, and too long for a header\0\0");
    assert!(pair.server.cq.poll()?.is_none());
    Ok(())
}

fn unsignalled_work_never_jams_the_queue(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 100, Access::REMOTE_WRITE)?;
    for at in 0..100u8 {
        eventually("there is space", || {
            assert!(pair.client.cq.poll().unwrap().is_none());
            pair.client_qp.send_space() > 0
        });
        pair.client_qp.post(Work::write(&[at], target.remote().slice(usize::from(at)..)?).unsignalled())?;
    }
    let mut bytes = [0; 100];
    eventually("all is written", || {
        target.read_at(0, &mut bytes).unwrap();
        bytes == array::from_fn(|at| at as u8)
    });
    Ok(())
}

fn posting_and_polling_allocate_nothing(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let source = Region::new(&pair.client.pd, 64, Access::NONE)?;
    let target = Region::new(&pair.server.pd, 64, Access::REMOTE_WRITE)?;
    let (mut outgoing, mut incoming) = (pair.client.buffer(b"ping")?, Buffer::new(&pair.server.pd, 4)?);
    let mut batch = Vec::with_capacity(1);
    let (outcome, allocations) = CountingAllocator::measure(|| -> Result<()> {
        for _ in 0..40 {
            pair.server_qp.post_receive(0, incoming)?;
            pair.client_qp.post(Work::write(source.slice(..)?, target.remote()).unsignalled())?;
            pair.client_qp.post(Work::send(outgoing))?;
            outgoing = pair.client.next_ok().into_buffer().unwrap();
            while pair.server.cq.poll_into(&mut batch, 8)? == 0 {
                thread::yield_now();
            }
            incoming = batch.pop().unwrap().into_buffer().unwrap();
            assert_eq!(*incoming, *b"ping");
        }
        Ok(())
    });
    assert_eq!(allocations.count, 0);
    outcome
}

fn a_solicited_message_wakes_the_queue_by_its_key(fabric: Fabric) -> Result<()> {
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let receives = CompletionQueue::with_channel(server.channel(), 16)?;
    let (client_qp, server_qp) = (client.builder().build()?, server.builder().receive_cq(&receives).build()?);
    let _ids = connect(fabric, &client_qp, &server_qp, &Params::new())?;
    server_qp.post_receive(0, ())?;
    server_qp.post_receive(1, ())?;

    receives.arm_solicited()?;
    client_qp.post(Work::send(()))?;
    eventually("the plain message arrives", || receives.poll().unwrap().is_some());
    if fabric.is_iwarp() {
        assert_eq!(server.channel().next_timeout(PATIENCE)?, receives.key());
        receives.arm_solicited()?;
    }
    assert_eq!(
        server.channel().next_timeout(Duration::from_millis(20)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    client_qp.post(Work::send(()).solicited())?;
    assert_eq!(server.channel().next_timeout(Duration::MAX)?, receives.key());
    assert_ne!(receives.key(), server.cq.key());
    assert_eq!(receives.poll()?.unwrap().token(), 1);
    assert_eq!(server.channel().try_next()?, None);
    Ok(())
}

fn queue_pairs_share_receives(fabric: Fabric) -> Result<()> {
    let (client, first) = (Host::new(fabric)?, Host::new(fabric)?);
    let second = Host { pd: first.pd.clone(), ..Host::new(fabric)? };
    let shared = SharedReceiveQueue::new(&first.pd, 4)?;
    for buffer in Buffer::many(&first.pd, 4, 8)? {
        shared.post_receive(0, buffer)?;
    }
    shared.arm(3)?;
    for (server, message) in [(&first, b"one"), (&second, b"two")] {
        let client_qp = client.builder().build()?;
        let server_qp = server.builder().shared_receive_queue(&shared).build()?;
        let _ids = connect(fabric, &client_qp, &server_qp, &Params::new())?;
        client_qp.post(Work::send(message))?;
        let received = server.next_ok();
        assert_eq!((received.qp_number(), &**received.buffer().unwrap()), (server_qp.number(), &message[..]));
    }
    assert_eq!(shared.space(), 2);
    let events = std::iter::repeat_with(|| first.pd.device().next_event_timeout(PATIENCE).unwrap());
    let event = events.into_iter().find(|event| event.kind() == AsyncEventKind::SharedQueueLimitReached);
    // The event is still held here, which in C would make this wait for ever.
    let key = shared.key();
    drop(shared);
    assert_eq!(event.unwrap().key(), Some(key));
    Ok(())
}

fn threads_post_at_once(fabric: Fabric) -> Result<()> {
    const EACH: u64 = 50;
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 8, Access::REMOTE_WRITE)?;
    let (qp, host, remote) = (&pair.client_qp, &pair.client, target.remote());
    let mut buffers = Buffer::many(&host.pd, 3 * EACH as usize, 8)?;
    let mut tokens = thread::scope(|scope| {
        for first in [0, EACH, 2 * EACH] {
            let own = buffers.split_off(buffers.len() - EACH as usize);
            scope.spawn(move || {
                for (token, mut buffer) in (first..).zip(own) {
                    buffer.extend_from_slice(&token.to_ne_bytes()).unwrap();
                    while let Err(full) = qp.post(Work::write(buffer, remote).token(token)) {
                        assert_eq!(full.kind(), ucma::ErrorKind::QueueFull);
                        buffer = full.into_parts().1.unwrap();
                        thread::yield_now();
                    }
                }
            });
        }
        let completions = (0..3 * EACH).map(|_| host.next_ok());
        let matched =
            completions.inspect(|done| assert_eq!(**done.buffer().unwrap(), done.token().to_ne_bytes()));
        matched.map(|done| done.token()).collect::<Vec<_>>()
    });
    tokens.sort_unstable();
    assert!(tokens.into_iter().eq(0..3 * EACH));
    Ok(())
}

fn immediate_data_arrives(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let target = Region::new(&pair.server.pd, 8, Access::REMOTE_WRITE)?;
    pair.server_qp.post_receive(0, ())?;
    pair.server_qp.post_receive(0, pair.server.buffer(b"stale")?)?;
    pair.client_qp.post(Work::send(()).immediate(0x0102_0304))?;
    pair.client_qp.post(Work::write(b"abc", target.remote()).immediate(0))?;

    assert_eq!(pair.server.next_ok().immediate(), Some(0x0102_0304));
    let written = pair.server.next_ok();
    assert_eq!(
        (written.opcode(), written.immediate(), written.byte_len()),
        (Opcode::ReceiveWrite, Some(0), 3)
    );
    assert!(written.into_buffer().unwrap().is_empty());
    Ok(())
}

fn atomics_give_the_old_value(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let counter = Region::new(&pair.server.pd, 16, Access::REMOTE_ATOMIC)?;
    counter.write_at(8, &5u64.to_ne_bytes())?;
    let (target, sink) = (counter.remote().slice(8..)?, || Buffer::new(&pair.client.pd, 64));
    for (work, old) in [
        (Work::fetch_add(sink()?, target, 2), 5u64),
        (Work::compare_swap(sink()?, target, 5, 100), 7),
        (Work::compare_swap(sink()?, target, 7, 9), 7),
        (Work::fetch_add(sink()?, target, 0), 9),
    ] {
        pair.client_qp.post(work)?;
        assert_eq!(*pair.client.next_ok().into_buffer().unwrap(), old.to_ne_bytes());
    }
    Ok(())
}

fn a_read_fills_a_buffer(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let source = Region::new(&pair.server.pd, 5, Access::REMOTE_READ)?;
    source.write_at(0, b"value")?;
    pair.client_qp.post(Work::read(Buffer::new(&pair.client.pd, 64)?, source.remote()))?;
    assert_eq!(*pair.client.next_ok().into_buffer().unwrap(), *b"value");
    Ok(())
}
