//! A key-value store whose clients look keys up by one-sided RDMA: the server's CPU never sees a read.
//!
//! ```text
//! key_value serve 192.0.2.1:7471
//! key_value put 192.0.2.1:7471 colour blue
//! key_value get 192.0.2.1:7471 colour
//! ```
//!
//! The table is one region of fixed slots, with linear probing. A client learns where it is from the
//! handshake's private data. Writes go through the server as messages. A read can race one, so each slot has a
//! checksum, and a client reads a torn slot again.

use std::error::Error;
use std::sync::{Arc, Mutex};

use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Access, Device, ProtectionDomain, Region, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const SLOTS: usize = 1024;
/// A checksum of 8 bytes, the lengths of the key and the value, and then those.
const SLOT_SIZE: usize = 256;
type Slot = [u8; SLOT_SIZE];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(address),
        ["put", address, key, value] => put(address, key.as_bytes(), value.as_bytes()),
        ["get", address, key] => get(address, key.as_bytes()),
        _ => Err("usage: key_value serve ADDRESS | put ADDRESS KEY VALUE | get ADDRESS KEY".into()),
    }
}

fn serve(address: &str) -> Result<()> {
    let listener = Listener::bind(address)?;
    println!("listening on {}", listener.local_addr());

    // The table is registered once, on the first client's device, and all connections share its domain.
    let mut incoming = listener.next()?;
    let domain = ProtectionDomain::new(&Device::open(incoming.device())?)?;
    let table = Region::new(&domain, SLOTS * SLOT_SIZE, Access::REMOTE_READ)?;
    let config = Config::new().protection_domain(&domain).private_data(table.remote().to_bytes());
    let table = Arc::new(Mutex::new(table));
    loop {
        match incoming.accept_with(&config) {
            Ok(connection) => {
                let table = Arc::clone(&table);
                std::thread::spawn(move || store_all(&connection, &table));
            }
            Err(failure) => eprintln!("{failure}"),
        }
        incoming = listener.next()?;
    }
}

fn store_all(connection: &Connection, table: &Mutex<Region>) -> Result<()> {
    while let Some(message) = connection.next_message()? {
        let slot = Slot::try_from(&*message)?;
        let (key, _) = decode(&slot).ok_or("a malformed entry")?;
        let table = table.lock().map_err(|_| "a writer panicked")?;
        let (offset, _) = find(key, |offset, slot| table.read_at(offset, slot))?;
        table.write_at(offset, &slot)?;
        connection.send(b"stored")?;
    }
    Ok(())
}

fn put(address: &str, key: &[u8], value: &[u8]) -> Result<()> {
    let connection = Connection::connect(address)?;
    connection.send(&encode(key, value)?)?;
    println!("{}", connection.recv()?.escape_ascii());
    Ok(())
}

fn get(address: &str, key: &[u8]) -> Result<()> {
    let connection = Connection::connect(address)?;
    let table = RemoteRegion::from_bytes(connection.peer_private_data())?;
    let (_, slot) = find(key, |offset, slot| connection.read(slot, table.slice(offset..)?))?;
    let (_, value) = decode(&slot).ok_or("no such key")?;
    println!("{}", value.escape_ascii());
    Ok(())
}

/// The offset and contents of the key's slot, or of the empty one where it would go.
fn find(key: &[u8], read: impl Fn(usize, &mut [u8]) -> ucma::Result<()>) -> Result<(usize, Slot)> {
    let mut index = hash(key) as usize % SLOTS;
    for _ in 0..2 * SLOTS {
        let mut slot = [0; SLOT_SIZE];
        read(index * SLOT_SIZE, &mut slot)?;
        match decode(&slot) {
            Some((other, _)) if other != key => index = (index + 1) % SLOTS,
            None if slot != [0; SLOT_SIZE] => {} // Torn by a write.
            _ => return Ok((index * SLOT_SIZE, slot)),
        }
    }
    Err("the table is full".into())
}

fn encode(key: &[u8], value: &[u8]) -> Result<Slot> {
    let body = [&[u8::try_from(key.len())?, u8::try_from(value.len())?], key, value].concat();
    let mut slot = [0; SLOT_SIZE];
    slot.get_mut(8..8 + body.len()).ok_or("the entry is too long")?.copy_from_slice(&body);
    let checksum = hash(&slot[8..]);
    slot[..8].copy_from_slice(&checksum.to_le_bytes());
    Ok(slot)
}

fn decode(slot: &Slot) -> Option<(&[u8], &[u8])> {
    let (key, rest) = slot[10..].split_at_checked(slot[8].into())?;
    (slot[..8] == hash(&slot[8..]).to_le_bytes()).then_some((key, rest.get(..slot[9].into())?))
}

/// FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
