//! Copies a file over every rail between two hosts, in 2 MiB of memory.
//!
//! ```text
//! copy receive 0.0.0.0:7471 weights.bin
//! copy send weights.bin storage-3:7471 --rails 192.0.2.2,198.51.100.2
//! ```
//!
//! Each chunk is a transfer, tagged with its offset. An empty one ends the file, and the receiver takes that only when
//! the file is on its disk under its name. So the sender's success covers that too.

use std::collections::VecDeque;
use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};
use ucma::ErrorKind;
use ucma_transfer::{Block, Config, Direction, Endpoint, Listener, Memory, RailState, Session, Transfer};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 256 << 10;
const IN_FLIGHT: usize = 8;
const GLANCE: Duration = Duration::from_millis(5);

/// Copies a file over every rail between two hosts
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    role: Role,
    /// This end's own addresses to use [default: all that have an RDMA device]
    #[arg(long, global = true, value_name = "IP,IP,…", value_parser = ucma_transfer::parse_rails)]
    rails: Option<std::vec::Vec<IpAddr>>,
}

#[derive(Subcommand)]
enum Role {
    /// Listen at ADDRESS, such as 0.0.0.0:7471, and take one file
    Receive { address: String, file: PathBuf },
    /// Send a file to the receiver at ADDRESS
    Send { file: PathBuf, address: String },
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(Arguments { role, rails }: Arguments) -> Result {
    let endpoint = Endpoint::with_config(Config::new().rails(rails.unwrap_or_default()))?;
    let memory = Memory::new(&endpoint, IN_FLIGHT * CHUNK)?;
    match role {
        Role::Send { file, address } => {
            let file = File::open(&file).map_err(|error| format!("cannot open {file:?}: {error}"))?;
            send(&Session::connect(&endpoint, address)?, &memory, file)
        }
        Role::Receive { address, file } => {
            let listener = Listener::bind(&endpoint, address)?;
            let draft = Draft::create(&file).map_err(|error| format!("cannot write {file:?}: {error}"))?;
            println!("listening on {}", listener.local_addr());
            let session = listener.accept()?;
            drop(listener);
            receive(&session, &memory, draft)
        }
    }
}

fn send(session: &Session, memory: &Memory, mut file: File) -> Result {
    let (mut meter, mut in_flight, mut offset) = (Meter::new(session), VecDeque::new(), 0_u64);
    for place in (0..IN_FLIGHT).map(|index| index * CHUNK).cycle() {
        if in_flight.len() == IN_FLIGHT {
            in_flight.pop_front().map(|oldest| meter.finish(oldest)).transpose()?;
        }
        let len = fill(&mut memory.block(place..place + CHUNK)?, &mut file)?;
        if len == 0 {
            break;
        }
        in_flight.push_back(session.send(&offset.to_be_bytes(), vec![memory.block(place..place + len)?]));
        offset += len as u64;
    }
    in_flight.into_iter().try_for_each(|transfer| meter.finish(transfer).map(drop))?;
    meter.finish(session.send(&offset.to_be_bytes(), Vec::new()))?;
    meter.sum_up("sent");
    Ok(())
}

/// Reads until the block is full or the file has ended.
fn fill(mut block: &mut [u8], file: &mut File) -> Result<usize> {
    let len = io::copy(&mut file.take(block.len() as u64), &mut block);
    Ok(len.map_err(|error| format!("cannot read the file: {error}"))? as usize)
}

fn receive(session: &Session, memory: &Memory, mut draft: Draft) -> Result {
    let (mut meter, mut in_flight, mut offset) = (Meter::new(session), VecDeque::<Transfer>::new(), 0_u64);
    let mut places = (0..IN_FLIGHT).map(|index| index * CHUNK).cycle();
    let mut store = |meter: &mut Meter, transfer| -> Result {
        let blocks = meter.finish(transfer)?;
        Ok(draft.file.write_all(&blocks[0]).map_err(|error| format!("cannot write the file: {error}"))?)
    };
    let last = loop {
        while in_flight.front().is_some_and(|oldest| oldest.is_finished() || in_flight.len() == IN_FLIGHT) {
            in_flight.pop_front().map(|oldest| store(&mut meter, oldest)).transpose()?;
        }
        meter.show();
        let request = match session.next_request_timeout(GLANCE) {
            Err(error) if error.kind() == ErrorKind::TimedOut => continue,
            next => next?.ok_or("the sender has left before the end of the file")?,
        };
        let len = request.len();
        if request.direction() != Direction::Receive || request.tag() != offset.to_be_bytes() || len > CHUNK {
            return Err(format!("expected the chunk at {offset}, and got {request:?}").into());
        } else if len == 0 {
            break request;
        }
        let place = places.next().unwrap_or(0);
        in_flight.push_back(request.receive(vec![memory.block(place..place + len)?]));
        offset += len as u64;
    };
    in_flight.into_iter().try_for_each(|transfer| store(&mut meter, transfer))?;
    draft.publish().map_err(|error| format!("cannot finish the file: {error}"))?;
    // The file is whole, whether or not the sender lives to hear it.
    let _ = last.receive(Vec::new()).wait();
    meter.sum_up("received");
    Ok(())
}

/// A file that gets its name when it is whole, and is removed if it never is.
struct Draft {
    file: File,
    /// Its present path and its final one. `None` for a device or a pipe, which a rename would replace.
    paths: Option<(PathBuf, PathBuf)>,
}

impl Draft {
    fn create(path: &Path) -> io::Result<Self> {
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Ok(Self { file: File::options().write(true).open(path)?, paths: None });
        }
        let draft = path.with_file_name(format!(".copy-{}.partial", process::id()));
        Ok(Self { file: File::create_new(&draft)?, paths: Some((draft, path.into())) })
    }

    fn publish(&mut self) -> io::Result<()> {
        let Some((draft, path)) = &self.paths else { return Ok(()) };
        self.file.sync_all()?;
        fs::rename(draft, path).map(|()| self.paths = None)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = self.paths.as_ref().map(|(draft, _)| fs::remove_file(draft));
    }
}

/// Prints the progress, and the rate of each rail, once a second.
struct Meter<'a> {
    session: &'a Session,
    done: u64,
    started: Instant,
    shown_at: Instant,
    /// What each rail had carried then.
    shown: Vec<u64>,
}

impl<'a> Meter<'a> {
    fn new(session: &'a Session) -> Self {
        Self { session, done: 0, started: Instant::now(), shown_at: Instant::now(), shown: Vec::new() }
    }

    fn finish(&mut self, transfer: Transfer) -> Result<Vec<Block>> {
        self.show();
        while !transfer.wait_for(100 * GLANCE) {
            self.show();
        }
        self.done += transfer.len() as u64;
        Ok(transfer.wait()?)
    }

    fn show(&mut self) {
        let elapsed = self.shown_at.elapsed();
        if elapsed < Duration::from_secs(1) {
            return;
        }
        let rails = self.session.rails();
        self.shown.resize(rails.len(), 0);
        let mut parts = String::new();
        for (rail, shown) in rails.iter().zip(&mut self.shown) {
            let bytes = rail.bytes_sent.saturating_add(rail.bytes_received);
            let news = rate(bytes.saturating_sub(std::mem::replace(shown, bytes)), elapsed);
            parts += &format!(
                " | {} to {} {}",
                rail.local,
                rail.peer,
                if rail.state == RailState::Up { &news } else { "down" }
            );
        }
        eprintln!("{:.1} MB{parts}", self.shown.iter().map(|&bytes| bytes as f64).sum::<f64>() / 1e6);
        self.shown_at = Instant::now();
    }

    fn sum_up(&self, verb: &str) {
        let elapsed = self.started.elapsed();
        println!("{verb} {} bytes in {elapsed:.2?}, {}", self.done, rate(self.done, elapsed));
        for rail in self.session.rails() {
            let bytes = rail.bytes_sent.saturating_add(rail.bytes_received);
            let trouble = rail.last_error.filter(|_| rail.failures > 0 || rail.state == RailState::Down);
            let trouble = trouble.map(|cause| format!(" ({cause})")).unwrap_or_default();
            println!("  {} to {}: {bytes} bytes, {}{trouble}", rail.local, rail.peer, rate(bytes, elapsed));
        }
    }
}

fn rate(bytes: u64, time: Duration) -> String {
    format!("{:.1} Mbit/s", bytes as f64 * 8e-6 / time.as_secs_f64())
}
