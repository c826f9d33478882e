//! rping's exchange.
//!
//! The client names a source, which the listener reads, and then a sink, to which the listener writes what
//! it has read. The listener answers each with a message of the same size, whose content means nothing.

use std::time::{Duration, Instant};

use ucma::net::{Config, Connection};
use ucma::verbs::{Access, Region, RemoteRegion, Work};

use crate::failure::{Exit, Failure, Result};
use crate::{pattern, server};

/// An address, a key and a length, big-endian.
type Advert = [u8; 16];
const DONE: Advert = [0; 16];

/// One message is in flight at a time, so a ping gets by with little locked memory.
pub fn configure(config: Config) -> Config {
    config.receive_buffers(2, 256).queue_depth(4)
}

fn encode(region: RemoteRegion) -> Advert {
    (u128::from(region.address()) << 64 | u128::from(region.key()) << 32 | u128::from(region.len()))
        .to_be_bytes()
}

fn decode(message: &[u8]) -> Result<RemoteRegion> {
    let advert = Advert::try_from(message).map(u128::from_be_bytes).map_err(|_| {
        let cause =
            format!("the peer is neither ucma ping nor rping: it sent a message of {} bytes", message.len());
        Failure::new(Exit::Data, cause)
    })?;
    Ok(RemoteRegion::new((advert >> 64) as u64, (advert as u32).into(), (advert >> 32) as u32))
}

pub struct Pinger<'a> {
    connection: &'a Connection,
    source: Region,
    sink: Region,
}

impl<'a> Pinger<'a> {
    pub fn new(connection: &'a Connection, size: usize) -> Result<Self> {
        let region = |access| Region::new(connection.protection_domain(), size, access);
        Ok(Self { connection, source: region(Access::REMOTE_READ)?, sink: region(Access::REMOTE_WRITE)? })
    }

    /// Gives the time of the exchange, without that of making and checking the data.
    pub fn round(&self, number: u64) -> Result<Duration> {
        let sent = pattern::generate(number, self.source.len());
        let mut received = vec![0xff; sent.len()];
        self.source.write_at(0, &sent)?;
        self.sink.write_at(0, &received)?;
        let start = Instant::now();
        for region in [&self.source, &self.sink] {
            self.connection.send(&encode(region.remote()))?;
            decode(&self.connection.recv()?)?;
        }
        let time = start.elapsed();
        self.sink.read_at(0, &mut received)?;
        pattern::check(&sent, &received).map(|()| time)
    }
}

/// Answers until the client leaves, and counts the `rounds`.
pub fn answer(connection: &Connection, max_size: usize, rounds: &mut u64) -> Result {
    let mut kept: Option<Region> = None;
    while let Some(message) = server::next_message(connection)? {
        let source = decode(&message)?;
        let size = source.len() as usize;
        if !(1..=max_size).contains(&size) {
            let cause = format!("the client asked for {size} bytes, and this listener takes 1 to {max_size}");
            return Err(Failure::new(Exit::Data, cause));
        }
        let data = match kept.take().filter(|region| region.len() == size) {
            Some(region) => region,
            None => Region::new(connection.protection_domain(), size, Access::READ_SINK)?,
        };
        connection.start(Work::read(data.slice(..)?, source))?.wait()?;
        connection.send(&DONE)?;

        let sink = decode(&connection.recv()?)?;
        connection.start(Work::write(data.slice(..size.min(sink.len() as usize))?, sink))?.wait()?;
        connection.send(&DONE)?;
        kept = Some(data);
        *rounds += 1;
    }
    Ok(())
}
