//! A prefill and a decode worker that move KV caches in pages, while requests are cancelled at random.
//!
//! ```text
//! kv_cache prefill 0.0.0.0:7471
//! kv_cache decode prefill-1:7471 --requests 500
//! ```
//!
//! Both give a cancelled request's pages to the next one at once, and neither ever waits for stray bytes. Every word
//! of a page says whose it is and where it belongs, and every page is checked, the free ones too.

use std::error::Error;
use std::net::IpAddr;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand};
use tokio::task::JoinSet;
use ucma::ErrorKind;
use ucma_transfer::tokio::{Listener, Session};
use ucma_transfer::{Block, Config, Endpoint, Memory, Request, Transfer};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 16 << 10;
const PAGES: Range<usize> = 1..17;
const AT_ONCE: usize = 4;
/// The request that a free page belongs to.
const NOBODY: u32 = u32::MAX;

/// Moves KV caches in pages, cancels requests at random, and checks every page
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
    /// Listen at ADDRESS, such as 0.0.0.0:7471, and serve one decode worker
    Prefill { address: String },
    /// Fetch caches from the prefill worker at ADDRESS
    Decode {
        address: String,
        /// How many to ask for
        #[arg(long, default_value_t = 200)]
        requests: u32,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(Arguments { role, rails }: Arguments) -> Result {
    let endpoint = Endpoint::with_config(Config::new().rails(rails.unwrap_or_default()))?;
    // A prefill worker can still hold the pages of a request that the decode worker has replaced.
    let cache = Arc::new(Cache::new(Memory::new(&endpoint, 2 * AT_ONCE * PAGES.end * PAGE)?.blocks(PAGE)?));
    let (mut tasks, mut outcomes) = (JoinSet::new(), Vec::new());
    let session = match role {
        Role::Prefill { address } => {
            let listener = Listener::bind(&endpoint, address).await?;
            println!("listening on {}", listener.local_addr());
            let session = listener.accept().await?;
            while let Some(request) = session.next_request().await? {
                make_room(&mut tasks, 2 * AT_ONCE, &mut outcomes).await?;
                tasks.spawn(prefill(Arc::clone(&cache), request));
            }
            Arc::new(session)
        }
        Role::Decode { address, requests } => {
            let session = Arc::new(Session::connect(&endpoint, address).await?);
            for id in 0..requests {
                make_room(&mut tasks, AT_ONCE, &mut outcomes).await?;
                tasks.spawn(decode(Arc::clone(&cache), Arc::clone(&session), id));
            }
            session
        }
    };
    make_room(&mut tasks, 1, &mut outcomes).await?;
    session.close().await?;
    check(&cache.free.lock().unwrap(), NOBODY)?;
    let whole = outcomes.iter().filter(|&&is_whole| is_whole).count();
    println!("{whole} caches were whole, {} were cancelled, and no byte was late", outcomes.len() - whole);
    Ok(())
}

async fn make_room(tasks: &mut JoinSet<Result<bool>>, most: usize, outcomes: &mut Vec<bool>) -> Result {
    while tasks.len() >= most {
        outcomes.extend(tasks.join_next().await.transpose()?.transpose()?);
    }
    Ok(())
}

async fn prefill(cache: Arc<Cache>, request: Request) -> Result<bool> {
    let id = request.tag().try_into().map(u32::from_be_bytes);
    let (Ok(id), true) = (id, PAGES.contains(&(request.len() / PAGE))) else {
        return Err(format!("that is no request for a cache: {request:?}").into());
    };
    let mut pages = cache.take(request.len() / PAGE)?;
    write(&mut pages, id);
    let (pages, is_whole) = cache.await_or_cancel(request.send(pages)).await?;
    cache.give_back(pages);
    Ok(is_whole)
}

async fn decode(cache: Arc<Cache>, session: Arc<Session>, id: u32) -> Result<bool> {
    let pages = cache.take(fastrand::usize(PAGES))?;
    let (pages, is_whole) = cache.await_or_cancel(session.fetch(&id.to_be_bytes(), pages)).await?;
    if is_whole {
        check(&pages, id)?;
    }
    cache.give_back(pages);
    Ok(is_whole)
}

struct Cache {
    free: Mutex<Vec<Block>>,
    /// How long the last whole transfer took, so that cancels strike in mid-flight on any network.
    pace: Mutex<Duration>,
}

impl Cache {
    fn new(pages: Vec<Block>) -> Self {
        let cache = Self { free: Mutex::default(), pace: Mutex::default() };
        cache.give_back(pages);
        cache
    }

    /// The pages that were freed last.
    fn take(&self, count: usize) -> Result<Vec<Block>> {
        let mut free = self.free.lock().unwrap();
        let rest = free.len().checked_sub(count).ok_or("the cache is full")?;
        let mut pages = free.split_off(rest);
        fastrand::shuffle(&mut pages);
        check(&pages, NOBODY).map(|()| pages)
    }

    fn give_back(&self, mut pages: Vec<Block>) {
        write(&mut pages, NOBODY);
        self.free.lock().unwrap().extend(pages);
    }

    /// One client in five hangs up. Gives the pages, and whether the transfer was whole.
    async fn await_or_cancel(&self, mut transfer: Transfer) -> Result<(Vec<Block>, bool)> {
        let (started, patience) = (Instant::now(), self.pace.lock().unwrap().mul_f64(fastrand::f64()));
        let outcome = tokio::select! {
            outcome = &mut transfer => outcome,
            () = tokio::time::sleep(patience), if fastrand::u8(..5) == 0 => {
                transfer.cancel();
                transfer.await
            }
        };
        match outcome.map_err(|failure| failure.into_parts()) {
            Ok(pages) => {
                *self.pace.lock().unwrap() = started.elapsed();
                Ok((pages, true))
            }
            // The decode worker may close as soon as its last cancel has returned.
            Err((error, pages)) if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Disconnected) => {
                Ok((pages, false))
            }
            Err((error, _)) => Err(error.into()),
        }
    }
}

/// The word at `offset` of the page with that number in a request's cache.
fn word(id: u32, page: usize, offset: usize) -> [u8; 8] {
    let place = if id == NOBODY { offset } else { page * PAGE + offset };
    (u64::from(id) << 32 | place as u64).to_le_bytes()
}

fn write(pages: &mut [Block], id: u32) {
    for (number, page) in pages.iter_mut().enumerate() {
        page.chunks_exact_mut(8)
            .zip((0..).step_by(8))
            .for_each(|(bytes, at)| bytes.copy_from_slice(&word(id, number, at)));
    }
}

fn check(pages: &[Block], id: u32) -> Result {
    for (number, page) in pages.iter().enumerate() {
        if let Some((bytes, at)) =
            page.chunks_exact(8).zip((0..).step_by(8)).find(|&(bytes, at)| bytes != word(id, number, at))
        {
            return Err(
                format!("{page:?} has {bytes:x?} at {at}, in place of {:x?}", word(id, number, at)).into()
            );
        }
    }
    Ok(())
}
