//! Serves a file over NVMe over Fabrics, or copies a file to or from a target.
//!
//! ```sh
//! truncate -s 1G disk.img && nvmeof serve 192.0.2.1:4420 disk.img
//! nvme connect -t rdma -a 192.0.2.1 -s 4420 -n nqn.2014-08.org.example:ucma   # Linux as the host
//! nvmeof write 192.0.2.1:4420 image && nvmeof read 192.0.2.1:4420 copy          # or this program
//! ```
#![forbid(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use nvmeof::{Finished, Host, SUBSYSTEM, Target};

const USAGE: &str = "usage: nvmeof serve|read|write ADDRESS:PORT FILE";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [action, address, path] = &arguments[..] else { bail!(USAGE) };
    let address = address.parse()?;
    let open = |options: &mut std::fs::OpenOptions| {
        options.open(path).with_context(|| format!("cannot open {path}"))
    };
    match action.as_str() {
        "serve" => {
            let target = Target::bind(address, open(File::options().read(true).write(true))?)?;
            println!("serving {SUBSYSTEM} on {}", target.local_addr()?);
            target.run()
        }
        "read" => {
            read(Host::connect(address)?, &open(File::options().write(true).create(true).truncate(true))?)
        }
        "write" => write(Host::connect(address)?, &open(File::options().read(true))?),
        _ => bail!(USAGE),
    }
}

/// Copies the whole namespace into `file`.
fn read(mut host: Host, file: &File) -> Result<()> {
    let save = |read: Finished| file.write_all_at(&read.data, read.offset);
    for (offset, len) in pieces(host.size(), host.max_transfer()) {
        if host.is_full() {
            host.finish()?.map(save).transpose()?;
        }
        host.start_read(offset, len)?;
    }
    while let Some(finished) = host.finish()? {
        save(finished)?;
    }
    Ok(())
}

/// Copies `file` to the start of the namespace, and prints the offset of each write that is acknowledged.
fn write(mut host: Host, file: &File) -> Result<()> {
    let (size, room, block) = (file.metadata()?.len(), host.size(), host.block_size());
    ensure!(size <= room, "the file has {size} bytes, and the namespace only {room}");
    ensure!(size.is_multiple_of(block as u64), "the file's {size} bytes are not whole blocks of {block}");
    let report = |written: Finished| println!("written at {}", written.offset);
    let mut piece = vec![0; host.max_transfer()];
    for (offset, len) in pieces(size, piece.len()) {
        if host.is_full() {
            host.finish()?.into_iter().for_each(report);
        }
        file.read_exact_at(&mut piece[..len], offset)?;
        host.start_write(offset, &piece[..len])?;
    }
    while let Some(finished) = host.finish()? {
        report(finished);
    }
    host.flush()
}

/// The offsets and lengths that cover `size` bytes.
fn pieces(size: u64, longest: usize) -> impl Iterator<Item = (u64, usize)> {
    (0..size).step_by(longest).map(move |offset| (offset, (size - offset).min(longest as u64) as usize))
}
