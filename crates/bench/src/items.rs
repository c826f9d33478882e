//! Small items, for callgrind to count. The peer is `c/items.c`.
//!
//! One thread drives both ends. In each round it sends some items, sleeps until the device has done its part, and
//! collects them, so that nothing spins.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::thread;

use ucma::Address;
use ucma::net::{Stream, StreamListener};
use ucma::verbs::{Access, Batch, CompletionQueue, Region, Work};

use crate::pair::Host;
use crate::{Figures, Result, messages};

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
    let (client, server) = messages::connect(local)?;
    for _ in 0..rounds {
        (0..BURST).try_for_each(|_| client.send(&[1; SIZE]))?;
        rest();
        for _ in 0..BURST {
            assert_eq!(server.recv()?.len(), SIZE);
        }
    }
    done(rounds * BURST)
}

pub fn stream(ip: IpAddr, rounds: usize) -> Result<Figures> {
    let listener = StreamListener::bind((ip, 0))?;
    let (client, server) = thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept());
        let client = Stream::connect(listener.local_addr()).inspect_err(|_| listener.shutdown());
        (client, server.join().expect("the server panicked"))
    });
    let (mut client, mut server, mut item) = (client?, server?, [1; SIZE]);
    for _ in 0..rounds {
        (0..BURST).try_for_each(|_| client.write_all(&item))?;
        rest();
        (0..BURST).try_for_each(|_| server.read_exact(&mut item))?;
    }
    done(rounds * BURST)
}
