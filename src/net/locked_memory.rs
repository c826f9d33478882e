//! The limit on locked memory, and the one budget for all that connections lock beyond their idle buffers.
//!
//! That memory only makes them faster. The busy ones get equal shares of it, and give it up for a new connection.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};

use crate::process::{ProcessLocal, is_exempt_from_memlock};
use crate::sync::Mutex;
use crate::verbs::deferral;
use crate::{Error, ErrorKind, Result};

/// The budget is this part of the limit, and no more than this many bytes.
const PART_OF_LIMIT: u64 = 4;
const LARGEST_BUDGET: u64 = 256 << 20;
/// A connection gives its memory up once it has not needed it for this many ticks.
const LONGEST_DISUSE: u8 = 7;
/// How long the others have to make room for a new connection, and how long they then leave that room.
const YIELD_TIME: Duration = Duration::from_millis(500);
const SHORTAGE: Duration = Duration::from_secs(2);

/// The limit on locked memory, unless the process is exempt from it.
pub fn limit() -> Option<u64> {
    if_simulated!(host => host.locked_memory_limit());
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().filter(|_| !is_exempt_from_memlock()).map(|(soft, _)| soft)
}

#[derive(Default)]
struct Pool {
    total: AtomicUsize,
    /// The part of that which is in receives.
    receives: AtomicUsize,
    accounts: AtomicUsize,
    /// When the present shortage began, and when a connection last found no memory.
    shortage: Mutex<Option<(Instant, Instant)>>,
}

static POOL: ProcessLocal<Pool> = ProcessLocal::new();

impl Pool {
    fn is_short(&self) -> bool {
        self.shortage.lock().is_some_and(|(_, latest)| latest.elapsed() < SHORTAGE)
    }
}

/// Makes a new connection's queues. If there is no memory for them, it has the others give some up, and tries again.
pub fn with_priority<T>(mut open: impl FnMut() -> Result<T>) -> Result<T> {
    let (pool, mut has_waited) = (POOL.get(), false);
    loop {
        let held = pool.total.load(Relaxed);
        let error = match open() {
            Err(error) if held > 0 && is_memory_shortage(&error) => error,
            // Waiting has helped, so the next client may wait as long.
            Ok(opened) if has_waited => {
                *pool.shortage.lock() = Some((Instant::now(), Instant::now()));
                return Ok(opened);
            }
            outcome => return outcome,
        };
        let (now, mut shortage) = (Instant::now(), pool.shortage.lock());
        let began = shortage.filter(|&(_, latest)| now - latest < SHORTAGE).map_or(now, |(began, _)| began);
        *shortage = Some((began, now));
        drop(shortage);
        // A posted receive cannot be taken back, so some may never come. Only the first clients wait for that.
        while pool.total.load(Relaxed) >= held {
            if began.elapsed() >= YIELD_TIME {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        has_waited = true;
    }
}

/// Giving memory up also frees the device's objects, but no descriptors.
fn is_memory_shortage(error: &Error) -> bool {
    error.kind() == ErrorKind::ResourceExhausted
        && !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// A busy connection's standing in the pool.
struct Account {
    pool: &'static Pool,
    most: usize,
    held: AtomicUsize,
}

impl Account {
    fn open() -> Arc<Self> {
        let (pool, most) =
            (POOL.get(), limit().map_or(u64::MAX, |limit| limit / PART_OF_LIMIT).min(LARGEST_BUDGET));
        pool.accounts.fetch_add(1, Relaxed);
        Arc::new(Self { pool, most: most as usize, held: AtomicUsize::new(0) })
    }

    fn share(&self) -> usize {
        if self.pool.is_short() { 0 } else { self.most / self.pool.accounts.load(Relaxed) }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.pool.accounts.fetch_sub(1, Relaxed);
    }
}

/// Bytes that count against the budget until this is dropped, which must follow the drop of their memory.
pub struct Charge {
    account: Arc<Account>,
    len: usize,
    is_receive: bool,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let (account, len, is_receive) = (Arc::clone(&self.account), self.len, self.is_receive);
        // Any sooner, a new connection would find the budget empty and the memory still locked.
        deferral::after_deregistering(move || {
            let Account { pool, held, .. } = &*account;
            held.fetch_sub(len, Relaxed);
            pool.total.fetch_sub(len, Relaxed);
            if is_receive {
                pool.receives.fetch_sub(len, Relaxed);
            }
        });
    }
}

/// One connection's use of the budget.
#[derive(Default)]
pub struct Budget {
    account: Option<Arc<Account>>,
    /// It has been refused memory since the last tick, and does not ask again for each frame.
    is_refused: bool,
    unused_ticks: u8,
}

impl Budget {
    /// How many more bytes it may lock.
    pub fn allowance(&mut self) -> usize {
        self.unused_ticks = 0;
        let account = self.account.get_or_insert_with(Account::open);
        let left = account.most.saturating_sub(account.pool.total.load(Relaxed));
        if self.is_refused { 0 } else { account.share().saturating_sub(account.held.load(Relaxed)).min(left) }
    }

    /// It got less than it asked for.
    pub fn refuse(&mut self) {
        self.is_refused = true;
    }

    /// For bytes within the allowance, or that it cannot do without.
    pub fn charge(&mut self, len: usize) -> Charge {
        let account = self.account.get_or_insert_with(Account::open);
        account.held.fetch_add(len, Relaxed);
        account.pool.total.fetch_add(len, Relaxed);
        Charge { account: Arc::clone(account), len, is_receive: false }
    }

    /// Receives get half of the budget at most, since those of a peer that stalls cannot be taken back.
    pub fn charge_receive(&mut self, len: usize) -> Option<Charge> {
        let mut charge = (self.allowance() >= len).then(|| self.charge(len))?;
        charge.is_receive = true;
        (charge.account.pool.receives.fetch_add(len, Relaxed) + len <= charge.account.most / 2)
            .then_some(charge)
    }

    /// Whether it holds or wants any.
    pub fn is_in_use(&self) -> bool {
        self.account.is_some()
    }

    pub fn note_use(&mut self) {
        self.unused_ticks = 0;
    }

    /// Call it at each tick. Tells whether to give up all that can be.
    pub fn must_yield(&mut self) -> bool {
        (self.is_refused, self.unused_ticks) = (false, self.unused_ticks.saturating_add(1));
        let is_unused = self.unused_ticks > LONGEST_DISUSE;
        self.account.take_if(|account| is_unused && account.held.load(Relaxed) == 0);
        is_unused || self.is_over()
    }

    /// Whether it holds more than its share.
    pub fn is_over(&self) -> bool {
        self.account.as_ref().is_some_and(|account| account.held.load(Relaxed) > account.share())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_dropped_under_a_lock_counts_until_it_is_deregistered() {
        let mut budget = Budget::default();
        let charge = budget.charge(4096);
        let held = || budget.account.as_ref().unwrap().held.load(Relaxed);
        deferral::begin();
        drop(charge);
        let postponed = deferral::end();
        assert_eq!(held(), 4096);
        drop(postponed);
        assert_eq!(held(), 0);
    }
}
