//! What a healthy session does. Each takes a client and a server.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use testkit::{Rng, assert_offsets, offsets};
use ucma::ErrorKind;
use ucma_transfer::{Block, Direction, MAX_TAG_LEN, Memory, Transfer};

use super::{End, fill, gather, scatter, send_checked};

/// Gives the macro `$then` the names of all the cases.
#[macro_export]
macro_rules! with_cases {
    ($then:ident) => {
        $then!(
            scattered_blocks_arrive_whoever_asks,
            bad_input_is_named_and_loses_nothing,
            memory_is_lent_once_and_given_back,
            refusals_cancels_and_timeouts_reach_both_ends,
            more_transfers_than_may_be_open_all_finish,
            a_close_ends_all_that_waits
        );
    };
}

#[track_caller]
fn fails(transfer: Transfer, kind: ErrorKind, words: &str) -> Vec<Block> {
    let (error, blocks) = transfer.wait().unwrap_err().into_parts();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    blocks
}

pub fn scattered_blocks_arrive_whoever_asks([client, server]: [End; 2]) {
    const LONGEST: usize = 600_000;
    let mut rng = Rng::with_seed(7);
    let memories = [&client, &server].map(|end| Memory::new(&end.endpoint, LONGEST).unwrap());
    let shapes = [(0, 1), (1, 1), (33, 8), (4096, 4096), (9000, 40), (70_001, 9000), (LONGEST, LONGEST)];
    for (salt, (len, longest)) in (0..).zip(shapes.into_iter().flat_map(|shape| [shape; 4])) {
        let (from, sender_asks) = (salt as usize % 2, salt % 4 < 2);
        let (sender, receiver) = ([&client, &server][from], [&server, &client][from]);
        let mut source = scatter(&mut rng, &memories[from], 0, len, longest);
        let sink = scatter(&mut rng, &memories[1 - from], LONGEST - len, len, longest);
        fill(&mut source, &offsets(salt, 0..len));
        let (tag, ranges) =
            (offsets(salt, 0..rng.usize(..=MAX_TAG_LEN)), sink.iter().map(Block::range).collect::<Vec<_>>());
        let request = |end: &End, direction| {
            let request = end.request();
            assert_eq!((request.tag(), request.len(), request.direction()), (&tag[..], len, direction));
            request
        };
        let (sending, receiving) = if sender_asks {
            (sender.session.send(&tag, source), request(receiver, Direction::Receive).receive(sink))
        } else {
            let receiving = receiver.session.fetch(&tag, sink);
            (request(sender, Direction::Send).send(source), receiving)
        };
        for transfer in [&sending, &receiving] {
            assert!(transfer.wait_for(Duration::MAX) && (transfer.progress(), transfer.len()) == (len, len));
        }
        let sink = receiving.wait().unwrap();
        assert_offsets(salt, 0, &gather(&sink));
        assert!(sink.iter().map(Block::range).eq(ranges));
        sending.wait().unwrap();
    }

    // One block to many takers at once, in a transfer that spans many memories.
    let shared: Vec<_> = (0..40).map(|_| Arc::new(client.block(3, 64))).collect();
    let sends = [0, 1].map(|_| client.session.send(b"", shared.clone()));
    for sending in sends {
        let blocks =
            server.request().receive((0..20).map(|_| server.block(0, 128)).collect()).wait().unwrap();
        gather(&blocks).chunks(64).for_each(|part| assert_offsets(3, 0, part));
        sending.wait().unwrap();
    }
}

pub fn bad_input_is_named_and_loses_nothing([client, server]: [End; 2]) {
    let sending = client.session.send(b"", vec![client.block(1, 100)]);
    let receiving = server.request().receive(vec![server.block(2, 99)]);
    assert_offsets(2, 0, &fails(receiving, ErrorKind::InvalidInput, "99 bytes, and the peer's have 100")[0]);
    let blocks = fails(sending, ErrorKind::InvalidInput, "the peer's blocks do not fit");

    let sending = client.session.send(b"", blocks);
    let foreign =
        fails(server.request().send(vec![server.block(2, 100)]), ErrorKind::InvalidInput, "asks for none");
    let blocks = fails(sending, ErrorKind::InvalidInput, "do not fit");

    let blocks = fails(client.session.send(&[0; 256], blocks), ErrorKind::TooLarge, "the tag has 256 bytes");
    assert_offsets(1, 0, &blocks[0]);
    let foreign =
        fails(client.session.fetch(b"", foreign), ErrorKind::InvalidInput, "another endpoint's memory");
    assert_offsets(2, 0, &foreign[0]);
    send_checked(&client, &server, 1000);
}

pub fn memory_is_lent_once_and_given_back([client, server]: [End; 2]) {
    let memory = Memory::register(&server.endpoint, vec![0u8; 1000]).unwrap();
    let block = memory.block(100..300).unwrap();
    for range in [0..101, 299..400, 150..160, 0..1000] {
        let error = memory.block(range).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidState
                && error.to_string().contains("overlaps the block 100..300")
        );
    }
    assert!(memory.block(..100).is_ok() && memory.block(300..).is_ok() && memory.block(200..200).is_ok());
    for error in
        [memory.block(900..1001), memory.block(..=usize::MAX), memory.blocks(0).map(|_| unreachable!())]
    {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(Memory::new(&server.endpoint, 0).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        Memory::register(&server.endpoint, Vec::with_capacity(9)).unwrap_err().into_parts().1.capacity(),
        9
    );

    let sending = client.session.send(b"", vec![client.block(5, 200)]);
    let blocks = server.request().receive(vec![block]).wait().unwrap();
    let memory = memory.into_inner::<Vec<u8>>().unwrap_err();
    drop(blocks);
    assert!(memory.blocks(300).unwrap().iter().map(Block::range).eq([0..300, 300..600, 600..900, 900..1000]));
    let bytes: Vec<u8> = memory.into_inner::<Box<[u8]>>().unwrap_err().into_inner().unwrap();
    assert_eq!(bytes, [&[0; 100][..], &offsets(5, 0..200), &[0; 700]].concat());
    sending.wait().unwrap();
}

pub fn refusals_cancels_and_timeouts_reach_both_ends([client, server]: [End; 2]) {
    let sending = client.session.send(b"", vec![client.block(1, 100)]);
    server.request().refuse();
    let blocks = fails(sending, ErrorKind::Rejected, "the peer refused it");

    let (fetching, request) = (client.session.fetch(b"", blocks), server.request());
    let blocks = fails(fetching.timeout(Duration::from_millis(10)), ErrorKind::TimedOut, "it timed out");
    // This follows the timeout's message.
    send_checked(&client, &server, 1);
    fails(request.send(vec![server.block(2, 100)]), ErrorKind::Cancelled, "withdrawn");

    let sending = client.session.send(b"never seen", blocks).timeout(Duration::MAX);
    sending.cancel();
    assert_offsets(1, 0, &fails(sending, ErrorKind::Cancelled, "it was cancelled")[0]);
    assert_eq!(
        server.session.next_request_timeout(Duration::from_millis(1)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    send_checked(&server, &client, 1000);
}

pub fn more_transfers_than_may_be_open_all_finish([client, server]: [End; 2]) {
    const COUNT: usize = 1200;
    let [mut sources, sinks] =
        [&client, &server].map(|end| Memory::new(&end.endpoint, COUNT * 24).unwrap().blocks(24).unwrap());
    fill(&mut sources, &offsets(4, 0..COUNT * 24));
    let send = |(index, block): (usize, _)| client.session.send(&index.to_be_bytes(), vec![block]);
    let sends: Vec<_> = sources.into_iter().enumerate().map(send).collect();
    let receive = |(index, block): (usize, _)| {
        let request = server.request();
        assert_eq!(request.tag(), index.to_be_bytes());
        request.receive(vec![block])
    };
    let receives: Vec<_> = sinks.into_iter().enumerate().map(receive).collect();
    let blocks: Vec<_> = receives.into_iter().flat_map(|transfer| transfer.wait().unwrap()).collect();
    assert_offsets(4, 0, &gather(&blocks));
    assert!(sends.into_iter().all(|transfer| transfer.wait().is_ok()));
}

pub fn a_close_ends_all_that_waits([client, server]: [End; 2]) {
    let (ours, request) = (client.session.send(b"", vec![client.block(1, 100)]), server.request());
    let (theirs, _unanswered) = (server.session.fetch(b"", vec![server.block(2, 100)]), client.request());
    thread::scope(|scope| {
        let waiters = [&client, &server].map(|end| scope.spawn(|| end.session.next_request()));
        client.session.close().unwrap();
        assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap().unwrap().is_none()));
    });
    let blocks = fails(ours, ErrorKind::Disconnected, "closed");
    fails(client.session.send(b"", blocks), ErrorKind::Disconnected, "closed");
    let blocks = fails(theirs, ErrorKind::Disconnected, "the peer closed the session");
    assert_offsets(2, 0, &fails(request.receive(blocks), ErrorKind::Disconnected, "closed")[0]);
    server.session.close().unwrap();
}
