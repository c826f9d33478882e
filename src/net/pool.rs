//! Reusing queue pairs, completion queues and registered buffers.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queues::{QueueSet, Shape};
use super::reactor::{Reactor, Registration, Source};
use crate::deadline::later;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::verbs::{Device, ProtectionDomain};
use crate::{Error, Result};

const USE: &str = "use the pool";

const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// No event tells the holder of a queue pair that its device is being removed, so the pool looks this often.
const SWEEP: Duration = Duration::from_secs(1);

/// The queues and buffers of closed connections, kept for new ones. Clones are handles to the same pool.
///
/// Creating those is most of the cost of a connection. Give the pool to [`Config::pool`](super::Config::pool):
///
/// ```no_run
/// use ucma::net::{Config, Connection, Pool};
/// use ucma::verbs::Device;
///
/// let pool = Pool::new(256);
/// let config = Config::new().pool(&pool);
/// pool.warm_up(&config, &Device::open_by_name("mlx5_0")?, 64)?;
/// let connection = Connection::connect_with("storage-3:7471", &config)?;
/// # Ok::<(), ucma::Error>(())
/// ```
///
/// Nothing of one connection reaches the next: the queue pair is reset, its completions are discarded and its
/// buffers are zeroed. Each connection has its own protection domain, which is reused only if nothing of yours is
/// left in it. A queue pair is kept only if its driver can reset it and both ends saw the disconnect. It then rests
/// for the protocol's timewait, typically between 0.9 and 3 s, so that no late packet can match it.
///
/// The pool frees what has been [idle](Self::set_idle_timeout) for long, and all of a device that is being removed.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    capacity: usize,
    epoch: Epoch,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    idle_timeout: Option<Duration>,
    /// How often it has been cleared.
    generation: u64,
    /// Those that the caller has asked to share.
    domains: Vec<ProtectionDomain>,
    groups: Vec<Group>,
    /// While it holds anything.
    sweeper: Option<Registration>,
}

/// Sets that can stand in for one another.
struct Group {
    device: Device,
    shared: Option<ProtectionDomain>,
    shape: Shape,
    /// How many were asked for by `warm_up`. So many never expire.
    warmed: usize,
    /// In the order of when each has rested enough.
    sets: VecDeque<(Instant, QueueSet)>,
}

impl Pool {
    /// An empty pool that keeps the resources of at most `capacity` connections, each with a descriptor.
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { capacity, epoch: Epoch::current(), stock: Mutex::default() }))
    }

    /// Frees what has not been needed for this long, down to the number that was [warmed up](Self::warm_up).
    /// The default is 60 s.
    pub fn set_idle_timeout(&self, timeout: Duration) {
        if !self.0.epoch.is_inherited() {
            self.0.stock.lock().idle_timeout = Some(timeout);
        }
    }

    /// Makes this pool's later connections on `device` share one domain, unless their config gives one, and
    /// gives that. Memory registered in it serves them all, and **each peer can reach every region in it**.
    pub fn protection_domain(&self, device: &Device) -> Result<ProtectionDomain> {
        if let Some(pd) = self.shared_domain(device)? {
            return Ok(pd);
        }
        let pd = ProtectionDomain::new(device)?;
        let mut stock = self.0.stock.lock();
        if let Some(other) = stock.domains.iter().find(|other| other.device() == device) {
            return Ok(other.clone());
        }
        stock.domains.push(pd.clone());
        self.watch(&mut stock);
        Ok(pd)
    }

    /// How many connections' resources it holds, resting or ready.
    pub fn len(&self) -> usize {
        if self.0.epoch.is_inherited() { 0 } else { self.0.stock.lock().len() }
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Frees all that it holds, and forgets its shared domains. What connections hold now does not come back.
    pub fn clear(&self) {
        if self.0.epoch.is_inherited() {
            return;
        }
        let mut stock = self.0.stock.lock();
        let fresh =
            Stock { idle_timeout: stock.idle_timeout, generation: stock.generation + 1, ..Stock::default() };
        let old = std::mem::replace(&mut *stock, fresh);
        drop(stock);
        drop(old);
    }

    pub(super) fn shared_domain(&self, device: &Device) -> Result<Option<ProtectionDomain>> {
        if self.0.epoch.is_inherited() {
            return Err(Error::inherited(USE));
        }
        Ok(self.0.stock.lock().domains.iter().find(|pd| pd.device() == device).cloned())
    }

    pub(super) fn room(&self) -> usize {
        self.0.capacity.saturating_sub(self.len())
    }

    /// A set that has rested, or else a new one.
    pub(super) fn take(
        &self,
        device: &Device,
        shared: Option<&ProtectionDomain>,
        shape: Shape,
    ) -> Result<QueueSet> {
        let mut stock = self.0.stock.lock();
        if let Some(group) = stock.groups.iter_mut().find(|group| group.holds(device, shared, shape))
            && group.sets.front().is_some_and(|(ready_at, _)| *ready_at <= Instant::now())
        {
            // The latest that is ready, so that a surplus grows old.
            let ready = group.sets.partition_point(|(ready_at, _)| *ready_at <= Instant::now());
            if let Some((_, set)) = group.sets.remove(ready.saturating_sub(1)) {
                return Ok(set);
            }
        }
        drop(stock);
        self.create(device, shared, shape)
    }

    pub(super) fn create(
        &self,
        device: &Device,
        shared: Option<&ProtectionDomain>,
        shape: Shape,
    ) -> Result<QueueSet> {
        let mut set = QueueSet::new(device, shared, shape)?;
        set.generation = self.0.stock.lock().generation;
        Ok(set)
    }

    /// Keeps `set` for after its `rest`. `None` is for one that was made to warm the pool up.
    pub(super) fn store(&self, set: QueueSet, rest: Option<Duration>) {
        let mut stock = self.0.stock.lock();
        if stock.len() >= self.0.capacity || set.generation != stock.generation {
            return drop(stock);
        }
        let (device, shared) = (set.pd.device(), set.is_domain_shared.then_some(&set.pd));
        let index = stock.groups.iter().position(|group| group.holds(device, shared, set.shape));
        let index = index.unwrap_or_else(|| {
            let (device, shared) = (device.clone(), shared.cloned());
            stock.groups.push(Group { device, shared, shape: set.shape, warmed: 0, sets: VecDeque::new() });
            stock.groups.len() - 1
        });
        let group = &mut stock.groups[index];
        let ready_at = later(Instant::now(), rest.unwrap_or_default());
        group.warmed += usize::from(rest.is_none());
        group.sets.insert(group.sets.partition_point(|(other, _)| *other <= ready_at), (ready_at, set));
        self.watch(&mut stock);
    }

    /// If the event thread cannot be started now, a later call tries again.
    fn watch(&self, stock: &mut Stock) {
        if stock.sweeper.is_none()
            && let Ok(reactor) = Reactor::current()
        {
            stock
                .sweeper
                .insert(reactor.register(Arc::downgrade(&self.0) as _))
                .wake_by(Instant::now() + SWEEP);
        }
    }
}

impl Source for Shared {
    fn on_timer(&self) {
        let (now, mut guard) = (Instant::now(), self.stock.lock());
        let stock = &mut *guard;
        let Some(sweeper) = &mut stock.sweeper else { return };
        let executor = sweeper.reactor.quick();
        sweeper.cancel_timer();
        sweeper.wake_by(now + SWEEP);

        let domains: Vec<_> = stock.domains.extract_if(.., |pd| !pd.device().is_present()).collect();
        let (timeout, mut expired) = (stock.idle_timeout.unwrap_or(DEFAULT_IDLE_TIMEOUT), Vec::new());
        for group in &mut stock.groups {
            let idle = group.sets.partition_point(|(ready_at, _)| later(*ready_at, timeout) <= now);
            expired.extend(group.sets.drain(..idle.min(group.sets.len().saturating_sub(group.warmed))));
        }
        let is_spent =
            |group: &mut Group| (group.sets.is_empty() && group.warmed == 0) || !group.device.is_present();
        let groups: Vec<_> = stock.groups.extract_if(.., is_spent).collect();
        stock.sweeper.take_if(|_| stock.groups.is_empty() && stock.domains.is_empty());
        drop(guard);
        if !(domains.is_empty() && expired.is_empty() && groups.is_empty()) {
            executor.spawn(move || drop((domains, expired, groups)));
        }
    }
}

impl Stock {
    fn len(&self) -> usize {
        self.groups.iter().map(|group| group.sets.len()).sum()
    }
}

impl Group {
    fn holds(&self, device: &Device, shared: Option<&ProtectionDomain>, shape: Shape) -> bool {
        self.shape == shape && self.device == *device && self.shared.as_ref() == shared
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("len", &self.len()).field("capacity", &self.0.capacity).finish()
    }
}
