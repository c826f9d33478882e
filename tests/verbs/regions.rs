//! A region's bytes are right, whoever else is at work on them.

use std::thread;

use testkit::{Fabric, Impairment, assert_offsets, offsets, on_both, on_roce};
use ucma::ErrorKind::InvalidState;
use ucma::Result;
use ucma::cm::Params;
use ucma::verbs::{Access, Batch, Buffer, Local, Region, Work};

use crate::pair::{Host, Pair, assert_fails, connect};

on_both!(copies_by_several_threads_are_whole, nothing_is_written_where_unfinished_work_will_land);
on_both!(short_transfers_across_a_page_boundary_arrive_right, nothing_is_written_where_work_may_still_send);
on_both!(a_forked_child_gets_real_bytes_or_an_error);
on_both!(guest: a_completion_frees_the_source_of_unsignalled_work_and_of_a_batch);
on_roce!(guest: a_region_too_large_for_soft_roce_says_so);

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

fn nothing_is_written_where_work_may_still_send(fabric: Fabric) -> Result<()> {
    let (client, server) = (Host::new(fabric)?, Host::new(fabric)?);
    let (qp, peer) = (client.builder().send_ranges(2).build()?, server.builder().build()?);
    let _ids = connect(fabric, &qp, &peer, &Params::new())?;
    let source = Region::new(&client.pd, 64, Access::NONE)?;
    let target = Region::new(&server.pd, 64, Access::REMOTE_WRITE)?;
    let write = |local| Work::write(local, target.remote());

    for _ in 0..3 {
        qp.post(write(source.slice(0..8)?).unsignalled())?;
        qp.post(write(source.slice(10..18)?))?;
        qp.post(write(Local::list([source.slice(20..24)?, source.slice(24..28)?])))?;
        let mut batch = Batch::new(&qp, 2)?;
        batch.push(write(source.slice(30..38)?))?;
        batch.push(write(Local::list([source.slice(40..48)?])))?;
        source.write_at(30, b"not sent")?;
        qp.post_batch(0, batch)?;

        let is_free = || [0, 10, 20, 30, 40].map(|start| source.write_at(start + 7, b"x").is_ok());
        assert_eq!(is_free(), [false; 5]);
        assert_fails(source.write_at(9, b"ab"), InvalidState, "unfinished work may still send 10..18");
        (8..60).step_by(10).try_for_each(|gap| source.write_at(gap, b"ab"))?;
        source.read_at(0, &mut [0; 64])?;
        for expected in [[true, true, false, false, false], [true, true, true, false, false], [true; 5]] {
            let _completion = client.next_ok();
            assert_eq!(is_free(), expected);
        }
    }
    qp.post(write(source.slice(..)?))?;
    assert_fails(source.write_at(0, b"x"), InvalidState, "0..64");
    drop(qp);
    source.write_at(0, b"x")
}

/// Soft-iWARP gives TCP the very pages of unsignalled work.
fn a_completion_frees_the_source_of_unsignalled_work_and_of_a_batch(fabric: Fabric) -> Result<()> {
    const BLOCK: usize = 5000;
    let pair = Pair::new(fabric)?;
    let source = Region::new(&pair.client.pd, 4 * BLOCK, Access::READ_SINK)?;
    let target = Region::new(&pair.server.pd, 16 * BLOCK, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    let _link = Impairment::new(fabric, "delay 50ms");
    for round in 0..4 {
        let start = round * source.len();
        source.write_at(0, &offsets(1, start..start + source.len()))?;
        let mut batch = Batch::new(&pair.client_qp, 4)?;
        for at in (0..source.len()).step_by(BLOCK) {
            let work = Work::write(source.slice(at..at + BLOCK)?, target.remote().slice(start + at..)?);
            if round % 2 == 0 && at < 3 * BLOCK {
                pair.client_qp.post(work.unsignalled())?
            } else {
                batch.push(work)?
            }
        }
        pair.client_qp.post_batch(0, batch)?;
        pair.client.next_ok();
    }
    pair.client_qp.post(Work::read(source.slice(..1)?, target.remote().slice(..1)?))?;
    pair.client.next_ok();
    let mut arrived = vec![0; target.len()];
    target.read_at(0, &mut arrived)?;
    assert_offsets(1, 0, &arrived);
    Ok(())
}

fn a_forked_child_gets_real_bytes_or_an_error(fabric: Fabric) -> Result<()> {
    let host = Host::new(fabric)?;
    let (buffer, mut many) = (host.buffer(b"single")?, Buffer::many(&host.pd, 2, 4)?);
    many[1].extend_from_slice(b"many")?;
    let allocated = Region::new(&host.pd, 4, Access::NONE)?;
    let adopted = Region::register(&host.pd, b"mine".to_vec(), Access::NONE)?;
    assert!(testkit::holds_after_fork(|| {
        let mut bytes = [0; 4];
        (&*buffer, &*many[1]) == (b"single", b"many")
            && allocated
                .read_at(0, &mut bytes)
                .is_err_and(|error| error.kind() == ucma::ErrorKind::ProcessChanged)
            && adopted.read_at(0, &mut bytes).is_ok()
            && bytes == *b"mine"
    }));
    Ok(())
}

fn a_region_too_large_for_soft_roce_says_so(fabric: Fabric) -> Result<()> {
    // Its pages are all the kernel's one page of zeros, or the guest would be too small.
    let memory =
        memmap2::MmapOptions::new().len((1 << 30) + 4096).map_anon().unwrap().make_read_only().unwrap();
    match Region::register_read_only(&Host::new(fabric)?.pd, memory, Access::NONE) {
        Ok(_) => assert!(testkit::kernel_version() != (6, 12)),
        refused => {
            assert_fails(refused, ucma::ErrorKind::ResourceExhausted, "on Soft-RoCE takes up to 1 GiB")
        }
    }
    Ok(())
}
