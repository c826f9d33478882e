//! The data path of `verbs`. The peer is `c/transfer.c`.

use std::thread;

use testkit::CountingAllocator;
use ucma::Address;
use ucma::verbs::{Access, Buffer, Completion, CompletionQueue, Region, Work};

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
