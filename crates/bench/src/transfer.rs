//! The data path of `verbs`. The peer is `c/transfer.c`.

use std::thread;

use testkit::CountingAllocator;
use ucma::Address;
use ucma::verbs::{Access, Batch, Buffer, Completion, CompletionQueue, Region, Work};

use crate::pair::{Host, QUEUE_DEPTH};
use crate::{Figures, Result};

pub fn round_trips(local: Address, size: usize, count: usize) -> Result<Figures> {
    let mut round_trip = round_trip(local, size)?;
    Figures::of_rounds(count, || (0..count).try_for_each(|_| round_trip()))
}

pub fn allocations(local: Address, count: usize) -> Result<Figures> {
    let (mut round_trip, mut figures) = (round_trip(local, 64)?, Figures::default());
    let (outcome, allocations) = CountingAllocator::measure(|| (0..count).try_for_each(|_| round_trip()));
    figures.add("round_trip", allocations.count as f64 / count as f64);
    outcome.map(|()| figures)
}

pub fn writes(local: Address, size: usize, count: usize) -> Result<Figures> {
    let host = Host::new(local)?;
    let [client, _server] = host.connect()?;
    let target = Region::new(&host.pd, size, Access::REMOTE_WRITE)?;
    let (target, mut idle) = (target.remote(), buffers(&host, QUEUE_DEPTH, size)?);
    Figures::of_rounds(count, || {
        let mut posted = 0;
        for _ in 0..count {
            while let Some(buffer) = idle.pop_if(|_| posted < count) {
                client.qp.post(Work::write(buffer, target))?;
                posted += 1;
            }
            idle.extend(complete(&host.cq)?.into_buffer());
        }
        Ok(())
    })
}

/// Writes `count` blocks from one slab to other places in another, with two batches in flight.
pub fn scattered_blocks(local: Address, size: usize, count: usize) -> Result<Figures> {
    const BATCH: usize = 32;
    let mut host = Host::new(local)?;
    host.queue_pairs = host.queue_pairs.send_depth(2 * BATCH as u32);
    let [client, _server] = host.connect()?;
    let source = Region::new(&host.pd, size * count, Access::NONE)?;
    let target = Region::new(&host.pd, size * count, Access::REMOTE_WRITE)?;
    let mut idle = vec![Batch::new(&client.qp, BATCH)?, Batch::new(&client.qp, BATCH)?];
    let finished = || -> Result<Batch> { Ok(complete(&host.cq)?.take_batch().ok_or("it was no batch")?) };
    Figures::of_rounds(count, || {
        for first in (0..count).step_by(BATCH) {
            let mut batch = idle.pop().map_or_else(finished, Ok)?;
            batch.clear();
            for block in first..count.min(first + BATCH) {
                let (from, to) = (block * 7 % count * size, block * 13 % count * size);
                batch.push(Work::write(source.slice(from..from + size)?, target.remote().slice(to..)?))?;
            }
            client.qp.post_batch(0, batch)?;
        }
        while idle.len() < 2 {
            idle.push(finished()?);
        }
        Ok(())
    })
}

fn round_trip(local: Address, size: usize) -> Result<impl FnMut() -> Result> {
    let host = Host::new(local)?;
    let ([client, server], mut idle) = (host.connect()?, buffers(&host, 2, size)?);
    Ok(move || {
        for (from, to) in [(&client, &server), (&server, &client)] {
            let (sink, message) = idle.pop().zip(idle.pop()).ok_or("a buffer did not come back")?;
            to.qp.post_receive(0, sink)?;
            from.qp.post(Work::send(message))?;
            idle.extend(complete(&host.cq)?.into_buffer());
            idle.extend(complete(&host.cq)?.into_buffer());
        }
        Ok(())
    })
}

fn buffers(host: &Host, count: usize, size: usize) -> Result<Vec<Buffer>> {
    let mut buffers = Buffer::many(&host.pd, count, size)?;
    buffers.iter_mut().try_for_each(|buffer| buffer.set_len(size))?;
    Ok(buffers)
}

/// Yields, because a soft device needs the CPU.
#[inline]
fn complete(cq: &CompletionQueue) -> Result<Completion> {
    loop {
        if let Some(completion) = cq.poll()? {
            completion.result()?;
            return Ok(completion);
        }
        thread::yield_now();
    }
}
