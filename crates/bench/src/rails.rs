//! `ucma-transfer`. Each end has an endpoint of its own. The peer for one rail is `c/reads.c`.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{CountingAllocator, Rails, Transport};
use ucma_transfer::{Block, Config, Endpoint, Listener, Memory, RailState, Session};

use crate::figures::ROUNDS;
use crate::{Figures, Result, TIMEOUT};

const GLANCE: Duration = Duration::from_millis(10);

/// The sender and the receiver.
struct Ends {
    endpoints: [Endpoint; 2],
    listener: Listener,
    rails: usize,
}

impl Ends {
    fn new(rails: [Vec<IpAddr>; 2]) -> Result<Self> {
        let open =
            |end: usize| Endpoint::with_config(Config::new().rails(rails[end].clone()).timeout(TIMEOUT));
        let endpoints = [open(0)?, open(1)?];
        Ok(Self {
            listener: Listener::bind(&endpoints[1], (rails[1][0], 0))?,
            endpoints,
            rails: rails[0].len(),
        })
    }

    fn on_one_port(ip: IpAddr) -> Result<Self> {
        Self::new([vec![ip], vec![ip]])
    }

    fn connect(&self) -> Result<[Session; 2]> {
        let sessions =
            [Session::connect(&self.endpoints[0], self.listener.local_addr())?, self.listener.accept()?];
        until(|| {
            sessions[0].rails().iter().filter(|rail| rail.state == RailState::Up).count() == self.rails
        })?;
        Ok(sessions)
    }

    fn memories(&self, len: usize) -> Result<[Memory; 2]> {
        Ok([Memory::new(&self.endpoints[0], len)?, Memory::new(&self.endpoints[1], len)?])
    }
}

fn until(condition: impl Fn() -> bool) -> Result {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > TIMEOUT {
            return Err("a rail did not come up".into());
        }
        thread::sleep(GLANCE);
    }
    Ok(())
}

/// Moves the blocks, and runs `meanwhile` once both ends have begun.
fn transfer(
    sessions: &[Session; 2],
    [source, sink]: [Vec<Block>; 2],
    meanwhile: impl FnOnce(),
) -> Result<Vec<Block>> {
    let sending = sessions[0].send(b"", source);
    let receiving = sessions[1].next_request()?.ok_or("the session was closed")?.receive(sink);
    meanwhile();
    sending.wait()?;
    Ok(receiving.wait()?)
}

/// `count` blocks, shuffled at both ends. Taking them from their memory is part of the time.
pub fn blocks(ip: IpAddr, size: usize, count: usize) -> Result<Figures> {
    let ends = Ends::on_one_port(ip)?;
    let (sessions, memories) = (ends.connect()?, ends.memories(size * count)?);
    let (idle, mut heap) = (CountingAllocator::live_bytes(), 0);
    let shuffled = |end: usize, step: usize| -> ucma::Result<Vec<Block>> {
        (0..count)
            .map(|block| block * step % count * size)
            .map(|at| memories[end].block(at..at + size))
            .collect()
    };
    let mut figures = Figures::of_rounds(count, || {
        let measure = || heap = CountingAllocator::live_bytes().saturating_sub(idle);
        transfer(&sessions, [shuffled(0, 7)?, shuffled(1, 13)?], measure).map(drop)
    })?;
    figures.add("heap", heap as f64 / count as f64);
    Ok(figures)
}

/// One transfer after another, each end on a thread of its own, until both know the outcome.
pub fn small(ip: IpAddr, size: usize, count: usize) -> Result<Figures> {
    let ends = Ends::on_one_port(ip)?;
    let ([sender, receiver], [source, sink]) = (ends.connect()?, ends.memories(size)?);
    thread::scope(|scope| {
        let receive = scope.spawn(|| -> Result {
            let mut blocks = vec![sink.block(..)?];
            for _ in 0..count * (1 + ROUNDS) {
                blocks = receiver.next_request()?.ok_or("the session was closed")?.receive(blocks).wait()?;
            }
            Ok(())
        });
        let mut blocks = vec![source.block(..)?];
        let figures = Figures::of_rounds(count, || {
            for _ in 0..count {
                blocks = sender.send(b"", std::mem::take(&mut blocks)).wait()?;
            }
            Ok(())
        });
        sender.close()?;
        receive.join().expect("the receiver panicked").and(figures)
    })
}

/// Connects `count` sessions, and sends 64 KiB on each at once. The figures are for each session, at both ends.
pub fn peers(ip: IpAddr, count: usize) -> Result<Figures> {
    const LEN: usize = 64 << 10;
    let (ends, mut figures) = (Ends::on_one_port(ip)?, Figures::default());
    let (_warm_up, [sources, sinks]) = (ends.connect()?, ends.memories(LEN * count)?);
    let idle = CountingAllocator::live_bytes();
    let _sessions = figures.time(count, || {
        let sessions = (0..count).map(|_| ends.connect()).collect::<Result<Vec<_>>>()?;
        let mut transfers = Vec::new();
        for (([sender, receiver], source), sink) in
            sessions.iter().zip(sources.blocks(LEN)?).zip(sinks.blocks(LEN)?)
        {
            transfers.push(sender.send(b"", vec![source]));
            transfers.push(receiver.next_request()?.ok_or("the session was closed")?.receive(vec![sink]));
        }
        transfers.into_iter().try_for_each(|transfer| transfer.wait().map(drop))?;
        Ok(sessions)
    })?;
    figures.add("heap", (CountingAllocator::live_bytes() - idle) as f64 / count as f64);
    Ok(figures)
}

/// Sends checked data over the guest's rails, which have these `rates` in Mbit/s. With `cut_after` some milliseconds,
/// the first rail is cut then, and healed after the transfer.
pub fn limited(len: usize, cut_after: usize, rates: &[usize]) -> Result<Figures> {
    let (rails, mut figures) = (Rails::new(Transport::Roce, rates.len() as u8), Figures::default());
    let limit = |rail: u8| rails.impair(rail, &format!("rate {}mbit", rates[usize::from(rail)]));
    (0..rates.len() as u8).for_each(limit);
    let ends = Ends::new([rails.addresses(0), rails.addresses(1)])?;
    let (sessions, memories) = (ends.connect()?, ends.memories(len)?);
    let data: Vec<_> = (0..len as u64 / 8).flat_map(u64::to_le_bytes).collect();
    let mut source = memories[0].block(..)?;
    source.copy_from_slice(&data);
    let crossed = || (0..rates.len() as u8).map(|rail| rails.bytes_sent(rail, 0)).sum::<u64>();

    let (before, started, mut cut_at) = (crossed(), Instant::now(), Duration::ZERO);
    let sink = transfer(&sessions, [vec![source], vec![memories[1].block(..)?]], || {
        if cut_after > 0 {
            thread::sleep(Duration::from_millis(cut_after as u64));
            rails.impair_from(0, 0, "loss 100%");
            cut_at = started.elapsed();
            rails.impair_from(0, 1, "loss 100%");
        }
    })?;
    figures.add("seconds", started.elapsed().as_secs_f64());
    if *sink[0] != *data || crossed() - before < len as u64 {
        return Err("the bytes are wrong, or have not all crossed the links".into());
    }
    if cut_after > 0 {
        drop(sink);
        let (carried, healed) = (|| sessions[1].rails()[0].bytes_received, Instant::now());
        let before = carried();
        limit(0);
        let mut in_use = Ok(());
        transfer(&sessions, [vec![memories[0].block(..)?], vec![memories[1].block(..)?]], || {
            in_use = until(|| carried() > before);
            figures.add("healed", healed.elapsed().as_secs_f64());
        })?;
        in_use?;
        figures.add("cut", cut_at.as_secs_f64());
    }
    Ok(figures)
}
