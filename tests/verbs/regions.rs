//! A region's bytes are right, whoever else is at work on them.

use std::thread;

use testkit::{Fabric, on_both};
use ucma::ErrorKind::InvalidState;
use ucma::Result;
use ucma::cm::Params;
use ucma::verbs::{Access, Region, Work};

use crate::pair::{Host, Pair, assert_fails, connect};

on_both!(copies_by_several_threads_are_whole, nothing_is_written_where_unfinished_work_will_land);
on_both!(short_transfers_across_a_page_boundary_arrive_right);

fn copies_by_several_threads_are_whole(fabric: Fabric) -> Result<()> {
    for (len, rounds) in [(1 << 20, 60), (2048, 20_000)] {
        let region = Region::new(&Host::new(fabric)?.pd, len, Access::NONE)?;
        let patterns = [vec![1; len], vec![2; len]];
        thread::scope(|scope| {
            for own in &patterns {
                scope.spawn(|| {
                    let mut seen = vec![0; len];
                    for _ in 0..rounds {
                        region.write_at(0, own).unwrap();
                        region.read_at(0, &mut seen).unwrap();
                        assert!(patterns.contains(&seen), "a copy of {len} bytes is torn");
                    }
                });
            }
        });
    }
    Ok(())
}

fn nothing_is_written_where_unfinished_work_will_land(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let (other_qp, other_peer) = (pair.client.builder().build()?, pair.server.builder().build()?);
    let _ids = connect(fabric, &other_qp, &other_peer, &Params::new())?;
    let source = Region::new(&pair.server.pd, 8, Access::REMOTE_READ)?;
    let sink = Region::new(&pair.client.pd, 64, Access::READ_SINK)?;

    // Only the 8 bytes that are read are taken. One queue keeps its own work in order.
    pair.client_qp.post(Work::read(sink.slice(8..)?, source.remote()))?;
    pair.client_qp.post(Work::read(sink.slice(8..)?, source.remote()))?;
    sink.write_at(0, &[1; 8])?;
    sink.write_at(16, &[1; 8])?;
    for _ in 0..2 {
        assert_fails(sink.write_at(15, b"new"), InvalidState, "unfinished work will land in 8..16");
        assert_fails(other_qp.post(Work::read(sink.slice(1..)?, source.remote())), InvalidState, "8..16");
        pair.client.next_ok();
    }
    sink.write_at(8, b"new")?;

    other_qp.post_receive(0, sink.slice(..)?)?;
    assert_fails(sink.write_at(63, b"x"), InvalidState, "0..64");
    drop(other_qp);
    sink.write_at(63, b"x")
}

/// Older Soft-iWARP garbles these when it answers a read, or sends from its own thread.
fn short_transfers_across_a_page_boundary_arrive_right(fabric: Fabric) -> Result<()> {
    let pair = Pair::new(fabric)?;
    let open = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::READ_SINK;
    let (near, far) =
        (Region::new(&pair.client.pd, 1 << 18, open)?, Region::new(&pair.server.pd, 1 << 18, open)?);
    let (qp, remote) = (&pair.client_qp, far.remote());
    for (start, len) in [(4095, 2), (4093, 12), (4065, 32), (4095, 32), (4090, 33)] {
        let text: Vec<u8> = (1..=len as u8).collect();
        let crossing = start..start + len;
        near.write_at(start, &text)?;
        pair.server_qp.post_receive(0, far.slice(..len)?)?;
        // The fence holds the others back until the post has returned.
        qp.post(Work::read(near.slice(8192..)?, remote.slice(8192..)?))?;
        qp.post(Work::write(near.slice(crossing.clone())?, remote.slice(start..)?).fenced())?;
        qp.post(Work::send(near.slice(crossing.clone())?))?;
        qp.post(Work::read(near.slice(..len)?, remote.slice(crossing)?))?;
        let lens = [(); 4].map(|()| pair.client.next_ok().byte_len());
        assert_eq!((&lens[1..], qp.send_space()), (&[len; 3][..], 16));
        pair.server.next_ok();

        for (what, region, offset) in [("write", &far, start), ("send", &far, 0), ("read", &near, 0)] {
            let mut arrived = vec![0; len];
            region.read_at(offset, &mut arrived)?;
            assert_eq!(arrived, text, "the {what} from {start}");
        }
    }
    Ok(())
}
