//! Moves scattered blocks from one process's slab into another's with no copy, as a KV cache moves between hosts.
//!
//! Run `scattered_blocks serve 192.0.2.1:7471`, then `scattered_blocks fetch 192.0.2.1:7471 1000`. The server lends
//! its slab for reading. The client reads that many blocks into other places of its own, and checks them.
#![forbid(unsafe_code)]

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Access, Region, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK: usize = 4096;
const BLOCKS: usize = 1024;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(address),
        ["fetch", address, count] => fetch(address, count.parse()?),
        _ => Err("usage: scattered_blocks serve ADDRESS | fetch ADDRESS COUNT".into()),
    }
}

/// What block `number` of the server's slab holds.
fn contents(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().repeat(BLOCK / 4)
}

fn serve(address: &str) -> Result<()> {
    let slab: Arc<[u8]> = (0..BLOCKS).flat_map(contents).collect();
    let listener = Listener::bind(address)?;
    println!("listening on {}", listener.local_addr());
    loop {
        if let Err(error) = lend(&listener.accept()?, Arc::clone(&slab)) {
            eprintln!("{error}");
        }
    }
}

/// The device answers the client's reads. This process only waits for it to leave.
fn lend(connection: &Connection, slab: Arc<[u8]>) -> ucma::Result<()> {
    let region = Region::register_read_only(connection.protection_domain(), slab, Access::REMOTE_READ)?;
    connection.send(&region.remote().to_bytes())?;
    while connection.next_message()?.is_some() {}
    Ok(())
}

fn fetch(address: &str, count: usize) -> Result<()> {
    if count > BLOCKS {
        return Err(format!("a slab has only {BLOCKS} blocks").into());
    }
    let connection = Connection::connect_with(address, &Config::new().queue_depth(64))?;
    let theirs = RemoteRegion::from_bytes(&connection.recv()?)?;
    let ours = Region::register(connection.protection_domain(), vec![0; BLOCKS * BLOCK], Access::READ_SINK)?;

    // Their block, and the free one of ours that it goes to. A real cache would look these up.
    let moves: Vec<_> = (0..count).map(|index| (index * 7 % BLOCKS, index * 13 % BLOCKS)).collect();
    let bytes_of = |block: usize| block * BLOCK..(block + 1) * BLOCK;
    let ranges = moves.iter().map(|&(from, to)| Ok((bytes_of(to), theirs.slice(bytes_of(from))?)));
    connection.read_ranges(&ours, &ranges.collect::<Result<Vec<_>>>()?, Duration::from_secs(60))?;

    let slab: Vec<u8> = ours.into_inner().map_err(|_| "the slab is still in use")?;
    if !moves.iter().all(|&(from, to)| slab[bytes_of(to)] == contents(from)) {
        return Err("a block is wrong".into());
    }
    println!("{count} blocks are in place");
    Ok(connection.close()?)
}
