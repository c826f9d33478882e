//! Serves a folder, and gets and puts files of any size by one-sided RDMA, on any transport.
//!
//! ```text
//! file_transfer serve 192.0.2.1:7471 /srv/files
//! file_transfer put 192.0.2.1:7471 weights.bin ./local.bin
//! file_transfer get 192.0.2.1:7471 weights.bin ./copy.bin
//! ```
//!
//! The end that has the file loads a block into a region and says where it is. The other end reads the
//! block and answers. The ends take turns, the client first, so neither can overrun the other's receive
//! buffers. A file gets its name only once its checksum matches. Clients are not authenticated.

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ucma::ErrorKind;
use ucma::net::{Config, Connection, Listener};
use ucma::verbs::{Access, Region, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BLOCK_SIZE: usize = 256 * 1024;
const EMPTY_CHECKSUM: u64 = 0xcbf2_9ce4_8422_2325;

// The first byte of a message, and what follows it.
const GET: u8 = b'G'; // A name.
const PUT: u8 = b'P'; // A name.
const BLOCK: u8 = b'B'; // A `RemoteRegion`.
const END: u8 = b'E'; // The file's checksum.
const OK: u8 = b'K'; // Nothing.
const FAILED: u8 = b'F'; // The reason.

fn main() -> Result<()> {
    // Without a timeout, a silent peer would hold a thread and its locked memory for ever.
    let config = Config::new().io_timeout(Duration::from_secs(60));
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address, folder] => serve(&Listener::bind_with(address, &config)?, Path::new(folder)),
        ["get", address, name, path] => {
            let connection = Connection::connect_with(address, &config)?;
            tell(&connection, GET, name.as_bytes())?;
            receive_file(&connection, Path::new(path))
        }
        ["put", address, name, path] => {
            let file = File::open(path)?;
            let connection = Connection::connect_with(address, &config)?;
            ask(&connection, PUT, name.as_bytes())?;
            send_file(&connection, file)
        }
        _ => Err("usage: file_transfer serve ADDRESS FOLDER | (get | put) ADDRESS NAME FILE".into()),
    }
}

fn serve(listener: &Listener, folder: &Path) -> Result<()> {
    use ErrorKind::{DeviceRemoved, ProcessChanged, Shutdown};
    println!("listening on {}", listener.local_addr());
    loop {
        match listener.accept() {
            Ok(connection) => {
                let folder = folder.to_owned();
                std::thread::spawn(move || {
                    if let Err(error) = answer(&connection, &folder) {
                        eprintln!("{}: {error}", connection.peer_addr());
                        // The client may be gone, and then there is nobody to tell.
                        let _ = tell(&connection, FAILED, error.to_string().as_bytes());
                    }
                });
            }
            Err(error) if matches!(error.kind(), DeviceRemoved | ProcessChanged | Shutdown) => Err(error)?,
            Err(error) => eprintln!("{error}"),
        }
    }
}

fn answer(connection: &Connection, folder: &Path) -> Result<()> {
    let (request, name) = hear(connection)?;
    // This rules out "..", other folders, and the files that are still arriving.
    if name.is_empty() || name.starts_with(b".") || name.contains(&b'/') {
        return Err("a name must not be empty, start with a dot or contain a slash".into());
    }
    let path = folder.join(str::from_utf8(&name)?);
    match request {
        // A link could lead out of the folder. A put replaces the link itself.
        GET => send_file(connection, File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path)?),
        PUT => tell(connection, OK, &[]).and_then(|()| receive_file(connection, &path)),
        _ => Err("an unknown request".into()),
    }
}

fn send_file(connection: &Connection, mut file: File) -> Result<()> {
    // Each connection has a protection domain of its own, so only this peer can read the window.
    let window = Region::new(connection.protection_domain(), BLOCK_SIZE, Access::REMOTE_READ)?;
    let (mut block, mut checksum) = (vec![0; BLOCK_SIZE], EMPTY_CHECKSUM);
    loop {
        let len = file.read(&mut block)?;
        if len == 0 {
            return ask(connection, END, &checksum.to_be_bytes());
        }
        checksum = fnv1a(checksum, &block[..len]);
        window.write_at(0, &block[..len])?;
        ask(connection, BLOCK, &window.remote().slice(..len)?.to_bytes())?;
    }
}

fn receive_file(connection: &Connection, path: &Path) -> Result<()> {
    static TRANSFERS: AtomicU64 = AtomicU64::new(0);
    let number = TRANSFERS.fetch_add(1, Ordering::Relaxed);
    let partial = path.with_file_name(format!(".partial-{}-{number}", std::process::id()));
    let file = File::create_new(&partial)?;
    if let Err(error) = read_blocks(connection, file).and_then(|()| Ok(fs::rename(&partial, path)?)) {
        fs::remove_file(&partial)?;
        return Err(error);
    }
    tell(connection, OK, &[])
}

fn read_blocks(connection: &Connection, mut file: File) -> Result<()> {
    let (mut space, mut checksum) = (vec![0; BLOCK_SIZE], EMPTY_CHECKSUM);
    loop {
        match hear(connection)? {
            (BLOCK, place) => {
                let source = RemoteRegion::from_bytes(&place)?;
                let block = space.get_mut(..usize::try_from(source.len())?).ok_or("a block is too long")?;
                connection.read(block, source)?;
                tell(connection, OK, &[])?; // The peer loads the next block while we store this one.
                checksum = fnv1a(checksum, block);
                file.write_all(block)?;
            }
            (END, expected) if expected == checksum.to_be_bytes() => return Ok(file.sync_all()?),
            (END, _) => return Err("the checksum does not match".into()),
            _ => return Err("an unexpected message".into()),
        }
    }
}

fn tell(connection: &Connection, kind: u8, body: &[u8]) -> Result<()> {
    Ok(connection.send(&[&[kind], body].concat())?)
}

fn hear(connection: &Connection) -> Result<(u8, Vec<u8>)> {
    match connection.recv()?.split_first().ok_or("an empty message")? {
        (&FAILED, reason) => Err(format!("the peer says: {}", reason.escape_ascii()).into()),
        (&kind, body) => Ok((kind, body.to_vec())),
    }
}

fn ask(connection: &Connection, kind: u8, body: &[u8]) -> Result<()> {
    tell(connection, kind, body)?;
    if hear(connection)?.0 == OK { Ok(()) } else { Err("an unexpected answer".into()) }
}

fn fnv1a(checksum: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(checksum, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
