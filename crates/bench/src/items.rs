//! Small items, for callgrind to count. The peer is `c/items.c`.
//!
//! One thread drives both ends. In each round it sends some items, sleeps until the device has done its part, and
//! collects them, so that nothing spins.

use std::io::{Read, Write};

use ucma::Address;
use ucma::net::{Config, Stream, StreamListener};
use ucma::verbs::{Access, Batch, CompletionQueue, Region, Work};

use crate::figures::ROUNDS;
use crate::pair::Host;
use crate::{Figures, Result, flood, messages};

// As in `c/items.c`.
const SIZE: usize = 64;
const BURST: usize = 8;
const BATCH: usize = 32;

/// The same call as in C, so that both pay the same for it.
fn rest() {
    // SAFETY: it takes no pointer.
    unsafe { libc::usleep(3000) };
}

fn done(items: usize) -> Result<Figures> {
    let mut figures = Figures::default();
    figures.add("items", items as f64);
    Ok(figures)
}

pub fn single_writes(local: Address, rounds: usize) -> Result<Figures> {
    let host = Host::new(local)?;
    let [client, _server] = host.connect()?;
    let source = Region::new(&host.pd, SIZE, Access::NONE)?;
    let target = Region::new(&host.pd, SIZE, Access::REMOTE_WRITE)?;
    let target = target.remote();
    for _ in 0..rounds {
        for _ in 0..BURST {
            client.qp.post(Work::write(source.slice(..)?, target))?;
        }
        rest();
        for _ in 0..BURST {
            loop {
                match host.cq.poll()? {
                    Some(completion) => break completion.result()?,
                    None => rest(),
                }
            }
        }
    }
    done(rounds * BURST)
}

pub fn batched_writes(local: Address, rounds: usize) -> Result<Figures> {
    let mut host = Host::new(local)?;
    host.queue_pairs = host.queue_pairs.send_depth(BATCH as u32);
    let [client, _server] = host.connect()?;
    let source = Region::new(&host.pd, SIZE, Access::NONE)?;
    let target = Region::new(&host.pd, SIZE, Access::REMOTE_WRITE)?;
    let (target, mut batch) = (target.remote(), Batch::new(&client.qp, BATCH)?);
    for _ in 0..rounds {
        for _ in 0..BATCH {
            batch.push(Work::write(source.slice(..)?, target))?;
        }
        client.qp.post_batch(0, batch)?;
        batch = finished_batch(&host.cq)?;
        batch.clear();
    }
    done(rounds * BATCH)
}

fn finished_batch(cq: &CompletionQueue) -> Result<Batch> {
    loop {
        rest();
        if let Some(mut completion) = cq.poll()? {
            completion.result()?;
            return Ok(completion.take_batch().ok_or("it was no batch")?);
        }
    }
}

pub fn messages(local: Address, rounds: usize) -> Result<Figures> {
    let ((client, server), mut item) = (messages::connect(local)?, Vec::new());
    for _ in 0..rounds {
        (0..BURST).try_for_each(|_| client.send(&[1; SIZE]))?;
        rest();
        for _ in 0..BURST {
            server.recv_into(&mut item)?;
            assert_eq!(item.len(), SIZE);
        }
    }
    done(rounds * BURST)
}

/// Here each end is a thread, since the sender has to wait.
pub fn flood(local: Address, rounds: usize) -> Result<Figures> {
    flood::through("blocking", local, SIZE, rounds * BATCH * 4)?;
    done(rounds * BATCH * 4 * (1 + ROUNDS))
}

pub fn connect_streams(local: Address) -> Result<(Stream, Stream)> {
    let listener = StreamListener::bind(local)?;
    let client = Stream::connect_with(listener.local_addr(), &Config::new().local_addr(local))?;
    Ok((client, listener.accept()?))
}

pub fn stream(local: Address, rounds: usize) -> Result<Figures> {
    let ((mut client, mut server), mut item) = (connect_streams(local)?, [1; SIZE]);
    for _ in 0..rounds {
        (0..BURST).try_for_each(|_| client.write_all(&item))?;
        rest();
        (0..BURST).try_for_each(|_| server.read_exact(&mut item))?;
    }
    done(rounds * BURST)
}
