//! Reusing queue pairs, completion queues and registered buffers.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Config;
use super::link::LAST_ACKNOWLEDGEMENTS;
use super::messages::Messages;
use super::queues::{Remains, Shape};
use crate::cm::Identifier;
use crate::process::Epoch;
use crate::sync::Mutex;
use crate::verbs::{Device, ProtectionDomain, QueuePair};
use crate::{Error, Result};

/// The queues and buffers of closed connections, kept for new ones. Clones are handles to the same pool.
///
/// Creating those is most of the cost of a connection. Give the pool to [`Config::pool`]:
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
/// Nothing of one connection reaches the next: the queue pair is reset, its completions are discarded and
/// its buffers are zeroed. It is kept only if both ends saw the disconnect, and then rests for the
/// protocol's timewait, typically between 0.9 and 3 s, so that no late packet can match it. On iWARP, where a
/// queue pair serves one connection, only the rest is reused.
///
/// Unless the config gives domains, a pool's connections share one protection domain for each device, so a
/// region stays open to later peers until it is dropped. A pool keeps its devices open: drop or
/// [`clear`](Self::clear) it to let one be removed.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    capacity: usize,
    epoch: Epoch,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    domains: Vec<ProtectionDomain>,
    shelves: Vec<Shelf>,
}

struct Shelf {
    pd: ProtectionDomain,
    shape: Shape,
    /// In the order of when each has rested enough.
    sets: VecDeque<(Instant, Remains)>,
}

impl Pool {
    /// An empty pool that keeps the resources of at most `capacity` connections, each with a descriptor.
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Shared { capacity, epoch: Epoch::current(), stock: Mutex::default() }))
    }

    /// Makes what `count` more connections with this config need on `device`, as far as the capacity allows.
    pub fn warm_up(&self, config: &Config, device: &Device, count: usize) -> Result<()> {
        self.check("warm up the pool")?;
        for _ in 0..count.min(self.0.capacity - self.len()) {
            self.store(Remains::complete(config, self, device, Messages::shape(config))?, Duration::ZERO);
        }
        Ok(())
    }

    /// The domain of this pool's connections on `device`, unless their config gives one.
    pub fn protection_domain(&self, device: &Device) -> Result<ProtectionDomain> {
        self.check("use the pool")?;
        let mut stock = self.0.stock.lock();
        if let Some(pd) = stock.domains.iter().find(|pd| pd.device() == device) {
            return Ok(pd.clone());
        }
        let pd = ProtectionDomain::new(device)?;
        stock.domains.push(pd.clone());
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

    /// Frees all that it holds. Later connections get new protection domains.
    pub fn clear(&self) {
        if !self.0.epoch.is_inherited() {
            let stock = std::mem::take(&mut *self.0.stock.lock());
            drop(stock);
        }
    }

    fn check(&self, operation: &'static str) -> Result<()> {
        if self.0.epoch.is_inherited() { Err(Error::inherited(operation)) } else { Ok(()) }
    }

    pub(super) fn take(&self, pd: &ProtectionDomain, shape: Shape) -> Option<Remains> {
        self.check("use the pool").ok()?;
        let mut stock = self.0.stock.lock();
        let shelf = stock.shelves.iter_mut().find(|shelf| shelf.pd == *pd && shelf.shape == shape)?;
        shelf.sets.front().filter(|(ready_at, _)| *ready_at <= Instant::now())?;
        shelf.sets.pop_front().map(|(_, remains)| remains)
    }

    /// How long a connected queue pair's number must rest after a disconnect, if that can be told.
    ///
    /// Timewait lasts one acknowledgement timeout, and the kernel's timers can be an eighth late. Before
    /// that, the peer may go on resending for a moment.
    pub(super) fn rest_for(id: &Identifier, qp: &QueuePair, config: &Config) -> Option<Duration> {
        let mut exponent = Some(qp.ack_timeout()).filter(|&exponent| exponent != 0)?;
        // A timeout of our own hides the path's, by which timewait and the peer go.
        if config.ack_timeout.is_some() {
            exponent = exponent.max(id.paths().ok()?.first()?.packet_lifetime() + 1);
        }
        Some(Duration::from_nanos(4096 << exponent.min(31)) * 5 / 4 + LAST_ACKNOWLEDGEMENTS)
    }

    /// Takes in what a connection has left, with no trace of it.
    pub(super) fn recycle(&self, mut remains: Remains, rest: Duration) {
        // Completions of the old queue pair are never reported, but take up room until polled.
        if !matches!(remains.cq.poll(), Ok(None)) {
            return;
        }
        for buffer in &mut remains.buffers {
            if buffer.set_len(buffer.capacity()).is_ok() {
                buffer.fill(0);
            }
            buffer.clear();
        }
        self.store(remains, rest);
    }

    fn store(&self, remains: Remains, rest: Duration) {
        let mut stock = self.0.stock.lock();
        if stock.len() >= self.0.capacity {
            return drop(stock);
        }
        let ready_at = Instant::now() + rest;
        match stock.shelves.iter_mut().find(|shelf| shelf.pd == remains.pd && shelf.shape == remains.shape) {
            Some(shelf) => {
                let place = shelf.sets.partition_point(|(other, _)| *other <= ready_at);
                shelf.sets.insert(place, (ready_at, remains));
            }
            None => {
                stock.shelves.retain(|shelf| !shelf.sets.is_empty());
                stock.shelves.push(Shelf {
                    pd: remains.pd.clone(),
                    shape: remains.shape,
                    sets: [(ready_at, remains)].into(),
                });
            }
        }
    }
}

impl Stock {
    fn len(&self) -> usize {
        self.shelves.iter().map(|shelf| shelf.sets.len()).sum()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("len", &self.len()).field("capacity", &self.0.capacity).finish()
    }
}
